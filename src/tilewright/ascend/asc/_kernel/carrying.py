"""How numbers and windows go from one iteration of a loop to the next, or out of a branch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.ascend.asc import _rules
from tilewright.ascend.asc._dtypes import DataType, native
from tilewright.ascend.asc._hardware.core import core
from tilewright.ascend.asc._hardware.integers import iota, read_integer, scratch
from tilewright.ascend.asc._hardware.windows import INTEGER_FIELDS, Window
from tilewright.ascend.asc._values.scalars import Scalar, common_dtype, converted, is_number, of_value
from tilewright.ir import dtypes, ops
from tilewright.ir.index import ZERO, Expr
from tilewright.staging.blocks import Edge, Segment
from tilewright.staging.dialect import Carrier, Form, Mismatch
from tilewright.staging.trace import current

# No address or size is further from zero.
_FARTHEST = 2**48
_FLOAT_AFTER_INT = "a loop that assigns a Python float to what was an int"


def form_of(values: Sequence[Any], at: Sequence[Segment], *, is_variable: bool, is_loop: bool) -> Form | None:
    if all(map(is_number, values)):
        is_mixed = len({isinstance(value, Scalar) for value in values}) > 1
        # On its first staging a loop sees a Python int, of which `/` makes a float; later ones do not.
        if is_loop and type(values[0]) is int and _FLOAT_AFTER_INT not in core().launch.uses:
            values = [value for value in values if not isinstance(value, float)]
        return _Number(common_dtype(values, accumulates=is_loop), is_mixed and is_variable)
    return _window_form(values, at) if all(isinstance(value, Window) for value in values) else None


def _store(buffer: ops.Buffer, value: ops.Value, edge: Edge) -> None:
    with current().at(edge.stores):
        current().builder.store(buffer, value)


@dataclass(frozen=True)
class _Number:
    dtype: DataType
    is_mixed: bool = field(compare=False)

    def allocate(self, describe: Callable[[Any], str]) -> Carrier:
        if self.is_mixed:
            core().remark(
                _rules.UNPORTABLE,
                "pyasc cannot rebind a name between a Python number and a run-time one in a loop or branch",
                "start it as `asc.number(value, dtype)`",
            )
        return _NumberCarrier(
            self.dtype, scratch("local", dtypes.int64 if self.dtype.is_int() else native(self.dtype))
        )


@dataclass(frozen=True)
class _NumberCarrier:
    dtype: DataType
    buffer: ops.Buffer

    def put(self, value: Any, edge: Edge) -> None:
        if isinstance(value, float) and self.dtype.is_int():
            core().launch.uses.add(_FLOAT_AFTER_INT)
        value = converted(value, self.dtype)
        _store(self.buffer, iota(value._content) if self.dtype.is_int() else value._read(), edge)

    def get(self) -> Scalar:
        return of_value(current().builder.load(self.buffer), self.dtype)


def _window_form(windows: Sequence[Window], at: Sequence[Segment]) -> Form:
    """An empty one, or one with no shape, takes after the others."""
    model = Window()
    for window in windows:
        memories = tuple(sorted({*model.memories, *window.memories}, key=lambda memory: memory.number))
        pairs = ((model.shape, window.shape), (model.original_shape, window.original_shape))
        for what, differs in {
            "dtype": model.dtype and window.dtype and model.dtype is not window.dtype,
            "memory": memories[1:] and not memories[0].is_global,
            "number of dimensions": any(a and b and len(a) != len(b) for a, b in pairs),
        }.items():
            if differs:
                raise Mismatch(what, windows[0], window)
        shape, original = (a or b for a, b in pairs)
        model = Window(model.dtype or window.dtype, memories, shape=shape, original_shape=original)
    columns = zip(*(_integers(window, model) for window in windows), strict=True)
    fixed = [
        column[0]
        if len(set(column)) == 1 and all(current().knows(column[:1], segment) for segment in at)
        else None
        for column in columns
    ]
    blank = model.but(shape=(ZERO,) * len(model.shape), original_shape=(ZERO,) * len(model.original_shape))
    return _WindowForm(blank, tuple(fixed))


def _integers(window: Window, model: Window) -> tuple[Expr, ...]:
    shape, original = (ZERO,) * len(model.shape), (ZERO,) * len(model.original_shape)
    return window.but(shape=window.shape or shape, original_shape=window.original_shape or original).integers


@dataclass(frozen=True)
class _WindowForm:
    model: Window
    # For each of its integers, the value that it has on every path, if there is one.
    fixed: tuple[Expr | None, ...]

    def allocate(self, describe: Callable[[Any], str]) -> Carrier:
        return _WindowCarrier(
            self.model, [scratch("local", dtypes.int64) if x is None else x for x in self.fixed]
        )


@dataclass(frozen=True)
class _WindowCarrier:
    model: Window
    places: list[ops.Buffer | Expr]

    def put(self, value: Window, edge: Edge) -> None:
        for place, integer in zip(self.places, _integers(value, self.model), strict=True):
            if isinstance(place, ops.Buffer):
                _store(place, iota(integer), edge)

    def get(self) -> Window:
        found = [
            x if isinstance(x, Expr) else read_integer(current().builder.load(x), -_FARTHEST, _FARTHEST)
            for x in self.places
        ]
        sizes, rank = found[len(INTEGER_FIELDS) :], len(self.model.shape)
        fields = dict(zip(INTEGER_FIELDS, found, strict=False))
        return self.model.but(**fields, shape=tuple(sizes[:rank]), original_shape=tuple(sizes[rank:]))
