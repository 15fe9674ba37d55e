"""The forms in which numbers and windows are carried through loops and out of branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.ascend.asc import _rules
from tilewright.ascend.asc._dtypes import DataType, native
from tilewright.ascend.asc._hardware.core import core
from tilewright.ascend.asc._hardware.windows import INTEGER_FIELDS, Window
from tilewright.ascend.asc._values.scalars import AscScalar, common_dtype, converted, is_number, of_value
from tilewright.ir import dtypes, ops
from tilewright.ir.dtypes import DType
from tilewright.ir.index import ZERO, Expr, as_expr
from tilewright.staging.blocks import Edge, Segment
from tilewright.staging.carrying import Integers, NumberForm, common_value
from tilewright.staging.dialect import Carrier, Form, Mismatch
from tilewright.staging.integers import iota
from tilewright.staging.trace import current

# The largest magnitude of an address or a size.
_MAX_MAGNITUDE = 2**48
_FLOAT_AFTER_INT = "a loop that assigns a Python float to what was an int"


def form_of(values: Sequence[Any], at: Sequence[Segment], *, is_variable: bool, is_loop: bool) -> Form | None:
    if all(map(is_number, values)):
        is_mixed = len({isinstance(value, AscScalar) for value in values}) > 1
        # On its first staging a loop sees a Python int, of which `/` makes a float; later ones do not.
        if is_loop and type(values[0]) is int and _FLOAT_AFTER_INT not in core().launch.uses:
            values = [value for value in values if not isinstance(value, float)]
        return _ScalarForm(common_dtype(values, accumulates=is_loop), is_mixed and is_variable)
    return _window_form(values, at) if all(isinstance(value, Window) for value in values) else None


@dataclass(frozen=True)
class _ScalarForm(NumberForm):
    dtype: DataType
    is_mixed: bool = field(compare=False)

    def allocate(self, describe: Callable[[Any], str]) -> Carrier:
        if self.is_mixed:
            what = "a name between a Python number and a run-time one in a loop or branch"
            fix = "start it as `asc.number(value, dtype)`"
            core().remark(_rules.UNPORTABLE, f"pyasc cannot rebind {what}", fix)
        return super().allocate(describe)

    @property
    def stored_as(self) -> DType:
        return dtypes.int64 if self.dtype.is_int() else native(self.dtype)

    def value_of(self, number: Any) -> ops.Value:
        if isinstance(number, float) and self.dtype.is_int():
            core().launch.uses.add(_FLOAT_AFTER_INT)
        scalar = converted(number, self.dtype)
        return iota(scalar._content) if self.dtype.is_int() else scalar._read()

    def load(self, buffer: ops.Buffer) -> AscScalar:
        return of_value(current().builder.load(buffer), self.dtype)


def _window_form(windows: Sequence[Window], at: Sequence[Segment]) -> Form:
    """A window that is empty or has no shape takes its dtype and rank from the others."""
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
    fixed = [common_value(column, at) for column in columns]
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
        return _WindowCarrier(self, Integers(self.fixed))


@dataclass(frozen=True)
class _WindowCarrier:
    form: _WindowForm
    integers: Integers

    def put(self, value: Window, edge: Edge) -> None:
        self.integers.put(_integers(value, self.form.model), edge)

    def get(self) -> Window:
        model, limits = self.form.model, [as_expr(_MAX_MAGNITUDE)] * len(self.form.fixed)
        found = self.integers.get(-_MAX_MAGNITUDE, limits, is_data=False)
        sizes, rank = found[len(INTEGER_FIELDS) :], len(model.shape)
        fields = dict(zip(INTEGER_FIELDS, found, strict=False))
        return model.but(**fields, shape=sizes[:rank], original_shape=sizes[rank:])
