"""A thread's accesses: how wide they can be, and which of them name registers instead of memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.backends.code import Code, Variable, suffix
from tilewright.backends.cuda.schedule import ACCESS_BYTES
from tilewright.backends.vectors import VectorPrinter
from tilewright.ir.elements import axes_of
from tilewright.ir.index import Expr, Index
from tilewright.ir.ops import Buffer


class CudaVectors(VectorPrinter):
    def __init__(self, code: Code, lanes: int) -> None:
        super().__init__(code, lanes)
        # Scratch that is an array of vectors, indexed by outer step and lane step.
        self.held: set[Buffer] = set()

    def load(self, buffer: Buffer, index: Index, *, guarded: bool, margins: Sequence[Expr] = ()) -> Variable:
        if buffer not in self.held:
            return super().load(buffer, index, guarded=guarded, margins=margins)
        if stored := self.code.recall((buffer, index)):
            return stored
        return self.define(buffer.dtype, *self._held(buffer, index))

    def store(
        self, buffer: Buffer, index: Index, value: str, odd_value: str | None = None, *, guarded: bool = False
    ) -> None:
        if buffer not in self.held:
            super().store(buffer, index, value, odd_value, guarded=guarded)
            return
        # Equal lanes then take one register, also around a loop.
        value = value if self.step else f"tw_splat({value}[0])"
        self.code.add(f"{self._held(buffer, index).text} = {value};")

    def register(self, array: str, per_lane_step: bool) -> Variable:
        """Within a sweep's block come its outer loop and then its lane loop."""
        if not per_lane_step:
            return Variable(f"{array}[outer_step]", self.floor + 1)
        assert self.step
        return Variable(f"{array}[outer_step][lane_step]", self.code.depth_of(self.step.number.expr))

    def _held(self, buffer: Buffer, index: Index) -> Variable:
        if not (axes := axes_of(index)):
            return Variable(f"{buffer.name}[0]", self.floor)
        return self.register(buffer.name, self.step is not None and self.step.axis in axes)

    def function(self, action: str, buffer: Buffer, start: Expr) -> str:
        name = super().function(action, buffer, start)
        return name if action.endswith("strided") else f"{name}<{alignment_of(buffer, start)}>"

    def access(self, action: str, buffer: Buffer, start: Expr, stride: Expr, *arguments: str) -> str:
        if action == "load" and stride == 2:
            for second in (0, 1):
                if (alignment := alignment_of(buffer, start - second)) >= max(2 * buffer.dtype.itemsize, 4):
                    function = f"tw_load_pairs_{suffix(buffer.dtype)}<{alignment}, {second}>"
                    return f"{function}({self.pointer(buffer, start - second)}, {arguments[0]})"
        return super().access(action, buffer, start, stride, *arguments)


def alignment_of(buffer: Buffer, *offsets: Expr) -> int:
    """In bytes and up to the widest access, of every element at a sum of multiples of `offsets`."""
    steps = (offset.common_factor * buffer.dtype.itemsize for offset in offsets)
    return math.gcd(buffer.alignment, ACCESS_BYTES, *steps)
