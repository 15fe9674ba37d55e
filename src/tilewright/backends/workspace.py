"""Lays out a call's one workspace. Buffers that are never needed at the same time share their place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.analysis.steps import backward_slice
from tilewright.ir import ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import ZERO, Expr, ceil_divide, maximum
from tilewright.ir.ops import WORKSPACE_ALIGNMENT, Buffer, Grid, Loop, Op, Space

# The first and the last moment at which a buffer is needed.
Span = tuple[int, int]


@dataclass(frozen=True)
class Workspace:
    offsets: dict[Buffer, Expr]
    # With room to align the start, whatever the allocator gives. `None` if no workspace is needed.
    size: Expr | None


@dataclass
class _Slot:
    size: Expr
    buffers: list[Buffer] = field(default_factory=list)
    busy_until: int = -1


def plan_workspace(
    body: Sequence[Op], spills: Mapping[Op, Iterable[Buffer]], assumptions: Assumptions
) -> Workspace:
    """`spills` has the scratch that each kernel keeps here. The sizes of this call guide the choice."""
    slots: list[_Slot] = []
    for buffer, (first, last) in sorted(_lifetimes(body, spills).items(), key=lambda entry: entry[1]):
        size = ceil_divide(buffer.size_in_bytes, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        free = (slot for slot in slots if slot.busy_until < first)
        slot = min(free, key=lambda slot: abs(assumptions.value(slot.size - size)), default=None)
        if slot is None:
            slots.append(slot := _Slot(size))
        slot.size, slot.busy_until = maximum(slot.size, size), last
        slot.buffers.append(buffer)
    offsets, used = dict[Buffer, Expr](), ZERO
    for slot in slots:
        offsets |= dict.fromkeys(slot.buffers, used)
        used += slot.size
    return Workspace(offsets, used + WORKSPACE_ALIGNMENT if slots else None)


def _lifetimes(body: Sequence[Op], spills: Mapping[Op, Iterable[Buffer]]) -> dict[Buffer, Span]:
    """A buffer that a host loop uses may carry a value between iterations, so it spans the loop."""
    spans: dict[Buffer, Span] = {}

    def need(buffers: Iterable[Buffer], first: int, last: int) -> None:
        for buffer in buffers:
            if buffer.space is Space.WORKSPACE:
                before = spans.get(buffer, (first, last))
                spans[buffer] = min(before[0], first), max(before[1], last)

    moments = {op: moment for moment, op in enumerate(ops.walk(body))}
    for op, moment in moments.items():
        if ops.has_effect(op) and not isinstance(op, ops.If):
            end = moment + len(list(ops.walk([op]))) - 1 if isinstance(op, Grid | Loop) else moment
            need([*ops.buffers(backward_slice([op])), *spills.get(op, ())], moment, end)
    return spans
