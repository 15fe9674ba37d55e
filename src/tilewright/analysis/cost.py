"""Whether a value that is needed again is stored or computed again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from tilewright.ir.ops import Apply, Op, OpaqueOp, Reduce, Reindex, Store, Value

# A value that costs this much (see `Operator.cost`) is not computed twice.
WORTH_STORING = 8
# An operand that is computed in a matmul's tiles is never written to memory, which is worth more.
MAX_OPERAND_COST = 14
# A value is kept once it takes more than this many ops, and more than this many statements need it.
MAX_REPEATED_OPS = 48
MAX_SHARERS = 32


def cost(values: Iterable[Op]) -> int:
    """Of one element of each. A reduction or an opaque op is too costly to repeat anywhere."""
    work = (op for op in values if isinstance(op, Apply | Reduce | OpaqueOp))
    return sum(op.operator.cost if isinstance(op, Apply) else 2 * WORTH_STORING for op in work)


def is_worth_storing(values: Iterable[Op]) -> bool:
    """Whether the result of these ops is."""
    return cost(values) >= WORTH_STORING


def costly_values(body: Iterable[Op]) -> set[Op]:
    """Those that are worth storing, if all that they need has to be computed with them."""
    totals: dict[Op, int] = {}
    for op in body:
        totals[op] = min(cost([op]) + sum(totals[operand] for operand in set(op.operands)), WORTH_STORING)
    return {op for op, total in totals.items() if total == WORTH_STORING}


def widely_shared(body: Sequence[Op], kept: Collection[Op] = ()) -> set[Value]:
    """The values whose repetition would make a long program quadratic, beside those that are `kept`.

    A statement is a store or a kept value.
    """
    # Sets of ops are the bits of an int, whose unions cost next to nothing.
    bits = {op: 1 << number for number, op in enumerate(body)}
    sharers: dict[Op, int] = defaultdict(int)
    for op in reversed(body):
        for operand in op.operands:
            sharers[operand] |= bits[op] if isinstance(op, Store) or op in kept else sharers[op]
    found: set[Value] = set()
    slices: dict[Op, int] = {}
    for op in body:
        if not isinstance(op, Value) or op in kept or sharers[op].bit_count() <= MAX_SHARERS:
            continue
        needed = bits[op]
        for operand in op.operands:
            needed |= slices.get(operand, 0)
        if needed.bit_count() > MAX_REPEATED_OPS and not isinstance(op, Reindex):
            found.add(op)
        else:
            slices[op] = needed
    return found
