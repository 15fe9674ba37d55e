"""How the threads of a block run a segment's loop nests, each a vector at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from tilewright.analysis.elements import Element
from tilewright.backends.code import Code, Variable, element_type, suffix
from tilewright.backends.cuda.lifetimes import Lifetimes, SharedMemory
from tilewright.backends.cuda.opaque_ops import OPAQUE_OP_THREADS
from tilewright.backends.cuda.passes.barriers import Barriers, Touch
from tilewright.backends.cuda.passes.registers import (
    KEPT_REGISTERS,
    held_buffers,
    register_budget,
    registers_held,
)
from tilewright.backends.cuda.passes.rows import CachedRow, rows_read_again
from tilewright.backends.cuda.schedule import FRAGMENT_LANES, QUAD, WARP, Schedule, registers_for
from tilewright.backends.cuda.vectors import IS_READER, CudaVectors
from tilewright.backends.loop_nests import Access, Domain, LoopNest, Statement, plan_nests
from tilewright.backends.lowering import KernelPrinter, Read, Saved, read_elsewhere
from tilewright.backends.reuse import Capacity, keep_repeated, load_ahead
from tilewright.backends.vectors import ALL_LANES, Step
from tilewright.ir import ops
from tilewright.ir.index import Axis, Condition, Expr, as_expr, nonnegative, product, unravel
from tilewright.ir.ops import Buffer, Choose, Grid, Op, Reduce, Space, Store, Value


@dataclasses.dataclass
class _Segment:
    free_registers: int
    # The values that a loop nest reads from another, and the memory of those that are not in registers.
    saved: set[Value] = dataclasses.field(default_factory=set)
    scratch: list[Buffer] = dataclasses.field(default_factory=list)
    loaders: list[LoopNest] = dataclasses.field(default_factory=list)
    # The declarations of what it has in registers.
    arrays: list[str] = dataclasses.field(default_factory=list)
    rows: list[CachedRow] = dataclasses.field(default_factory=list)

    @property
    def memory(self) -> list[Buffer]:
        return [*self.scratch, *(row.scratch for row in self.rows)]


class SegmentPrinter(KernelPrinter):
    # Many threads hide the latency.
    accumulators = 1
    vectors: CudaVectors

    def __init__(self, name: str, grid: Grid, schedule: Schedule, transposed_bytes: int) -> None:
        plan = partial(plan_nests, save_broadcasts=False, transposed_bytes=transposed_bytes)
        if schedule.fragments:
            plan = partial(plan, domain_of=schedule.fragments.domain_of)
        super().__init__(name, grid, schedule.assumptions, CudaVectors(Code(), schedule), plan)
        self.schedule = schedule
        domains = [nest.domain for nest in self.nests]
        has_opaque_ops = not self.kinds.isdisjoint({ops.Scan, ops.Sort})
        self.threads = schedule.block_threads(domains, OPAQUE_OP_THREADS if has_opaque_ops else WARP)
        self.layouts = {domain: schedule.layout(domain, self.threads) for domain in domains}
        self.lifetimes = Lifetimes(grid, self.assumptions)
        self.held, self.all_fit = held_buffers(grid, self.segments, self.layouts, schedule, self.lifetimes)
        self.vectors.held.update(self.held)
        self.shared = SharedMemory(self.lifetimes)
        self.barriers = Barriers(self.code, self.shared.alias)
        self.plans: dict[Op, _Segment] = {}
        # The arrays, indexed by outer step and lane step, of values that only their own thread reads.
        self.registers: dict[Saved, tuple[str, bool]] = {}
        # Of the segment being printed: whether it is in a loop, and which ragged axes are full here.
        self.is_repeated = False
        self.full: set[Axis] = set()
        # What the loop nest being printed must have read in every thread before one of them writes it.
        self.read_by_all: set[Buffer] = set()
        self.warps_are_in_one_row = False

    @property
    def cached_rows(self) -> list[CachedRow]:
        return [row for plan in self.plans.values() for row in plan.rows]

    def plan_segment(self, first: Op) -> None:
        nests, moment = self.segments[first], self.lifetimes.moments[first]
        held = registers_held(self.held, self.lifetimes, moment, self.vectors.lanes)
        readers = read_elsewhere(nests)
        plan = self.plans[first] = _Segment(min(register_budget(self.schedule) - held, KEPT_REGISTERS))
        plan.saved = {statement.result.value for statement in readers}
        for statement, reads in readers.items():
            if not self._save_in_registers(plan, statement, reads):
                node = statement.result
                self.scratch[node.value] = self.new_scratch(node, statement.domain, node.at, reads)
                plan.scratch.append(self.scratch[node.value])
                self.lifetimes.extend(self.scratch[node.value], first)
        kept = Capacity(self._registers_to_keep, lambda total: total.high <= plan.free_registers)
        keep_repeated(nests, kept, loads=True)
        if not self.schedule.fragments:
            plan.loaders = load_ahead(nests, kept, self._is_worth_loading_ahead)
            plan.rows = list(rows_read_again(nests, self.assumptions, self.code))
        for row in plan.rows:
            self.kinds.add(CachedRow)
            self.lifetimes.extend(row.scratch, first)
        plan.arrays += [self._new_array((domain, node), node, domain) for domain, node in kept.gaps]

    def _save_in_registers(self, plan: _Segment, statement: Statement, reads: list[Read]) -> bool:
        node, home = statement.result, statement.domain

        def by_same_thread(domain: Domain, read: Element) -> bool:
            ours, theirs = self.layouts[home], self.layouts[domain]
            same_lanes = domain.lane == home.lane or home.lane not in node.axes
            same_groups = (ours.threads, ours.is_fragments) == (theirs.threads, theirs.is_fragments)
            return (
                read == node
                and same_lanes
                and same_groups
                and domain.outer == home.outer
                and bool(theirs.outer_steps)
            )

        needed = self._registers_for(node, home)
        if (
            needed is None
            or needed > max(plan.free_registers, 0)
            or not all(by_same_thread(*read) for read in reads)
        ):
            return False
        plan.free_registers -= needed
        plan.arrays.append(self._new_array(node.value, node, home))
        return True

    def _registers_for(self, node: Element, domain: Domain) -> int | None:
        """`None` if its loops are not unrolled. A vector whose lanes are all the same counts for nothing."""
        layout, along_lanes = self.layouts[domain], domain.lane in node.axes
        if layout.outer_steps is None or (along_lanes and layout.lane_steps is None):
            return None
        return registers_for(layout, node.value.dtype, self.vectors.lanes) if along_lanes else 0

    def _registers_to_keep(self, node: Element, domain: Domain) -> Expr | None:
        needed = self._registers_for(node, domain)
        is_held = isinstance(node.value, ops.Read) and node.value.buffer in self.held
        return None if needed is None or is_held else as_expr(needed)

    def _new_array(self, key: Saved, node: Element, domain: Domain) -> str:
        layout, per_lane_step = self.layouts[domain], domain.lane in node.axes
        self.registers[key] = (name := self.code.fresh("kept"), per_lane_step)
        sizes = f"[{layout.outer_steps}]" + f"[{layout.lane_steps}]" * per_lane_step
        return f"tw_{suffix(node.value.dtype)} {name}{sizes};"

    def _is_worth_loading_ahead(self, node: Element, domain: Domain) -> bool:
        """What every tile reads alike comes from the cache, and is not worth many registers."""
        varies = node.address.axes != {domain.lane} or bool(node.address.unknowns)
        return varies or (self.layouts[domain].lane_steps or math.inf) <= 2

    def print_segment(self, first: Op, *, lets_next_kernel_start: bool) -> None:
        code, plan, nests = self.code, self.plans[first], self.segments[first]
        self.is_repeated = first in self.lifetimes.in_loops
        code.add(*plan.arrays)
        rows = [row for row in plan.rows if row.bytes]
        for row in rows:
            self.barriers.before([Touch(row.source, writes=False), Touch(row.scratch, writes=True)])
            row.start_copy(code, self.threads)
        self._print_nests(plan.loaders, plan.saved)
        code.add(*["tw_let_next_kernel_start();"] * lets_next_kernel_start)
        if rows:
            code.add("tw_wait_copies();")
            self.barriers.wait()
        self.vectors.cached = {row.source: row for row in rows}
        # All tiles but the last are full, and the many short steps over fragments are better off untested.
        ragged = {
            lane: int(lane.extent.high)
            for nest in nests
            if (lane := nest.domain.lane) and self.layouts[nest.domain].is_fragments
            if lane.extent.low < lane.extent.high and lane.extent.high % (QUAD * FRAGMENT_LANES) == 0
        }
        all_full = " && ".join(f"{code.index(lane.extent)} == {most}" for lane, most in ragged.items())
        for is_full in self.barriers.branches(all_full, has_otherwise=True) if ragged else [False]:
            self.full = set(ragged) if is_full else set()
            self._print_nests(nests, plan.saved)
        self.vectors.cached = {}
        self.barriers.note(Touch(row.scratch, writes=False) for row in rows)
        self.barriers.forget_indices()

    def _print_nests(self, nests: Iterable[LoopNest], saved: set[Value]) -> None:
        for nest in nests:
            self.barriers.before(touches := list(self._nest_touches(nest)))
            fills_registers = bool(nest.keeps) or any(
                s.op.buffer in self.held if isinstance(s.op, Store) else s.op in self.registers
                for s in nest.statements
            )
            is_replicated = fills_registers and nest.domain.lane is None
            self.read_by_all = {touch.buffer for touch in touches if is_replicated and not touch.writes}
            overwritten = {t.buffer for t in touches if t.writes and t.buffer.space is Space.SCRATCH}
            # Every thread needs a scalar, but drops a row that it only mirrors.
            self.vectors.overwritten = overwritten if nest.domain.outer else overwritten - self.read_by_all
            self.warps_are_in_one_row = self.layouts[nest.domain].threads >= WARP
            self.print_nest(nest, saved)
            self.vectors.overwritten, self.vectors.store_condition = set(), ""

    def _nest_touches(self, nest: LoopNest) -> Iterator[Touch]:
        accesses = [Access(n.value, n.buffer_index) for n in nest.keeps if isinstance(n.value, ops.Read)]
        for statement in nest.statements:
            accesses += statement.accesses
            if isinstance(statement.op, ops.Scatter):
                yield Touch(statement.op.buffer, writes=True)
            for value in (statement.op, *(node.value for node in statement.inputs)):
                if isinstance(value, Value) and value in self.scratch:
                    yield Touch(self.scratch[value], writes=value is statement.op)
        for access in accesses:
            if access.op.buffer not in self.held:
                yield Touch(access.op.buffer, isinstance(access.op, Store), access.index, nest.domain)

    @contextmanager
    def outer_loops(self, domain: Domain) -> Iterator[None]:
        """Threads beyond the last row mirror it and store nothing, so that all reach every barrier."""
        code, layout = self.code, self.layouts[domain]
        count, groups = product(axis.extent for axis in domain.outer), self.threads // layout.threads
        steps = (
            f"outer_step < {layout.outer_steps}"
            if layout.outer_steps
            else f"outer_step * {groups} < {code.index(count)}"
        )
        counter = "int" if layout.outer_steps else "int64_t"
        with code.block(
            *["TW_UNROLL"] * bool(layout.outer_steps),
            f"for ({counter} outer_step = 0; {steps}; outer_step++)",
        ):
            place = f"outer_step * {groups} + tw_thread() / {layout.threads}"
            if layout.is_fragments:
                place = f"tw_fragment_row<{self.threads}>(outer_step)"
            if layout.outer_steps and domain.serial and count.constant is None and layout.outer_steps > 1:
                # A step in which every thread would only mirror is long here, and so is worth a test.
                code.add(f"if ({code.index(count)} <= outer_step * {groups}) break;")
            elif layout.outer_steps and not nonnegative(count - 1):
                code.add(f"if ({code.index(count)} < 1) break;")
            self.vectors.store_condition = ""
            if groups > 1 or (layout.outer_steps and layout.outer_steps != count):
                code.add(f"const bool active = {place} < {code.index(count)};")
                place, self.vectors.store_condition = f"tw_min({place}, {code.index(count - 1)})", "active"
            if domain.lane is None and layout.threads > 1:
                self.vectors.store_condition += f" && tw_thread() % {layout.threads} == 0"
            if self.vectors.store_condition:
                code.bind(IS_READER, "active" if self.read_by_all else f"({self.vectors.store_condition})")
            else:
                self.vectors.overwritten = set()
            if domain.outer:
                flat = Axis("outer", count)
                code.bind(flat, "outer", place)
                for axis, at in zip(
                    domain.outer, unravel(flat.expr, [a.extent for a in domain.outer]), strict=True
                ):
                    code.bind(axis, code.fresh("i"), code.index(at))
            yield

    def lane_loop(self, nest: LoopNest, axis: Axis) -> Iterator[Step]:
        """Only the last chunk of a reduction is padded, so the others get a loop without its masks."""
        padding = {} if self.layouts[nest.domain].is_fragments else dict(_padding(nest))
        test = " && ".join(map(self.code.holds, padding.values()))
        for is_unpadded in self.code.branches(test, has_otherwise=True) if padding else [False]:
            self.vectors.satisfied = set(padding) if is_unpadded else set()
            yield from self._lane_steps(nest, axis)

    def _lane_steps(self, nest: LoopNest, axis: Axis) -> Iterator[Step]:
        code, layout = self.code, self.layouts[nest.domain]
        number, name = self.vectors.vector_numbers(axis), code.fresh("j")
        thread = f"tw_thread() % {layout.threads}"
        if layout.lane_steps:
            header = "TW_UNROLL", f"for (int lane_step = 0; lane_step < {layout.lane_steps}; lane_step++)"
            place: str | None = f"lane_step * {layout.threads} + {thread}"
            has_spare_threads = number.extent != layout.lane_steps * layout.threads
        else:
            # Unrolling sends threads with different numbers of iterations to different copies of an
            # instruction. So if a store shuffles, all threads of a warp count the same iterations.
            has_spare_threads = self._has_shifted_store(nest, axis, number)
            self.warps_are_in_one_row &= has_spare_threads
            counter, first, place = name, thread, None
            if has_spare_threads:
                counter, first = f"{name}_of_warp", f"{thread} / {WARP} * {WARP}"
                place = f"{counter} + tw_thread() % {WARP}"
            test = f"{counter} < {code.index(number.extent)}"
            header = (
                "TW_UNROLL_SOME",
                f"for (int64_t {counter} = {first}; {test}; {counter} += {layout.threads})",
            )
        with code.block(*header):
            code.bind(number, name, place)
            if layout.is_fragments and axis in self.full:
                yield Step(axis, number, ALL_LANES)
                return
            # A branch for each of so many steps would be slow to compile.
            if layout.is_fragments and axis.extent.constant is None:
                yield self.masked_step(axis, number)
                return
            if has_spare_threads:
                code.add(f"if ({name} >= {code.index(number.extent)}) continue;")
            yield self.step_with_tail(axis, number)

    def _has_shifted_store(self, nest: LoopNest, axis: Axis, number: Axis) -> bool:
        stores = (s.accesses[-1] for s in nest.statements if isinstance(s.op, Store))
        first_lane = {axis: number.expr * self.vectors.lanes}
        return any(
            self.vectors.gains_by_shifting(store.op.buffer, store.address.substitute(first_lane))
            for store in stores
        )

    def serial_block(self, nest: LoopNest) -> int | None:
        return None

    def fold(self, reduction: Reduce, vector: str, domain: Domain) -> str:
        layout = self.layouts[domain]
        arguments = [vector, f"tw_combine_{reduction.combiner.name}_{suffix(reduction.dtype)}()"]
        if layout.threads > WARP:
            arguments.append(self.code.fresh("partial"))
            kind = element_type(reduction.dtype) if reduction.dtype.itemsize > 1 else "int32_t"
            takes_turns, warps = layout.outer_steps != 1 or self.is_repeated, self.threads // WARP
            self.code.add(f"TW_SHARED {kind} {arguments[-1]}[{warps << takes_turns}];", depth=0)
            if takes_turns:  # a slow warp may still be reading the half that the step before wrote
                self.code.add(f"int {arguments[-1]}_half = 0;", depth=0)
                arguments[-1] += f" + ({arguments[-1]}_half ^= {warps})"
        return f"tw_fold<{layout.threads}>({', '.join(arguments)})"

    def print_store(self, store: Access, vector: str) -> None:
        self.code.add(*["tw_barrier();"] * (store.op.buffer in self.read_by_all))
        self.vectors.warps_are_in_one_row = self.warps_are_in_one_row
        super().print_store(store, vector)
        self.vectors.warps_are_in_one_row = False

    def save(self, key: Saved, node: Element, domain: Domain, vector: str) -> None:
        if key in self.registers:
            self.code.add(f"{self.vectors.register(*self.registers[key]).text} = {vector};")
            return
        vectors, threads = self.vectors, self.layouts[domain].threads
        outer = vectors.store_condition
        if domain.lane and vectors.step is None and threads > 1:  # they all hold the same result
            vectors.store_condition = " && ".join(filter(None, [outer, f"tw_thread() % {threads} == 0"]))
        super().save(key, node, domain, vector)
        vectors.store_condition = outer

    def restore(self, key: Saved, node: Element, guarded: bool = False) -> Variable:
        if key not in self.registers:
            return super().restore(key, node, guarded)
        return self.vectors.register(*self.registers[key])


def _padding(nest: LoopNest) -> Iterator[tuple[Condition, Condition]]:
    """The conditions that end along the reduced axis, and each of them at that axis's last element."""
    folded = nest.domain.serial or nest.domain.lane
    if folded and any(isinstance(statement.op, Reduce) for statement in nest.statements):
        for choice in (node for node in nest.evaluated() if isinstance(node.value, Choose)):
            last = choice.expr.substitute({folded: folded.extent - 1})
            if choice.expr.slope(folded) == -1 and not last.is_fixed and last.axes <= set(nest.domain.outer):
                yield choice.condition, last >= 0
