"""Finds the scratch buffers that can live in registers: each element is only used by threads that hold it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from tilewright.analysis.steps import backward_slice, view_of
from tilewright.backends.cuda.lifetimes import Lifetimes
from tilewright.backends.cuda.passes.matmuls import is_piece, is_whole_scratch, matmuls_in, uses_tensor_cores
from tilewright.backends.cuda.schedule import MAX_FRAGMENT_COLUMNS, Layout, Schedule, registers_for
from tilewright.backends.loop_nests import Access, Domain, LoopNest
from tilewright.ir import ops
from tilewright.ir.ops import Buffer, Grid, Load, Matmul, Op, Space, Store

# What a thread may spend on a tile's values, of the 128 registers that it can have, or of 255 with fragments.
KEPT_REGISTERS, FRAGMENT_REGISTERS = 64, 208


class Holding(NamedTuple):
    """Unless it varies `along_lanes`, an element is held by all the threads that share its row."""

    layout: Layout
    along_lanes: bool

    def registers(self, buffer: Buffer, lanes: int) -> int:
        return registers_for(self.layout, buffer.dtype, lanes if self.along_lanes else 1)


# Every thread has it.
SCALAR = Holding(Layout(1, 1, 1), along_lanes=False)


def held_buffers(
    grid: Grid,
    segments: Mapping[Op, list[LoopNest]],
    layouts: Mapping[Domain, Layout],
    schedule: Schedule,
    lifetimes: Lifetimes,
) -> tuple[dict[Buffer, Holding], bool]:
    """Sums of matmuls first, and the rest as far as there is room; and whether there was room for all."""
    # How each use needs the buffer to be held; `None` stands for memory.
    needs: dict[Buffer, set[Holding | None]] = defaultdict(set)
    written = {buffer for buffer in ops.written_buffers([grid]) if buffer.space is not Space.SCRATCH}
    for step in lifetimes.steps:
        op, used = step[0], backward_slice(step)
        for nest in segments.get(op, ()):
            for access in (access for statement in nest.statements for access in statement.accesses):
                need = _holding(access, nest.domain, layouts[nest.domain])
                is_unsafe = (
                    need == SCALAR and isinstance(access.op, Store) and _may_differ(access.op, written)
                )
                needs[access.op.buffer].add(None if is_unsafe else need)
        if isinstance(op, ops.Scatter):
            needs[op.buffer].add(None)
        elif isinstance(op, ops.Bind | ops.Print):
            for buffer in ops.buffers(used):
                needs[buffer].add(SCALAR if all(extent == 1 for extent in buffer.shape) else None)
        elif isinstance(op, Store) and isinstance(op.value, Matmul):
            for buffer, need in _matmul_needs(op, op.value, schedule):
                needs[buffer].add(need)
        elif op not in segments and not op.blocks:
            for buffer in ops.buffers(used):
                needs[buffer].add(None)

    sums = [store.buffer for store, _ in matmuls_in([grid])]
    held: dict[Buffer, Holding] = {}
    all_fit = True
    for buffer in sorted(lifetimes.spans, key=lambda buffer: buffer not in sums):
        need = next(iter(needs[buffer])) if len(needs[buffer]) == 1 else None
        if need is None:
            continue
        with_it = held | {buffer: need}
        busiest = max(
            registers_held(with_it, lifetimes, at, schedule.lanes) for at in lifetimes.spans[buffer]
        )
        if is_piece(buffer) or busiest <= register_budget(schedule):
            held = with_it
        else:
            all_fit = False
    return held, all_fit


def register_budget(schedule: Schedule) -> int:
    return FRAGMENT_REGISTERS if schedule.fragments else KEPT_REGISTERS


def registers_held(held: Mapping[Buffer, Holding], lifetimes: Lifetimes, moment: int, lanes: int) -> int:
    """What a step reads for the last time gives way, element by element, to what it writes first."""
    live = [
        (lifetimes.spans[b], need.registers(b, lanes))
        for b, need in held.items()
        if moment in lifetimes.spans[b]
    ]
    now = lifetimes.stretch(moment)
    ending = sum(count for span, count in live if span[0] not in now and span[-1] in now)
    starting = sum(count for span, count in live if span[0] in now and span[-1] not in now)
    return sum(count for _, count in live) - min(ending, starting)


def _may_differ(store: Store, written: set[Buffer]) -> bool:
    """Threads that read what other tiles write could disagree on a scalar, and then on a branch."""
    used = backward_slice([store])
    return any(isinstance(op, ops.Scatter) for op in used) or not written.isdisjoint(ops.read_buffers(used))


def _holding(access: Access, domain: Domain, layout: Layout) -> Holding | None:
    """An access must span its buffer, since a register is written whole even at a ragged edge."""
    spanned = [
        (at, extent) for at, extent in zip(access.index, access.op.buffer.shape, strict=True) if extent != 1
    ]
    if not isinstance(access.op, Load | Store) or any(
        at != 0 for at, extent in zip(access.index, access.op.buffer.shape, strict=True) if extent == 1
    ):
        return None
    if not spanned:
        return SCALAR
    if layout.outer_steps and spanned == [(axis.expr, axis.extent) for axis in domain.outer]:
        return Holding(Layout(layout.threads, 1, layout.outer_steps, layout.is_fragments), along_lanes=False)
    is_unrolled = layout.outer_steps and layout.lane_steps
    if is_unrolled and spanned == [(axis.expr, axis.extent) for axis in domain.parallel]:
        return Holding(layout, along_lanes=True)
    return None


def _matmul_needs(store: Store, op: Matmul, schedule: Schedule) -> list[tuple[Buffer, Holding | None]]:
    """The fragments of a 16-bit tile are, pair by pair, those that the tensor cores take for `a`."""
    fragments, a, b = schedule.fragments, view_of(op.a), view_of(op.b)
    assert fragments and a and b
    fits = is_whole_scratch(a) and a.shape[1].high <= MAX_FRAGMENT_COLUMNS
    takes_fragments = fits and uses_tensor_cores(op) and op.a.dtype.itemsize == 2
    return [
        (store.buffer, Holding(fragments.layout(*op.shape), along_lanes=True)),
        (a.buffer, Holding(fragments.layout(*a.shape), along_lanes=True) if takes_fragments else None),
        (b.buffer, None),
    ]
