"""A core's private arrays, and the shapes that are made of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from tilewright.ascend.asc import _rules
from tilewright.ascend.asc._dtypes import DataType, native
from tilewright.ascend.asc._enums import DataFormat
from tilewright.ascend.asc._errors import WrongValue
from tilewright.ascend.asc._hardware.cells import scratch
from tilewright.ascend.asc._hardware.core import core
from tilewright.ascend.asc._values.scalars import (
    AscScalar,
    converted,
    integer,
    is_number,
    of_integer,
    of_value,
)
from tilewright.ir import ops
from tilewright.ir.index import Condition, Expr, as_expr, total
from tilewright.ir.maps import IndexMap
from tilewright.staging.conditions import bit_of, can_fail, equal, when, within
from tilewright.staging.dialect import Tracked


class CoreArray:
    def __init__(
        self, dtype: DataType, values: Any = None, fill_value: Any = None, *, length: Any = None
    ) -> None:
        here = core()
        builder, given = here.trace.builder, length if values is None else values
        self.dtype, self._key = dtype, ("changed array", here.trace.locate())
        self._initial = [] if is_number(given) else [converted(value, dtype) for value in given]
        self._length = int(given) if is_number(given) else len(self._initial)
        if self._length <= 0:
            raise WrongValue(f"an array needs at least one element, not {self._length}")
        self._buffer = scratch("array", native(dtype), self._length)
        if fill_value is not None and not self._initial:
            fill = converted(fill_value, dtype)
            builder.store(self._buffer, fill._read())
            self._initial = [fill] * self._length
            return
        for number, value in enumerate(self._initial):
            builder.add(ops.Store(self._buffer, IndexMap((), (as_expr(number),)), value._read()))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[AscScalar]:
        return (self[number] for number in range(self._length))

    def __getitem__(self, index: Any) -> AscScalar:
        at, is_inside = self._element(index)
        # If the kernel never writes to the array, its initial values keep their known ranges.
        if (
            self._initial
            and at.constant is not None
            and not can_fail(is_inside)
            and self._key not in core().launch.uses
        ):
            return self._initial[at.constant]
        load = ops.Load(self._buffer, IndexMap((), (at,)), can_fail(is_inside))
        return of_value(core().trace.builder.add(load), self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        (at, is_inside), value = self._element(index), converted(value, self.dtype)
        core().launch.uses.add(self._key)
        with when(is_inside):
            core().trace.builder.add(ops.Store(self._buffer, IndexMap((), (at,)), value._read()))

    def _element(self, index: Any) -> tuple[Expr, Condition]:
        at = integer(index, "an index")
        is_inside = within(at, 0, self._length - 1)
        message = f"the index {{}} is outside an array of {self._length}"
        core().lint(
            is_inside, _rules.LOCAL_BOUNDS, message, at, fix="keep it in range, or make the array longer"
        )
        core().note_overrun(is_inside)
        return at, is_inside


class ShapeInfo(Tracked):
    def __init__(self, shape: Any = None, original_shape: Any = None, data_format: Any = None) -> None:
        self._sizes = tuple(of_integer(integer(size, "a size")) for size in shape or ())
        self._original = tuple(of_integer(integer(size, "a size")) for size in original_shape or self._sizes)
        self.data_format = DataFormat.ND if data_format is None else data_format

    def shape(self, dim: Any) -> AscScalar:
        return _entry(self._sizes, dim)

    def original_shape(self, dim: Any) -> AscScalar:
        return _entry(self._original, dim)


def _entry(sizes: tuple[AscScalar, ...], dim: Any) -> AscScalar:
    """`sizes[dim]`, or zero if `dim` is out of range."""
    axis = integer(dim, "`dim`")
    return of_integer(total(bit_of(equal(axis, number)) * size._content for number, size in enumerate(sizes)))


def get_shape_size(shape_info: ShapeInfo) -> Any:
    return math.prod(shape_info._sizes, start=of_integer(int(bool(shape_info._sizes))))  # type: ignore[call-overload]
