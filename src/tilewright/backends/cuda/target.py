"""A program as CUDA kernels and the C host code that launches them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path

from tilewright.backends.c_compiler import shared_library
from tilewright.backends.code import header_text, identifier
from tilewright.backends.cuda import driver, nvrtc
from tilewright.backends.cuda.kernel import CudaKernel
from tilewright.backends.cuda.schedule import ACCESS_BYTES, Schedule
from tilewright.backends.entry import Device, EntryPrinter
from tilewright.backends.target import Build, Generated, Target
from tilewright.errors import Error, ToolchainError
from tilewright.ir import ops
from tilewright.ir.program import Program
from tilewright.passes import Limits

HEADERS = Path(__file__).with_name("include")
OLDEST_ARCHITECTURE = 80
DEPENDENT_LAUNCH_FROM = 90


class CudaTarget(Target):
    device = Device(dlpack_type=2, number="state->device", vector_alignment=ACCESS_BYTES)

    def __init__(self, architecture: int) -> None:
        if architecture < OLDEST_ARCHITECTURE:
            raise ToolchainError(
                f"sm_{architecture} is too old: Tilewright needs sm_{OLDEST_ARCHITECTURE} or later"
            )
        self.architecture = architecture
        self.name = f"cuda:sm_{architecture}"

    def limits(self, program: Program) -> Limits:
        return Schedule.of(program).limits()

    def generate(self, program: Program) -> Generated:
        schedule = Schedule.of(program)
        grids = [op for op in program.body if isinstance(op, ops.Grid)]
        names = [f"tilewright_{identifier(program.name)}_{number}" for number in range(len(grids))]
        printers = [CudaKernel(name, grid, schedule) for name, grid in zip(names, grids, strict=True)]
        kernels = [printer.print() for printer in printers]
        prelude = (
            header_text(name, HEADERS)
            for name in ("device.cuh", "vector.cuh", "convert.cuh", "arithmetic.cuh")
        )
        source = "\n".join([f"#define TW_LANES {schedule.lanes}\n", *prelude, *kernels])

        entry = EntryPrinter(program, {printer.grid: printer.spills for printer in printers}, self.device)
        entry.begin()
        entry.code.add("int error = 0;")
        for number, printer in enumerate(printers):
            parameters = f"(void *[]){{{', '.join(f'(void *)&{name}' for name in printer.parameters())}}}"
            blocks = entry.code.index(printer.blocks)
            entry.code.add(
                f"if (!error) error = tw_launch(state, {number}, {blocks}, {printer.threads}, {parameters});"
            )
        entry.code.add("return tw_answer(result, -error);")
        host_source = "\n".join([header_text("launch.h", HEADERS), entry.text(HEADERS)])
        return Generated(source, host_source, names, entry.workspace.size)

    def builds(self, generated: Generated) -> list[Build]:
        return [
            shared_library(generated.host_source, ["-O1"]),
            nvrtc.cubin(generated.source, self.architecture),
        ]

    def load(
        self, generated: Generated, device_code: Sequence[bytes], device_number: int
    ) -> ctypes.Structure:
        early = self.architecture >= DEPENDENT_LAUNCH_FROM
        return driver.load_kernels(
            device_code[0], generated.kernel_names, device_number, dependent_launch=early
        )

    def failure(self, generated: Generated, library: ctypes.CDLL, code: int) -> Error:
        return ToolchainError(f"the kernel could not be launched: {driver.error_name(code)}")
