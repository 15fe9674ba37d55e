"""A grid as a C function: one thread runs a range of tiles, a vector at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tilewright.backends.code import Code, element_type, suffix
from tilewright.backends.cpu.traffic import GROUP, PREFETCHING_BYTES, Traffic
from tilewright.backends.lowering import (
    KernelPrinter,
    KernelText,
    kept_index,
    read_elsewhere,
)
from tilewright.backends.reuse import Room, keep_repeated
from tilewright.backends.sweeps import Access, Domain, Sweep, cost, plan_sweeps
from tilewright.backends.vectors import ALL_LANES, Step, VectorPrinter
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.dtypes import DType
from tilewright.ir.elements import Element
from tilewright.ir.index import ZERO, Axis, Expr, Index, as_expr, capacity, product, total
from tilewright.ir.ops import Buffer, Grid, Load

CACHE_LINE = 64
# Scratch goes on the stack up to this many bytes, which even a small thread stack has room for.
STACK_BYTES = 288 << 10
# Sixteen of the longest rows.
TRANSPOSED_BYTES = 2 << 20
# A loop whose body costs no more than this is unrolled.
UNROLLED_COST = 40


class CpuKernel(KernelPrinter):
    # Enough to hide the latency of an addition.
    accumulators = GROUP

    def __init__(self, name: str, grid: Grid, assumptions: Assumptions, lanes: int) -> None:
        super().__init__(name, grid, assumptions, VectorPrinter(Code(), lanes))
        self.sweeps = plan_sweeps(grid.body, save_broadcasts=True, transposed_bytes=TRANSPOSED_BYTES)
        self.traffic = Traffic(grid, self.sweeps, lanes)
        self.stream_flags: dict[Access, str] = {}
        self.stack_bytes = ZERO
        self.workers = os.cpu_count() or 1

    def print(self) -> KernelText:
        readers = read_elsewhere(self.sweeps)
        for statement, reads in readers.items():
            node = statement.result
            buffer = self.scratch[node.value] = self.new_scratch(node, statement.domain, node.at, reads)
            if self._fits_stack(self.scratch_sizes[buffer]):
                self.stack_bytes += self.scratch_sizes[buffer]
                self._declare(buffer)
            else:
                self.spill(buffer, as_expr(self.workers), "worker")
        self._keep_repeated()
        if self.traffic.prefetches:
            self.code.add(
                f"const int prefetches = {self.code.index(self.traffic.bytes)} >= {PREFETCHING_BYTES};"
            )
        for store, condition in self.traffic.streaming_conditions(self.code):
            self.stream_flags[store] = self.code.fresh("streams")
            self.code.add(f"const int {self.stream_flags[store]} = {condition};")
        with self.code.block("for (int64_t tile = first; tile < last; tile++)"):
            self.bind_tile()
            for sweep in self.sweeps:
                self.print_sweep(sweep, {statement.result.value for statement in readers})
        if self.stream_flags:
            self.code.add("tw_stream_fence();")
        parameters = [declaration.replace("*", "*restrict ") for declaration in self.parameters().values()]
        parameters += ["int64_t worker", "int64_t first", "int64_t last"]
        return self.finished("__attribute__((noinline))", f"static void {self.name}({', '.join(parameters)})")

    def work_per_tile(self) -> Expr:
        """Roughly, in operations on single elements."""
        return total(
            product(capacity(axis.extent) for axis in sweep.domain.axes)
            * (2 + cost(node for node in sweep.evaluated() if sweep.domain.lane in node.axes))
            for sweep in self.sweeps
        )

    @contextmanager
    def outer_loops(self, domain: Domain) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in domain.outer:
                name, extent = self.code.fresh("i"), self.code.index(axis.extent)
                stack.enter_context(self.code.block(f"for (int64_t {name} = 0; {name} < {extent}; {name}++)"))
                self.code.bind(axis, name)
            yield

    def lane_loop(self, sweep: Sweep, axis: Axis) -> Iterator[Step]:
        """Whole groups of vectors, then the few that are left, of which the last may be partial."""
        code, lanes, number = self.code, self.vectors.lanes, self.vectors.vector_numbers(axis)
        name = code.fresh("j")
        grouped = ZERO if sweep.domain.serial else axis.extent // (GROUP * lanes) * GROUP
        if grouped != 0:
            with code.block(f"for (int64_t group = 0; group < {code.index(grouped)}; group += {GROUP})"):
                code.bind(number, "group")
                self._prefetch(sweep, GROUP)
                unroll = ["TW_UNROLL_SOME"] * (cost(sweep.evaluated()) <= UNROLLED_COST)
                with code.block(*unroll, f"for (int step = 0; step < {GROUP}; step++)"):
                    code.bind(number, name, "group + step")
                    yield Step(axis, number, ALL_LANES)
        if axis.extent != grouped * lanes:
            first, last = code.index(grouped), code.index(number.extent)
            with code.block(f"for (int64_t {name} = {first}; {name} < {last}; {name}++)"):
                code.bind(number, name)
                if grouped == 0 and not sweep.domain.serial:
                    self._prefetch(sweep, 1)
                yield self.step_with_tail(axis, number)

    def begin_serial_step(self, sweep: Sweep) -> None:
        self._prefetch(sweep, 1)

    def print_store(self, store: Access, vector: str) -> None:
        step, kind = self.vectors.step, suffix(store.op.buffer.dtype)
        if store not in self.stream_flags or not step or step.mask != ALL_LANES:
            super().print_store(store, vector)
            return
        place = self._first_lane(store.op.buffer, store.address, step.axis)
        self.code.add(
            f"if ({self.stream_flags[store]}) tw_stream_{kind}({place}, {vector});",
            f"else tw_store_{kind}({place}, {vector}, {ALL_LANES});",
        )

    def _prefetch(self, sweep: Sweep, vectors: int) -> None:
        """Once for each cache line that the next `vectors` steps go through."""
        lane = sweep.domain.lane
        for access, address in self.traffic.prefetches.get(sweep, ()):
            assert lane
            buffer, flag = access.op.buffer, self.stream_flags.get(access)
            elements = vectors * self.vectors.lanes * (2 if access.step(lane) == 2 else 1)
            macro = "TW_PREFETCH" if isinstance(access.op, Load) else "TW_PREFETCH_TO_WRITE"
            place = self._first_lane(buffer, address, lane)
            condition = f"prefetches && !{flag}" if flag else "prefetches"
            self.code.add(f"if ({condition}) {macro}({place}, {elements * buffer.dtype.itemsize});")

    def _first_lane(self, buffer: Buffer, address: Expr, axis: Axis) -> str:
        start = self.vectors.vector_numbers(axis).expr * self.vectors.lanes
        return self.vectors.pointer(buffer, address.substitute({axis: start}))

    def serial_block(self, domain: Domain) -> int | None:
        """Long rows are best read one after another, and sums of very short ones stay in registers."""
        width = domain.lane.extent.high if domain.lane else 1
        return None if width <= GROUP * self.vectors.lanes else 1 if width >= 1024 else GROUP

    def _keep_repeated(self) -> None:
        """A kept element takes over the array of a like one that is no longer needed."""

        def size(node: Element, domain: Domain) -> Expr:
            return (
                product(capacity(a.extent) for a in domain.parallel if a in node.axes)
                * node.value.dtype.itemsize
            )

        keep_repeated(self.sweeps, room := Room(size, self._fits_stack), loads=False)
        arrays: dict[tuple[Domain, DType, Index], dict[Buffer, int]] = {}
        for number, sweep in enumerate(self.sweeps):
            for node in sweep.keeps:
                domain, index = sweep.domain, kept_index(node, sweep.domain)
                last_read = arrays.setdefault((domain, node.value.dtype, index), {})
                # One sweep can read and then replace an element, unless its next row reads that one again.
                free_by = number if len(index) == len(domain.parallel) else number - 1
                buffer = next((buffer for buffer, last in last_read.items() if last <= free_by), None)
                if buffer is None:
                    self._declare(buffer := self.new_scratch(node, domain, index))
                self.scratch[domain, node] = buffer
                last_read[buffer] = max(room.gaps[domain, node])

    def _fits_stack(self, size: Expr) -> bool:
        return self.assumptions.at_most(self.stack_bytes + size, STACK_BYTES)

    def _declare(self, buffer: Buffer) -> None:
        count = self.code.index(self.scratch_sizes[buffer] // buffer.dtype.itemsize)
        self.code.add(
            f"{element_type(buffer.dtype)} {buffer.name}[{count}] __attribute__((aligned({CACHE_LINE})));"
        )
