"""Finds where computing every value at each of its uses would make a long program quadratic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from tilewright.ir.ops import Op, Reindex, Store, Value

# A value is kept once it takes more than this many ops, and more than this many statements need it.
MAX_REPEATED_OPS = 48
MAX_SHARERS = 32


def widely_shared(body: Sequence[Op], kept: Collection[Op] = ()) -> set[Value]:
    """The values to keep, beside those that are. A statement is a store or a kept value."""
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
