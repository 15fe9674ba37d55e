"""`x.view(dtype)`: a tensor's bytes as another dtype, to read and to write."""

from __future__ import annotations

from typing import Any

from tilewright.errors import DTypeError, ShapeError
from tilewright.ir import dtypes, maps
from tilewright.ir.dtypes import DType, as_dtype
from tilewright.ir.index import ONE, as_expr
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Iota, Value
from tilewright.ir.rewrite import map_exprs
from tilewright.language import sizes, values
from tilewright.staging.storage import Local, Storage
from tilewright.staging.trace import current


def reinterpret(x: values.Tensor, dtype: Any) -> values.Tensor:
    if dtypes.find_dtype(dtype) is None:
        raise DTypeError(f"`.view` takes a dtype, not {dtype!r}", "to change the shape, use `.reshape`")
    to, shape = as_dtype(dtype), x._extents
    if to.itemsize != x.dtype.itemsize:
        row_bytes = shape[-1] * x.dtype.itemsize if shape else as_expr(1)
        if not shape or not sizes.is_multiple(row_bytes, to.itemsize):
            raise ShapeError(f"the last axis of {x!r} is not a whole number of {to} elements")
        shape = (*shape[:-1], sizes.quotient(row_bytes, as_expr(to.itemsize)))
    return values.Tensor(_Reinterpreted(x, to, shape))


class _Reinterpreted(Storage):
    def __init__(self, source: values.Tensor, dtype: DType, shape: Any) -> None:
        super().__init__(current(), dtype, shape)
        self.source = source

    @property
    def root(self) -> Storage:
        return self.source._storage.root

    def read(self, view: IndexMap, *, guarded: bool = False) -> Value:
        return self.trace.builder.reindex(_rebuilt(self.source._read(), self.dtype, self.shape), view)

    def write(self, view: IndexMap, value: Value) -> None:
        source = self.source
        if self.dtype.itemsize == source.dtype.itemsize:
            source._viewed(view)._write(self.trace.builder.bitcast(value, source.dtype))
            return
        if self.trace.block is not self.trace.root and (exact := self._in_source(view)):
            is_wider = len(exact.shape) > len(view.shape)
            column = IndexMap((*view.shape, ONE), maps.coordinates(view.shape))
            rows = self.trace.builder.reindex(value, column) if is_wider else value
            source._viewed(exact)._write(_rebuilt(rows, source.dtype, exact.shape))
            return
        if any(block.is_shared for block in self.trace.block.outwards(self.root.segment.block)):
            raise ShapeError(
                f"in a grid, a write through `.view` must cover whole elements of {source!r}",
                "take the tile first, and then its `.view`",
            )
        whole = maps.identity(self.shape)
        copy = Local(self.trace, self.dtype, self.shape, self.read(whole))
        copy.write(view, value)
        source._write(_rebuilt(copy.read(whole), source.dtype, source._extents))

    def _in_source(self, view: IndexMap) -> IndexMap | None:
        """The same bytes as elements of the source, if they are whole ones."""
        view = map_exprs(view, self.trace.assumptions.resolve)
        *rows, column = view.index
        if self.dtype.itemsize > self.source.dtype.itemsize:
            shape = (*view.shape, as_expr(self.dtype.itemsize // self.source.dtype.itemsize))
            return IndexMap(shape, (*rows, column * shape[-1] + maps.coordinates(shape)[-1]))
        if not view.shape:
            return None
        ratio, last = self.source.dtype.itemsize // self.dtype.itemsize, maps.coordinates(view.shape)[-1]
        start = column - last
        if any(last.atom in entry.axes for entry in (*rows, start)) or not all(
            sizes.is_multiple(part, ratio) for part in (start, view.shape[-1])
        ):
            return None
        shape = (*view.shape[:-1], sizes.quotient(view.shape[-1], as_expr(ratio)))
        return IndexMap(shape, (*rows, start // ratio + maps.coordinates(shape)[-1]))


def _rebuilt(value: Value, to: DType, shape: Any) -> Value:
    """The bytes of each row as elements of `to`, least significant first."""
    builder, source = current().builder, value.dtype
    if source.itemsize == to.itemsize:
        return builder.bitcast(value, to)
    narrow, wide = sorted((source.itemsize, to.itemsize))
    word = dtypes.UNSIGNED_OF_SIZE[max(wide, 4)]
    bits = builder.bitcast(value, dtypes.UNSIGNED_OF_SIZE[source.itemsize])
    *rows, column = maps.coordinates(shape)
    ratio = wide // narrow

    def word_at(at: Any) -> Value:
        return builder.cast(builder.reindex(bits, IndexMap(shape, (*rows, at))), word)

    if to.itemsize == narrow:
        shift = builder.cast(builder.add(Iota(dtypes.int64, shape, column % ratio * 8 * narrow)), word)
        result = builder.apply("shift_right", word_at(column // ratio), shift)
    else:
        result = word_at(column * ratio)
        for part in range(1, ratio):
            shifted = builder.apply(
                "shift_left", word_at(column * ratio + part), builder.constant(8 * narrow * part, word)
            )
            result = builder.apply("bitwise_or", result, shifted)
    return builder.bitcast(builder.cast(result, dtypes.UNSIGNED_OF_SIZE[to.itemsize]), to)
