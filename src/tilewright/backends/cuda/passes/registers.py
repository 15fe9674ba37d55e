"""Finds the scratch buffers that can live in registers: each element is only used by threads that hold it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from tilewright.analysis.dataflow import backward_slice
from tilewright.analysis.steps import is_plain_store, steps
from tilewright.analysis.views import view_of
from tilewright.backends.cuda.fragments import Fragments
from tilewright.backends.cuda.passes.arrangements import sums_fit
from tilewright.backends.cuda.passes.layouts import ThreadPlan, assign_layouts
from tilewright.backends.cuda.passes.matmuls import (
    arrangements_for,
    is_whole_scratch,
    matmuls_in,
    subdivide,
)
from tilewright.backends.cuda.passes.operand_layouts import uses_tensor_cores
from tilewright.backends.cuda.schedule import Schedule, registers_for
from tilewright.backends.loop_nests import Domain, ElementAccess
from tilewright.ir import ops
from tilewright.ir.ops import Buffer, Grid, If, Matmul, Space, Store
from tilewright.ir.placement import SCALAR, Layout, Registers

# What a thread may spend on a tile's values, of the 128 registers that it can have, or of 255 with fragments.
KEPT_REGISTERS, FRAGMENT_REGISTERS = 64, 208


class RegisterPlan:
    """The sums of matmuls are held first, and the rest as far as the budget allows."""

    def __init__(self, plan: ThreadPlan) -> None:
        self.plan = plan
        self.budget = FRAGMENT_REGISTERS if plan.schedule.fragments else KEPT_REGISTERS
        self.held: dict[Buffer, Registers] = {}
        self.all_fit = True
        self._selections = [
            plan.lifetimes.during(op)
            for op in plan.lifetimes.moments
            if isinstance(op, If)
            and all(is_plain_store(step[0]) for block in op.blocks for step in steps(block))
        ]
        needs, sums = _needs(plan), [store.buffer for store, _ in matmuls_in([plan.grid])]
        moments = {plan.lifetimes.moments[step[0]] for step in plan.lifetimes.steps}
        for buffer in sorted(plan.lifetimes.spans, key=lambda buffer: buffer not in sums):
            if len(needs[buffer]) != 1 or (need := needs[buffer].pop()) is None:
                continue
            with_it = self.held | {buffer: need}
            busiest = max(self.used(with_it, at) for at in plan.lifetimes.spans[buffer] if at in moments)
            if buffer.placement or busiest <= self.budget:
                self.held = with_it
            else:
                self.all_fit = False

    @property
    def in_memory(self) -> set[Buffer]:
        return self.plan.lifetimes.spans.keys() - self.held.keys()

    def used(self, held: Mapping[Buffer, Registers], moment: int) -> int:
        """The registers in use at a moment.

        A buffer that a step reads last is reused for one that it writes.
        """
        spans, lanes = self.plan.lifetimes.spans, self.plan.schedule.lanes
        live = [
            (spans[buffer], registers_for(need.layout, buffer.dtype, lanes if need.along_lanes else 1))
            for buffer, need in held.items()
            if moment in spans[buffer]
        ]
        # A branch that only computes element by element counts as one step.
        now = next((during for during in self._selections if moment in during), range(moment, moment + 1))
        ending = sum(count for span, count in live if span[0] not in now and span[-1] in now)
        starting = sum(count for span, count in live if span[0] in now and span[-1] not in now)
        return sum(count for _, count in live) - min(ending, starting)


def fit_in_registers(grid: Grid, schedule: Schedule) -> RegisterPlan:
    """The first arrangement of warps that holds all that it might, or else the one that holds the most."""
    plans = []
    for fragments in arrangements_for(grid, schedule):
        plans.append(registers := _with_sums_held(grid, schedule, fragments))
        in_memory = (op for store, op in matmuls_in([grid]) if store.buffer in registers.in_memory)
        if registers.all_fit and all(sums_fit(fragments, op) for op in in_memory):
            return registers
    return min(plans, key=lambda plan: sum(min(b.size_in_bytes.high, 1 << 30) for b in plan.in_memory))


def _with_sums_held(grid: Grid, schedule: Schedule, fragments: Fragments) -> RegisterPlan:
    """A matmul whose destination cannot be in registers gets sums of its own, which may displace others."""
    in_memory: set[Buffer] = set()
    all_fit = True
    while True:
        registers = RegisterPlan(assign_layouts(*subdivide(grid, schedule, fragments, in_memory)))
        registers.all_fit = all_fit = all_fit and registers.all_fit
        missing = {store.buffer for store, _ in matmuls_in([registers.plan.grid])} - registers.held.keys()
        if missing <= in_memory:
            return registers
        in_memory |= missing


def _needs(plan: ThreadPlan) -> dict[Buffer, set[Registers | None]]:
    """How each use needs its buffer to be held; `None` stands for memory."""
    needs: dict[Buffer, set[Registers | None]] = defaultdict(set)
    written = {buffer for buffer in ops.written_buffers([plan.grid]) if buffer.space is not Space.SCRATCH}
    for step in plan.lifetimes.steps:
        op, used = step[0], backward_slice(step)
        layouts = plan.layouts(op) if op in plan.segments else {}
        for nest in plan.segments.get(op, ()):
            for access in (access for statement in nest.statements for access in statement.accesses):
                need = registers_of(access, nest.domain, layouts[nest.domain])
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
            for buffer, need in _matmul_needs(op, op.value, plan.schedule):
                needs[buffer].add(need)
        elif op not in plan.segments and not op.blocks:
            for buffer in ops.buffers(used):
                needs[buffer].add(None)
    return needs


def _may_differ(store: Store, written: set[Buffer]) -> bool:
    """Whether threads could store different values, as they read what other tiles write."""
    used = backward_slice([store])
    return any(isinstance(op, ops.Scatter) for op in used) or not written.isdisjoint(ops.read_buffers(used))


def registers_of(access: ElementAccess, domain: Domain, layout: Layout) -> Registers | None:
    """How the access needs its buffer in registers, or `None` if that is not possible.

    It must span the buffer, since a register is written whole even at a ragged edge.
    """
    axes = list(zip(access.index, access.op.buffer.shape, strict=True))
    if isinstance(access.op, ops.Gather) or any(at != 0 for at, extent in axes if extent == 1):
        return None
    if not (spanned := [(at, extent) for at, extent in axes if extent != 1]):
        return SCALAR
    if layout.outer_steps and spanned == [(axis.expr, axis.extent) for axis in domain.outer]:
        return Registers(layout.per_row, along_lanes=False)
    is_unrolled = layout.outer_steps and layout.lane_steps
    if is_unrolled and spanned == [(axis.expr, axis.extent) for axis in domain.parallel]:
        return Registers(layout, along_lanes=True)
    return None


def _matmul_needs(store: Store, op: Matmul, schedule: Schedule) -> list[tuple[Buffer, Registers | None]]:
    """The fragments of a 16-bit tile are, pair by pair, those that the tensor cores take for `a`."""
    fragments, a, b = schedule.fragments, view_of(op.a), view_of(op.b)
    assert fragments and a and b
    fits = is_whole_scratch(a) and a.shape[1].high <= fragments.max_columns and fragments.across == 1
    takes_fragments = fits and uses_tensor_cores(op) and op.a.dtype.itemsize == 2
    return [
        (store.buffer, Registers(fragments.layout(*op.shape), along_lanes=True)),
        (a.buffer, Registers(fragments.layout(*a.shape), along_lanes=True) if takes_fragments else None),
        (b.buffer, None),
    ]
