"""Lays out a call's one workspace. Buffers that are never needed at the same time share their place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.analysis.lifetimes import Lifetimes
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import ZERO, Expr, ceil_divide, maximum
from tilewright.ir.ops import WORKSPACE_ALIGNMENT, Buffer, Op, Space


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
    lifetimes = Lifetimes(body, Space.WORKSPACE, assumptions)
    for launch, own in spills.items():
        for buffer in own:
            lifetimes.extend(buffer, launch)
    for buffer, span in sorted(lifetimes.spans.items(), key=lambda entry: (entry[1].start, entry[1].stop)):
        size = ceil_divide(buffer.size_in_bytes, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        free = (slot for slot in slots if slot.busy_until < span.start)
        slot = min(free, key=lambda slot: abs(assumptions.value(slot.size - size)), default=None)
        if slot is None:
            slots.append(slot := _Slot(size))
        slot.size, slot.busy_until = maximum(slot.size, size), span[-1]
        slot.buffers.append(buffer)
    offsets, used = dict[Buffer, Expr](), ZERO
    for slot in slots:
        offsets |= dict.fromkeys(slot.buffers, used)
        used += slot.size
    return Workspace(offsets, used + WORKSPACE_ALIGNMENT if slots else None)
