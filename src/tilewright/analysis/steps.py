"""A block as a sequence of steps: runs of plain stores, which can be fused, and ops that stand alone."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from tilewright.analysis.elements import element
from tilewright.ir import maps, ops
from tilewright.ir.index import ZERO, Expr, offset
from tilewright.ir.ops import Buffer, Load, Op, OpaqueOp, Read, Scatter, Store, Value, View


def is_plain_store(op: Op) -> bool:
    return isinstance(op, Store) and not isinstance(op.value, OpaqueOp | Scatter)


def steps(block: Iterable[Op]) -> Iterator[list[Op]]:
    """The ops with effects, in groups. The store of a scatter's result goes with the scatter."""
    group: list[Op] = []
    for op in filter(ops.has_effect, block):
        joins = group and (
            (is_plain_store(op) and is_plain_store(group[0]))
            or (isinstance(op, Store) and op.value is group[-1])
        )
        if group and not joins:
            yield group
            group = []
        group.append(op)
    if group:
        yield group


def is_segment(step: list[Op]) -> bool:
    """Whether it is computed element by element."""
    return is_plain_store(step[0]) or isinstance(step[0], Scatter)


def breaks(block: Iterable[Op]) -> bool:
    """Whether it may leave the loop around it."""
    return any(
        isinstance(op, ops.Break) or (isinstance(op, ops.If) and any(map(breaks, op.blocks))) for op in block
    )


def backward_slice(step: Iterable[Op], follows: Callable[[Value], bool] = lambda value: True) -> list[Op]:
    """The ops and the values that they need, in program order."""
    found = set(pending := list(step))
    while pending:
        more = {value for value in pending.pop().operands if value not in found and follows(value)}
        found |= more
        pending += more
    return sorted(found, key=lambda op: op.serial)


def feeding(body: Iterable[Op], buffers: Iterable[Buffer]) -> set[Value | Buffer]:
    """All that can have an effect on `buffers` or on an unknown, those included."""
    waiting: list[Value | Buffer] = list(buffers)
    stored: dict[Value | Buffer, list[Value]] = defaultdict(list)
    for op in ops.walk(body):
        if isinstance(op, Store | Scatter):
            stored[op.buffer] += op.operands
        elif isinstance(op, ops.Bind):
            waiting.append(op.source)
    found: set[Value | Buffer] = set()
    while waiting:
        if (source := waiting.pop()) not in found:
            found.add(source)
            waiting += source.operands if isinstance(source, Value) else stored[source]
            waiting += [source.buffer] if isinstance(source, Read | Scatter) else []
    return found


def users_in(body: Iterable[Op]) -> dict[Op, list[Op]]:
    users: dict[Op, list[Op]] = defaultdict(list)
    for op in ops.walk(body):
        for operand in dict.fromkeys(op.operands):
            users[operand].append(op)
    return users


def alignment_of(buffer: Buffer, start: Expr) -> int:
    """In bytes, of the element at that offset."""
    return math.gcd(buffer.alignment, start.common_factor * buffer.dtype.itemsize)


def view_of(op: Value | Store) -> View | None:
    """Where a store writes, or where a value already lies in memory."""
    shape = op.map.shape if isinstance(op, Store) else op.shape
    at = maps.coordinates(shape)
    if isinstance(op, Store):
        buffer, address = op.buffer, offset(op.map.index, op.buffer.strides)
    elif isinstance((node := element(op, at)).value, Load) and not node.value.guarded:
        buffer, address = node.value.buffer, node.address
    else:
        return None
    strides = [address.slope(entry.atom) if entry.atom else ZERO for entry in at]
    if any(stride is None or stride.axes for stride in strides):
        return None
    start = address.substitute({entry.atom: ZERO for entry in at if entry.atom})
    return View(buffer, start, shape, tuple(stride for stride in strides if stride is not None))
