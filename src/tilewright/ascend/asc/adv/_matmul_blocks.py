"""A core's matmul, cut into blocks that are each one `Matmul` op."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tilewright.ascend.asc._hardware.access import MemorySpan, load
from tilewright.ascend.asc._hardware.cells import scratch
from tilewright.ascend.asc._hardware.core import PIPES, core
from tilewright.ascend.asc._hardware.windows import Window
from tilewright.ir import dtypes, maps, ops
from tilewright.ir.cores import Instruction
from tilewright.ir.dtypes import DType, Kind
from tilewright.ir.index import NEVER, Condition, Expr, Shape, as_expr, ceil_divide
from tilewright.ir.ops import Value
from tilewright.staging.conditions import cases, choice, iterations
from tilewright.staging.integers import Integer, bounded, min_of

_BLOCK = 256


@dataclass(frozen=True)
class MatrixOperand:
    """Its rows are `pitch` apart; or its columns are, where `is_transposed` holds."""

    name: str
    window: Window
    pitch: Expr
    is_transposed: Condition = NEVER

    def at(self, row: Integer, column: Integer) -> MatrixOperand:
        row, column = as_expr(row), as_expr(column)
        offset = choice(self.is_transposed, column * self.pitch + row, row * self.pitch + column)
        return dataclasses.replace(self, window=self.window.advanced(offset))

    def span(self, height: Expr, width: Expr) -> MemorySpan:
        last = self.at(height - 1, width - 1).window
        size = last.element.itemsize
        return MemorySpan(self.name, self.window, last.address + size - self.window.address, size)

    def copied(self, shape: Shape) -> Value:
        """Copies it to scratch, so that the `Matmul` op gets a dense operand that is in bounds."""
        builder, (row, column) = core().trace.builder, maps.coordinates(shape)
        panel = scratch("panel", self.window.element, *shape)
        for is_transposed in cases(self.is_transposed):
            index = column * self.pitch + row if is_transposed else row * self.pitch + column
            for view in self.window.each_view():
                builder.store(panel, load(self.window, shape, index, view))
        return builder.load(panel)


def sum_dtype(operand: DType) -> DType:
    return dtypes.float32 if operand.kind is Kind.FLOAT else dtypes.int32


@contextlib.contextmanager
def _blocks(extent: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Loops over the blocks of `extent`, and yields the start and the size of the current one."""
    with iterations(bounded(ceil_divide(extent, _BLOCK), 0)) as number:
        yield number * _BLOCK, bounded(min_of(extent - number * _BLOCK, _BLOCK), 1, _BLOCK)


def issuing(name: str, *, is_atomic: bool = False) -> contextlib.AbstractContextManager[None]:
    """A Matmul call waits for its dependencies on all pipes but MTE3, and blocks until it has finished."""
    return core().issuing(Instruction(name, "M", PIPES - {"MTE3"}, is_atomic=is_atomic, is_blocking=True))


@contextlib.contextmanager
def matmul_blocks(
    a: MatrixOperand, b: MatrixOperand, sizes: Shape, addends: Callable[[Expr, Expr, Shape], Iterable[Value]]
) -> Iterator[tuple[Expr, Expr, ops.Buffer]]:
    """Runs the body for each block of `a @ b`, with its first row and column. `sizes` are m, n and k.

    `addends(row, column, shape)` yields a block's initial sums, inside the branch where they apply.
    """
    builder, dtype = core().trace.builder, sum_dtype(a.window.element)
    with _blocks(sizes[0]) as (top, rows), _blocks(sizes[1]) as (left, columns):
        sums = scratch("sums", dtype, rows, columns)
        with issuing("Matmul"):
            for addend in itertools.chain([builder.constant(0, dtype)], addends(top, left, sums.shape)):
                builder.store(sums, builder.cast(addend, dtype))
            with _blocks(sizes[2]) as (start, k_size):
                panels = a.at(top, start).copied((rows, k_size)), b.at(start, left).copied((k_size, columns))
                partial = builder.add(ops.Matmul(*panels, dtype))
                builder.store(sums, builder.apply("add", builder.load(sums), partial))
        yield top, left, sums
