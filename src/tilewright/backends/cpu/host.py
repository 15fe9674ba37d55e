"""The host program of a CPU: it calls each kernel on one thread or on all."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.backends.blocks import BlockPrinter
from tilewright.backends.code import Code
from tilewright.backends.cpu.kernel import CpuKernel, failure
from tilewright.ir import ops
from tilewright.ir.cores import CHANNELS
from tilewright.ir.ops import Op

# Less work than this (see `CpuKernel.work_per_tile`) is done before other threads would have started.
PARALLEL_WORK = 1 << 18


def parallel_work(kernel: CpuKernel) -> int:
    return kernel.tuning.get("parallel_work", PARALLEL_WORK)


class CpuHost(BlockPrinter):
    def __init__(self, code: Code, kernels: Mapping[Op, CpuKernel], checks: list[ops.Fallible]) -> None:
        self.code = code
        self.kernels = kernels
        self.checks = checks

    def print_work(self, step: list[Op]) -> None:
        [op] = step
        if isinstance(op, ops.Check):
            self.code.add(f"if ({self.code.index(op.margin)} < 0) {failure(self.code, op, self.checks)}")
        elif self.kernels[op].is_crew:
            self._launch_crew(self.kernels[op])
        else:
            self._launch(self.kernels[op])
        if any(isinstance(inner, ops.Fallible) for inner in ops.walk(step)):
            self.code.add(
                "if (fault->check) return tw_last_fault = *fault, tw_answer(result, -fault->check);"
            )

    def _launch_crew(self, kernel: CpuKernel) -> None:
        given = ", ".join(name for name in kernel.parameters() if name != "crew")
        sizes = ", ".join(map(self.code.index, (kernel.tiles, kernel.workers)))
        member = f"{kernel.name}_member, &({kernel.name}_arguments){{{given}}}"
        run = f"tw_run_crew(state, fault, {sizes}, {CHANNELS}, {member})"
        self.code.add(f"if ({run}) return tw_answer(result, -{len(self.checks) + 1});")

    def _launch(self, kernel: CpuKernel) -> None:
        tiles, work = self.code.index(kernel.tiles), kernel.work_per_tile()
        worthwhile = (
            "1"
            if work is None
            else f"(double)({tiles}) * ({self.code.index(work)}) >= {parallel_work(kernel)}"
        )
        if kernel.prints:
            worthwhile = "0"
        most = self.code.index(kernel.workers) if kernel.spills else "INT64_MAX"
        call = f"{kernel.name}({', '.join([*kernel.parameters(), 'worker', 'first', 'last'])})"
        self.code.add(f"TW_LAUNCH({tiles}, {worthwhile}, {most}, {int(kernel.is_uneven)}, {call})")
