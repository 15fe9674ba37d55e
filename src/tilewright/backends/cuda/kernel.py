"""A grid as a CUDA kernel: a block runs one tile, and each of its threads a vector at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from tilewright.backends.code import Code, Variable, element_type, suffix
from tilewright.backends.cuda import routines
from tilewright.backends.cuda.barriers import Barriers, Touch
from tilewright.backends.cuda.lifetimes import Lifetimes, SharedMemory
from tilewright.backends.cuda.operands import ProductPrinter
from tilewright.backends.cuda.products import products_in, subdivide
from tilewright.backends.cuda.registers import KEPT_REGISTERS, held_buffers, register_budget, registers_held
from tilewright.backends.cuda.schedule import WARP, Fragments, Schedule, registers_for
from tilewright.backends.cuda.vectors import CudaVectors
from tilewright.backends.lowering import KernelPrinter, Read, Saved, read_elsewhere
from tilewright.backends.reuse import Room, keep_repeated, load_ahead
from tilewright.backends.sweeps import Access, Domain, Statement, Sweep, plan_sweeps
from tilewright.backends.vectors import ALL_LANES, Step
from tilewright.ir import dtypes, ops
from tilewright.ir.elements import Element
from tilewright.ir.index import Axis, Expr, as_expr, minimum, product, unravel, upper_bound
from tilewright.ir.ops import Buffer, Grid, Load, Op, Reduce, Space, Store, Value
from tilewright.ir.steps import View, cone

# Scratch beyond this is in the workspace, so that a multiprocessor still has room for two blocks.
SHARED_BYTES = 112 << 10
TRANSPOSED_BYTES = 20 << 10
# A kernel whose scratch is in the workspace runs this many blocks, each of which takes many tiles.
SPILLING_BLOCKS = 256
# CUDA's `printf` takes no more.
PRINTED_VALUES = 32


@dataclasses.dataclass
class _Segment:
    free_registers: int
    # The values that a sweep reads from another.
    saved: set[Value] = dataclasses.field(default_factory=set)
    loaders: list[Sweep] = dataclasses.field(default_factory=list)
    # The declarations of what it has in registers.
    arrays: list[str] = dataclasses.field(default_factory=list)


def plan_kernel(name: str, grid: Grid, schedule: Schedule, shared_limit: int) -> CudaKernel:
    """A product whose destination turns out not to be in registers gets sums of its own."""
    in_memory: set[Buffer] = set()
    while True:
        kernel = CudaKernel(name, *subdivide(grid, schedule, in_memory), shared_limit)
        missing = {store.buffer for store, _ in products_in([kernel.grid])} - kernel.held.keys()
        if not missing:
            return kernel
        assert not missing <= in_memory, "a piece is always in registers"
        in_memory |= missing


class CudaKernel(KernelPrinter):
    # Many threads hide the latency.
    accumulators = 1
    vectors: CudaVectors

    def __init__(self, name: str, grid: Grid, schedule: Schedule, shared_limit: int) -> None:
        plan = partial(
            plan_sweeps, save_broadcasts=False, transposed_bytes=min(TRANSPOSED_BYTES, SHARED_BYTES // 2)
        )
        if schedule.fragments:
            plan = partial(plan, domain_of=schedule.fragments.domain_of)
        super().__init__(name, grid, schedule.assumptions, CudaVectors(Code(), schedule.lanes), plan)
        self.schedule = schedule
        self.kinds = {type(op) for op in ops.walk(grid.body)}
        domains = [sweep.domain for sweep in self.sweeps]
        has_routines = not self.kinds.isdisjoint({ops.Scan, ops.Sort})
        self.threads = schedule.block_threads(domains, routines.ROUTINE_THREADS if has_routines else WARP)
        self.layouts = {domain: schedule.layout(domain, self.threads) for domain in domains}
        self.lifetimes = Lifetimes(grid, self.assumptions)
        self.held = held_buffers(grid, self.segments, self.layouts, schedule, self.lifetimes)
        self.vectors.held.update(self.held)
        # Each reduction and each binding may have an array of its own beside what is planned.
        small_arrays = sum(isinstance(s.op, Reduce) for sweep in self.sweeps for s in sweep.statements)
        small_arrays += sum(isinstance(op, ops.Bind) for op in ops.walk(grid.body))
        self.shared = SharedMemory(
            self.lifetimes, shared_limit - small_arrays * max(self.threads // WARP * 8, 16)
        )
        self.barriers = Barriers(self.code, self.shared.alias)
        self.products = ProductPrinter(
            grid, schedule.fragments or Fragments(self.threads), self.held, self.barriers
        )
        # The arrays, indexed by outer step and lane step, of values that only their own thread reads.
        self.registers: dict[Saved, tuple[str, bool]] = {}
        self.plans: dict[Op, _Segment] = {}
        # The function of each scan and sort, and its room.
        self.calls: dict[Op, tuple[str, Buffer | None]] = {}
        # For each loop that is open, what has been touched where a `break` leaves it.
        self.exits: list[set[Touch]] = []
        # What the sweep being printed must have read in every thread before one of them writes it.
        self.read_by_all: set[Buffer] = set()

    @property
    def blocks(self) -> Expr:
        return minimum(self.tiles, as_expr(SPILLING_BLOCKS)) if self.spills else self.tiles

    def print(self) -> str:
        code = self.code
        for step in self.lifetimes.steps:
            if (op := step[0]) in self.segments:
                self.plans[op] = self._plan_segment(op)
            elif isinstance(op, Store) and isinstance(op.value, ops.Scan | ops.Sort):
                self.calls[op] = self._plan_routine(op, op.value)
        self._place_scratch()

        code.add("tw_await_previous_kernel();")
        loop = f"for (int64_t tile = tw_block(); tile < {code.index(self.tiles)}; tile += tw_blocks())"
        with code.block(loop if self.spills else ""):
            code.add(*["const int64_t tile = tw_block();"] * (not self.spills))
            self.bind_tile()
            code.add(*["tw_let_next_kernel_start();"] * (self._first_step not in self.segments))
            self.print_block(self.grid.body)
            code.add(*["tw_barrier();"] * bool(self.spills))
        return self.code.text(
            f"TW_KERNEL({self.threads})", f"{self.name}({', '.join(self.parameters().values())})"
        )

    @property
    def _first_step(self) -> Op | None:
        return next(filter(ops.has_effect, self.grid.body), None)

    def _plan_segment(self, first: Op) -> _Segment:
        sweeps, moment = self.segments[first], self.lifetimes.moments[first]
        held = registers_held(self.held, self.lifetimes, moment, self.vectors.lanes)
        readers = read_elsewhere(sweeps)
        plan = _Segment(min(register_budget(self.schedule) - held, KEPT_REGISTERS))
        plan.saved = {statement.result.value for statement in readers}
        for statement, reads in readers.items():
            if not self._save_in_registers(plan, statement, reads):
                node = statement.result
                self.scratch[node.value] = self.new_scratch(node, statement.domain, node.at, reads)
                self.lifetimes.extend(self.scratch[node.value], first)
        room = Room(self._registers_to_keep, lambda total: total.high <= plan.free_registers)
        keep_repeated(sweeps, room, loads=True)
        if not self.schedule.fragments:
            plan.loaders = load_ahead(sweeps, room, self._is_worth_loading_ahead)
        plan.arrays += [self._new_array((domain, node), node, domain) for domain, node in room.gaps]
        return plan

    def _plan_routine(self, store: Store, op: ops.Scan | ops.Sort) -> tuple[str, Buffer | None]:
        if isinstance(op, ops.Scan):
            function, size = routines.scan(op, self.view(store), self.threads, self.assumptions)
        else:
            function, size = routines.sort(op, self.threads, self.assumptions)
        if size is None:
            return function, None
        room = ops.local_buffer(self.code.fresh("room"), dtypes.uint8, (size,), Space.SCRATCH)
        self.scratch_sizes[room] = size
        self.lifetimes.extend(room, store)
        return function, room

    def _place_scratch(self) -> None:
        """Registers, else shared memory, else the workspace."""
        self.products.place(self.shared)
        limit = min(SHARED_BYTES, self.shared.limit)
        tiles = upper_bound(self.tiles)
        workers = as_expr(SPILLING_BLOCKS) if tiles is None else minimum(tiles, as_expr(SPILLING_BLOCKS))
        for buffer, size in sorted(self.scratch_sizes.items(), key=lambda entry: entry[1].high):
            if buffer in self.held:
                layout, along_lanes = self.held[buffer]
                sizes = f"[{layout.outer_steps}]" + f"[{layout.lane_steps}]" * along_lanes
                self.code.add(f"tw_{suffix(buffer.dtype)} {buffer.name}{sizes} = {{}};")
            elif buffer in self.lifetimes.spans:
                bound = self.assumptions.bound(size, limit)
                if bound is None or not self.shared.place(buffer, bound, max(limit, self.shared.bytes)):
                    self.spill(buffer, workers, "(int64_t)tw_block()")
        for buffer, place in self.shared.places.items():
            kind = element_type(buffer.dtype)
            self.code.add(f"{kind} *const {buffer.name} = ({kind} *)(tw_shared_memory() + {place.start});")

    def print_work(self, step: list[Op]) -> None:
        op, moment = step[0], self.lifetimes.moments[step[0]]
        for buffer, holding in self.held.items():
            # A ragged edge is not written, so what an earlier turn left there would stay in its registers.
            if self.exits and holding.along_lanes and self.lifetimes.spans[buffer].start == moment:
                self.code.add(f"tw_clear({buffer.name});")
        if op in self.segments:
            self._print_segment(op)
        elif isinstance(op, Store) and isinstance(op.value, ops.Matmul):
            self.products.print_product(op, op.value)
        else:
            self.barriers.before(self._touches(step))
            if isinstance(op, ops.Print):
                self._print_text(op)
            else:
                assert isinstance(op, Store)
                self._print_routine(op)

    def print_loop(self, loop: ops.Loop) -> None:
        """A turn may follow anything that the turn before it has done."""
        barriers, during = self.barriers, self.lifetimes.during(loop)
        with self.products.around(loop):
            self.exits.append(set(barriers.pending))
            for step in self.lifetimes.steps:
                if self.lifetimes.moments[step[0]] in during and not step[0].blocks:
                    barriers.note(self._touches(step))
            super().print_loop(loop)
            barriers.note(self.exits.pop())

    def print_branch(self, branch: ops.If) -> None:
        before = self.barriers.pending
        with self.code.block(f"if ({self.code.index(branch.margin)} >= 0)"):
            self.print_block(branch.body)
        after, self.barriers.pending = self.barriers.pending, before
        if branch.otherwise:
            with self.code.block("else"):
                self.print_block(branch.otherwise)
        self.barriers.note(after)

    def print_break(self) -> None:
        self.exits[-1] |= self.barriers.pending
        super().print_break()

    def print_binding(self, binding: ops.Bind) -> None:
        self.barriers.before(self._touches([binding]))
        super().print_binding(binding)

    def read(self, view: View) -> str:
        return f"{view.buffer.name}[0][0]" if view.buffer in self.held else super().read(view)

    def bound_value(self, source: Value) -> str:
        """Were other tiles to write it meanwhile, threads that read it for themselves could part ways."""
        value, buffer = super().bound_value(source), self.view(source).buffer
        if buffer.space is Space.SCRATCH or buffer not in ops.written_buffers([self.grid]):
            return value
        self.code.add(f"TW_SHARED int64_t {(agreed := self.code.fresh('agreed'))};", depth=0)
        self.code.add(*["tw_barrier();"] * bool(self.exits), f"if (tw_thread() == 0) {agreed} = {value};")
        self.barriers.wait()
        return agreed

    def _touches(self, step: list[Op]) -> set[Touch]:
        """Everything in memory that a step may touch."""
        used, first = cone(step), step[0]
        written = ops.written_buffers(used)
        written |= (
            {self.scratch[value] for value in self.plans[first].saved if value in self.scratch}
            if first in self.plans
            else set()
        )
        written |= {room for room in self.calls.get(first, ())[1:] if isinstance(room, Buffer)}
        touches = [Touch(buffer, buffer in written) for buffer in (*ops.buffers(used), *written)]
        return {touch for touch in (*touches, *self.products.touches(first)) if touch.buffer not in self.held}

    def _sweep_touches(self, sweep: Sweep) -> Iterator[Touch]:
        accesses = [Access(n.value, n.buffer_index) for n in sweep.keeps if isinstance(n.value, Load)]
        for statement in sweep.statements:
            accesses += statement.accesses
            if isinstance(statement.op, ops.Scatter):
                yield Touch(statement.op.buffer, writes=True)
            for value in (statement.op, *(node.value for node in statement.inputs)):
                if isinstance(value, Value) and value in self.scratch:
                    yield Touch(self.scratch[value], writes=value is statement.op)
        for access in accesses:
            if access.op.buffer not in self.held:
                yield Touch(access.op.buffer, isinstance(access.op, Store), access.index, sweep.domain.axes)

    def _print_segment(self, first: Op) -> None:
        plan = self.plans[first]
        self.code.add(*plan.arrays)
        self._print_sweeps(plan.loaders, plan.saved)
        self.code.add(*["tw_let_next_kernel_start();"] * (first is self._first_step))
        self._print_sweeps(self.segments[first], plan.saved)
        self.barriers.forget_indices()

    def _print_sweeps(self, sweeps: Iterable[Sweep], saved: set[Value]) -> None:
        for sweep in sweeps:
            self.barriers.before(touches := list(self._sweep_touches(sweep)))
            fills_registers = any(
                s.op.buffer in self.held if isinstance(s.op, Store) else s.op in self.registers
                for s in sweep.statements
            )
            is_replicated = fills_registers and sweep.domain.lane is None
            self.read_by_all = {touch.buffer for touch in touches if is_replicated and not touch.writes}
            self.print_sweep(sweep, saved)

    def print_store(self, store: Access, vector: str) -> None:
        self.code.add(*["tw_barrier();"] * (store.op.buffer in self.read_by_all))
        super().print_store(store, vector)

    def _print_routine(self, store: Store) -> None:
        op, (function, room) = store.value, self.calls[store]
        source = self.view(op.operands[0])
        sizes = (*source.shape, op.count) if isinstance(op, ops.Sort) else source.shape
        arguments = [*map(self.code.index, sizes), *self.pointer_and_strides(source)]
        arguments += self.pointer_and_strides(self.view(store))
        if room:
            arguments += [room.name, *[self.code.index(room.shape[0])] * isinstance(op, ops.Sort)]
        self.code.add(f"{function}({', '.join(arguments)});")

    def _print_text(self, op: ops.Print) -> None:
        for first in range(0, len(op.texts), PRINTED_VALUES):
            values = op.values[first : first + PRINTED_VALUES]
            texts = (*op.texts[first : first + PRINTED_VALUES], "")[: len(values) + 1]
            arguments = self.print_format(dataclasses.replace(op, texts=texts, values=values))
            self.code.add(f"if (tw_thread() == 0) printf({', '.join(arguments)});")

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
            if layout.outer_steps and count.low < 1:
                code.add(f"if ({code.index(count)} < 1) break;")
            self.vectors.store_condition = ""
            if groups > 1 or (layout.outer_steps and layout.outer_steps != count):
                code.add(f"const bool active = {place} < {code.index(count)};")
                place, self.vectors.store_condition = f"tw_min({place}, {code.index(count - 1)})", "active"
            if domain.lane is None and layout.threads > 1:
                self.vectors.store_condition += f" && tw_thread() % {layout.threads} == 0"
            if domain.outer:
                flat = Axis("outer", count)
                code.bind(flat, "outer", place)
                for axis, at in zip(
                    domain.outer, unravel(flat.expr, [a.extent for a in domain.outer]), strict=True
                ):
                    code.bind(axis, code.fresh("i"), code.index(at))
            yield

    def lane_loop(self, sweep: Sweep, axis: Axis) -> Iterator[Step]:
        code, layout = self.code, self.layouts[sweep.domain]
        number, name = self.vectors.vector_numbers(axis), code.fresh("j")
        thread = f"tw_thread() % {layout.threads}"
        if layout.lane_steps:
            header = "TW_UNROLL", f"for (int lane_step = 0; lane_step < {layout.lane_steps}; lane_step++)"
        else:
            end = code.index(number.extent)
            header = (
                "TW_UNROLL_SOME",
                f"for (int64_t {name} = {thread}; {name} < {end}; {name} += {layout.threads})",
            )
        place = f"lane_step * {layout.threads} + {thread}" if layout.lane_steps else None
        full = (layout.lane_steps or 0) * layout.threads * self.vectors.lanes
        with ExitStack() as stack:
            if layout.is_fragments and axis.extent.low < axis.extent.high == full:
                # All tiles but the last are full, and their many short steps are better off with no tests.
                with code.block(f"if ({code.index(axis.extent)} == {full})"), code.block(*header):
                    code.bind(number, name, place)
                    yield Step(axis, number, ALL_LANES)
                stack.enter_context(code.block("else"))
            with code.block(*header):
                code.bind(number, name, place)
                if layout.lane_steps and number.extent != layout.lane_steps * layout.threads:
                    code.add(f"if ({name} >= {code.index(number.extent)}) continue;")
                yield self.step_with_tail(axis, number)

    def serial_block(self, domain: Domain) -> int | None:
        return None

    def fold(self, reduction: Reduce, vector: str, domain: Domain) -> str:
        layout = self.layouts[domain]
        arguments = [vector, f"tw_combine_{reduction.combiner.name}_{suffix(reduction.dtype)}()"]
        if layout.threads > WARP:
            arguments.append(self.code.fresh("partial"))
            kind = element_type(reduction.dtype) if reduction.dtype.itemsize > 1 else "int32_t"
            self.code.add(f"TW_SHARED {kind} {arguments[-1]}[{self.threads // WARP}];", depth=0)
            if layout.outer_steps != 1 or self.exits:
                self.code.add("tw_barrier();  // the step before has read its partial results")
        return f"tw_fold<{layout.threads}>({', '.join(arguments)})"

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

    def _registers_for(self, node: Element, domain: Domain) -> int | None:
        """`None` if its loops are not unrolled. A vector whose lanes are all the same counts for nothing."""
        layout, along_lanes = self.layouts[domain], domain.lane in node.axes
        if layout.outer_steps is None or (along_lanes and layout.lane_steps is None):
            return None
        return registers_for(layout, node.value.dtype, self.vectors.lanes) if along_lanes else 0

    def _registers_to_keep(self, node: Element, domain: Domain) -> Expr | None:
        needed = self._registers_for(node, domain)
        is_held = isinstance(node.value, Load) and node.value.buffer in self.held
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
