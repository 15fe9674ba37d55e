"""Scratch memory for a core's own bookkeeping."""

from __future__ import annotations

from tilewright.ir import dtypes, ops
from tilewright.ir.index import ONE, ZERO, Expr, as_expr
from tilewright.ir.maps import IndexMap, identity
from tilewright.ir.ops import Space
from tilewright.staging.integers import Integer, iota, read_integer
from tilewright.staging.trace import current


def scratch(name: str, dtype: dtypes.DType, *shape: Integer) -> ops.Buffer:
    return ops.local_buffer(current().fresh(name), dtype, tuple(map(as_expr, shape)), Space.SCRATCH)


class Cells:
    """Integers that a core keeps, from 0 to `high`. Their numbers must be in range."""

    def __init__(self, name: str, count: int = 1, high: int = 2**40, *, is_cleared: bool = True) -> None:
        self.high = high
        self._buffer = ops.overlay(scratch(name, dtypes.int64, count), dtypes.int64)
        if is_cleared:
            self.clear()

    def clear(self) -> None:
        builder, shape = current().builder, self._buffer.shape
        whole = IndexMap((), (ZERO,)) if shape == (ONE,) else identity(shape)
        builder.add(ops.Store(self._buffer, whole, iota(ZERO)))

    def __getitem__(self, number: Integer) -> Expr:
        load = ops.Load(self._buffer, IndexMap((), (as_expr(number),)))
        return read_integer(current().builder.add(load), 0, self.high)

    def __setitem__(self, number: Integer, value: Integer) -> None:
        current().builder.add(ops.Store(self._buffer, IndexMap((), (as_expr(number),)), iota(as_expr(value))))
