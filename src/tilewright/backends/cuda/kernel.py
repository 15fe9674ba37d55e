"""A grid as a CUDA kernel: a block runs one tile, and each of its threads a vector at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from tilewright.backends.code import Code, Variable, element_type, suffix
from tilewright.backends.cuda.schedule import ACCESS_BYTES, WARP, Schedule
from tilewright.backends.lowering import KernelPrinter, Read, Saved, read_elsewhere
from tilewright.backends.reuse import Room, keep_repeated, load_ahead
from tilewright.backends.sweeps import Domain, Statement, Sweep, memory_dependences, plan_sweeps
from tilewright.backends.vectors import Step, VectorPrinter
from tilewright.ir.elements import Element
from tilewright.ir.index import Axis, Expr, as_expr, minimum, product, unravel
from tilewright.ir.ops import Buffer, Grid, Op, Reduce

# What a thread may spend on keeping a tile's values, of the 128 registers that it can have.
KEPT_REGISTERS = 64
# Of the 48 KB that a block gets without asking.
SHARED_BYTES = 40 << 10
# A kernel whose scratch is in the workspace runs this many blocks, each of which takes many tiles.
SPILLING_BLOCKS = 256


class CudaVectors(VectorPrinter):
    """Tells each access how its address is aligned, which decides how wide it can be."""

    def function(self, action: str, buffer: Buffer, start: Expr) -> str:
        name = super().function(action, buffer, start)
        return name if action.endswith("strided") else f"{name}<{_alignment(buffer, start)}>"

    def access(self, action: str, buffer: Buffer, start: Expr, stride: Expr, *arguments: str) -> str:
        if action == "load" and stride == 2:
            for second in (0, 1):
                if (alignment := _alignment(buffer, start - second)) >= max(2 * buffer.dtype.itemsize, 4):
                    function = f"tw_load_pairs_{suffix(buffer.dtype)}<{alignment}, {second}>"
                    return f"{function}({self.pointer(buffer, start - second)}, {arguments[0]})"
        return super().access(action, buffer, start, stride, *arguments)


def _alignment(buffer: Buffer, start: Expr) -> int:
    return math.gcd(buffer.alignment, start.common_factor * buffer.dtype.itemsize, ACCESS_BYTES)


class CudaKernel(KernelPrinter):
    # Many threads hide the latency.
    accumulators = 1

    def __init__(self, name: str, grid: Grid, schedule: Schedule) -> None:
        plan = partial(plan_sweeps, save_broadcasts=False, transposed_bytes=SHARED_BYTES // 2)
        super().__init__(name, grid, schedule.assumptions, CudaVectors(Code(), schedule.lanes), plan)
        domains = [sweep.domain for sweep in self.sweeps]
        self.threads = schedule.block_threads(domains)
        self.layouts = {domain: schedule.layout(domain, self.threads) for domain in domains}
        # The arrays, indexed by outer step and lane step, of values that only their own thread reads.
        self.registers: dict[Saved, tuple[str, bool]] = {}
        self.registers_used = 0
        self.shared_used = 0

    @property
    def blocks(self) -> Expr:
        return minimum(self.tiles, as_expr(SPILLING_BLOCKS)) if self.spills else self.tiles

    def print_work(self, step: list[Op]) -> None:
        raise NotImplementedError

    def print(self) -> str:
        code, readers = self.code, read_elsewhere(self.sweeps)
        for statement, reads in readers.items():
            self._place(statement, reads)
        room = Room(self._registers_for, lambda total: self.registers_used + total.high <= KEPT_REGISTERS)
        keep_repeated(self.sweeps, room, loads=True)
        loaders = load_ahead(self.sweeps, room, self._is_worth_loading_ahead)
        for domain, node in room.gaps:
            self._declare_registers((domain, node), node, domain)
        saved = {statement.result.value for statement in readers}

        code.add("tw_await_previous_kernel();")
        loop = f"for (int64_t tile = tw_block(); tile < {code.index(self.tiles)}; tile += tw_blocks())"
        with code.block(loop if self.spills else ""):
            code.add(*["const int64_t tile = tw_block();"] * (not self.spills))
            self.bind_tile()
            for sweep in loaders:
                self.print_sweep(sweep, saved)
            code.add("tw_let_next_kernel_start();")
            unordered: list[Statement] = []
            for sweep in self.sweeps:
                if any(self._crosses_threads(a, b) for a in unordered for b in sweep.statements):
                    code.add("tw_barrier();")
                    unordered.clear()
                self.print_sweep(sweep, saved)
                unordered += sweep.statements
            code.add(*["tw_barrier();"] * bool(self.spills))
        return self.code.text(
            f"TW_KERNEL({self.threads})", f"{self.name}({', '.join(self.parameters().values())})"
        )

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
            self.vectors.store_condition = ""
            if groups > 1 or (layout.outer_steps and layout.outer_steps != count):
                code.add(f"const bool active = {place} < {code.index(count)};")
                place, self.vectors.store_condition = f"tw_min({place}, {code.index(count - 1)})", "active"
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
        with code.block(*header):
            code.bind(number, name, f"lane_step * {layout.threads} + {thread}" if layout.lane_steps else None)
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
            if layout.outer_steps != 1:
                self.code.add("tw_barrier();  // the step before has read its partial results")
        return f"tw_fold<{layout.threads}>({', '.join(arguments)})"

    def save(self, key: Saved, node: Element, domain: Domain, vector: str) -> None:
        if key in self.registers:
            self.code.add(f"{self._register(key)} = {vector};")
            return
        vectors, threads = self.vectors, self.layouts[domain].threads
        outer = vectors.store_condition
        if vectors.step is None and threads > 1:  # they all hold the same result
            vectors.store_condition = " && ".join(filter(None, [outer, f"tw_thread() % {threads} == 0"]))
        super().save(key, node, domain, vector)
        vectors.store_condition = outer

    def restore(self, key: Saved, node: Element, guarded: bool = False) -> Variable:
        if key not in self.registers:
            return super().restore(key, node, guarded)
        # Within a sweep's block come its outer loop and then its lane loop.
        return Variable(self._register(key), self.vectors.floor + 1 + self.registers[key][1])

    def _register(self, key: Saved) -> str:
        name, per_lane_step = self.registers[key]
        return f"{name}[outer_step]{'[lane_step]' * per_lane_step}"

    def _registers_for(self, node: Element, domain: Domain) -> Expr | None:
        """`None` if its loops are not unrolled. A vector whose lanes are all the same counts for nothing."""
        layout, dtype = self.layouts[domain], node.value.dtype
        steps = layout.lane_steps if domain.lane in node.axes else 0
        if layout.outer_steps is None or steps is None:
            return None
        words = math.ceil(self.vectors.lanes * (4 if dtype.name == "bool" else dtype.itemsize) / 4)
        return as_expr(layout.outer_steps * steps * words)

    def _declare_registers(self, key: Saved, node: Element, domain: Domain) -> None:
        layout, per_lane_step = self.layouts[domain], domain.lane in node.axes
        self.registers[key] = (name := self.code.fresh("kept"), per_lane_step)
        sizes = f"[{layout.outer_steps}]" + f"[{layout.lane_steps}]" * per_lane_step
        self.code.add(f"tw_{suffix(node.value.dtype)} {name}{sizes};")

    def _is_worth_loading_ahead(self, node: Element, domain: Domain) -> bool:
        """What every tile reads alike comes from the cache, and is not worth many registers."""
        varies = node.address.axes != {domain.lane} or bool(node.address.unknowns)
        return varies or (self.layouts[domain].lane_steps or math.inf) <= 2

    def _place(self, statement: Statement, reads: list[Read]) -> None:
        """Find room for a statement's result: registers, else shared memory, else the workspace."""
        node, home = statement.result, statement.domain

        def by_same_thread(domain: Domain, read: Element) -> bool:
            same_lanes = domain.lane == home.lane or home.lane not in node.axes
            same_groups = (
                domain.outer == home.outer and self.layouts[domain].threads == self.layouts[home].threads
            )
            return read == node and same_lanes and same_groups and bool(self.layouts[domain].outer_steps)

        needed = self._registers_for(node, home)
        fits = needed is not None and self.registers_used + needed.high <= KEPT_REGISTERS
        if needed is not None and fits and all(by_same_thread(*read) for read in reads):
            self.registers_used += int(needed.high)
            self._declare_registers(node.value, node, home)
            return
        buffer = self.scratch[node.value] = self.new_scratch(node, home, node.at, reads)
        size = self.assumptions.bound(self.scratch_sizes[buffer], SHARED_BYTES - self.shared_used)
        if size is None:
            self.spill(buffer, minimum(self.tiles, as_expr(SPILLING_BLOCKS)), "(int64_t)tw_block()")
            return
        self.shared_used += size + ACCESS_BYTES
        self.code.add(
            f"TW_SHARED {element_type(buffer.dtype)} {buffer.name}[{-(-size // buffer.dtype.itemsize)}];"
        )

    def _crosses_threads(self, earlier: Statement, later: Statement) -> bool:
        reads_it = earlier.op in self.scratch and any(node.value is earlier.op for node in later.inputs)
        return reads_it or any(memory_dependences(earlier, later))
