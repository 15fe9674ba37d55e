"""The CPU's schedule, and a program as one C file."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Sequence
from pathlib import Path

from tilewright.backends.c_compiler import shared_library
from tilewright.backends.code import header_text
from tilewright.backends.cpu import machine
from tilewright.backends.cpu.kernel import CpuKernel
from tilewright.backends.entry import Device, EntryPrinter
from tilewright.backends.target import Build, Generated, Target
from tilewright.ir import ops
from tilewright.ir.program import Program
from tilewright.passes import Limits, Row

HEADERS = Path(__file__).with_name("include")
# A tile of this many float32 elements stays in the first-level cache, together with its scratch.
TILE_ELEMENTS = 2048
# Less work than this (see `CpuKernel.work_per_tile`) is done before other threads would have started.
PARALLEL_WORK = 1 << 18


def _rows_per_tile(row: Row) -> int:
    rows = TILE_ELEMENTS // row.work.high if math.isfinite(row.work.high) else 1
    return 1 << int(math.log2(max(rows, 1)))


LIMITS = Limits(
    longest_row=1 << 15,
    row_chunk=1 << 12,
    column_chunk=256,
    largest_tile=1 << 17,
    many_tiles=32,
    elementwise_tile=4096,
    column_tile=512,
    wide_column_tile=4096,
    enough_tiles=2 * (os.cpu_count() or 1),
    transposed_rows=16,
    rows_per_tile=_rows_per_tile,
)


class CpuTarget(Target):
    name = "cpu"
    device = Device(dlpack_type=1, number="-1", vector_alignment=1)

    def __init__(self) -> None:
        self.instruction_set = machine.instruction_set()

    def limits(self, program: Program) -> Limits:
        return LIMITS

    def generate(self, program: Program) -> Generated:
        lanes = self.instruction_set.lanes
        grids = [op for op in program.body if isinstance(op, ops.Grid)]
        printers = [CpuKernel(f"kernel{n}", grid, program.assumptions, lanes) for n, grid in enumerate(grids)]
        kernels = [printer.print() for printer in printers]
        entry = EntryPrinter(program, kernels, self.device)
        index = entry.code.index
        launches = [f"tw_prefer_huge_pages({r.name}, {index(r.size_in_bytes)});" for r in program.results]
        for printer, kernel in zip(printers, kernels, strict=True):
            worthwhile = f"{index(kernel.tiles * printer.work_per_tile())} >= {PARALLEL_WORK}"
            most = printer.workers if kernel.spills else "INT64_MAX"
            call = f"{kernel.name}({', '.join([*kernel.arguments, 'worker', 'first', 'last'])})"
            launches.append(f"TW_LAUNCH({index(kernel.tiles)}, {worthwhile}, {most}, {call})")

        uses_math = any(
            isinstance(op, ops.Apply) and op.operator.transcendental for op in ops.walk(program.body)
        )
        headers = ["vector.h", *["vector_math.h"] * uses_math, "kernel.h", "entry.h", "threads.h"]
        source = "\n".join(
            [
                *(header_text(name, HEADERS) for name in headers),
                f'_Static_assert(TW_LANES == {lanes}, "CC does not target {self.instruction_set.name}");\n',
                *(kernel.text for kernel in kernels),
                entry.text(HEADERS, [*launches, "return 0;"]),
            ]
        )
        return Generated(source, source, [kernel.name for kernel in kernels], entry.workspace_bytes)

    def builds(self, generated: Generated) -> list[Build]:
        flags = ["-O2", "-fopenmp", *self.instruction_set.flags]
        return [shared_library(generated.host_source, flags, machine.fingerprint())]

    def load(
        self, generated: Generated, device_code: Sequence[bytes], device_number: int
    ) -> ctypes.Structure:
        return machine.STATE
