"""A grid as a C function: one thread runs a range of tiles, a vector at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tilewright.backends.code import Code, element_type, suffix
from tilewright.backends.cpu.traffic import SERIAL_BLOCK, Traffic
from tilewright.backends.lowering import (
    KernelPrinter,
    KernelText,
    capacity,
    kept_index,
    read_elsewhere,
)
from tilewright.backends.reuse import keep_repeated
from tilewright.backends.sweeps import Access, Domain, Sweep, cost, plan_sweeps
from tilewright.backends.vectors import ALL_LANES, Step, VectorPrinter
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.elements import Element
from tilewright.ir.index import ZERO, Axis, Expr, as_expr, product, total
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
    accumulators = 4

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
            if not self._put_on_stack(buffer):
                self.spill(buffer, as_expr(self.workers), "worker")
        keep_repeated(self.sweeps, self._reserve, loads=False)
        for store, condition in self.traffic.streaming_conditions(self.code):
            self.stream_flags[store] = self.code.fresh("streams")
            self.code.add(f"const int {self.stream_flags[store]} = {condition};")
        with self.code.block("for (int64_t tile = first; tile < last; tile++)"):
            self.bind_tile("tile")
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
        code, number = self.code, self.vectors.vector_numbers(axis)
        whole, rest = axis.extent // self.vectors.lanes, axis.extent % self.vectors.lanes
        name = code.fresh("j")
        if whole != 0:
            unroll = ["TW_UNROLL_SOME"] * (
                cost(sweep.evaluated()) <= UNROLLED_COST and not sweep.domain.serial
            )
            with code.block(*unroll, f"for (int64_t {name} = 0; {name} < {code.index(whole)}; {name}++)"):
                code.bind(number, name)
                yield Step(axis, number, ALL_LANES)
        if rest != 0:
            with code.block("" if rest.low > 0 else f"if ({code.index(rest)})"):
                code.bind(number, name, code.index(whole))
                code.add(f"const tw_lanes tail = tw_first_lanes({code.index(rest)});")
                yield Step(axis, number, "tail")

    def begin_step(self, sweep: Sweep) -> None:
        vectors = self.vectors
        for access, address in self.traffic.prefetches.get(sweep, ()):
            place = vectors.pointer(access.op.buffer, vectors.first_lane(address))
            if isinstance(access.op, Load):
                self.code.add(f"TW_PREFETCH({place});")
            else:
                flag = self.stream_flags.get(access)
                self.code.add(f"{f'if (!{flag}) ' if flag else ''}TW_PREFETCH_TO_WRITE({place});")

    def print_store(self, store: Access, vector: str) -> None:
        vectors, buffer = self.vectors, store.op.buffer
        if store not in self.stream_flags or not vectors.step or vectors.step.mask != ALL_LANES:
            super().print_store(store, vector)
            return
        place, kind = vectors.pointer(buffer, vectors.first_lane(store.address)), suffix(buffer.dtype)
        self.code.add(
            f"if ({self.stream_flags[store]}) tw_stream_{kind}({place}, {vector});",
            f"else tw_store_{kind}({place}, {vector}, {ALL_LANES});",
        )

    def serial_block(self, domain: Domain) -> int | None:
        wide = domain.lane and domain.lane.extent.high > 4 * self.vectors.lanes
        return SERIAL_BLOCK if wide and domain.serial and domain.serial.extent.high > SERIAL_BLOCK else None

    def _reserve(self, node: Element, domain: Domain) -> bool:
        buffer = self.new_scratch(node, domain, kept_index(node, domain))
        if fits := self._put_on_stack(buffer):
            self.scratch[domain, node] = buffer
        return fits

    def _put_on_stack(self, buffer: Buffer) -> bool:
        size = self.scratch_sizes[buffer]
        if not self.assumptions.at_most(self.stack_bytes + size, STACK_BYTES):
            return False
        self.stack_bytes += size
        count = self.code.index(size // buffer.dtype.itemsize)
        self.code.add(
            f"{element_type(buffer.dtype)} {buffer.name}[{count}] __attribute__((aligned({CACHE_LINE})));"
        )
        return True
