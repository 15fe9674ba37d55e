"""Tells staging what tensors, run-time numbers and tiles mean to Python's control flow and builtins."""

from __future__ import annotations

import builtins
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import ShapeError
from tilewright.ir import dtypes
from tilewright.ir.dtypes import DType, Kind
from tilewright.ir.index import Condition, Expr, as_expr, minimum
from tilewright.ir.ops import Value
from tilewright.language import arithmetic, detaching, forms, numbers, promotion, reductions, sizes
from tilewright.language.formulas import formula_for
from tilewright.language.iteration import Iteration, Range, Tile, count_of
from tilewright.language.overflow import is_huge
from tilewright.language.values import Scalar, Tensor, number_of, size_of
from tilewright.staging import conditions, integers
from tilewright.staging.blocks import Segment
from tilewright.staging.dialect import Form, Steps, compared_items
from tilewright.staging.trace import current


def _is_run_time(value: Any) -> bool:
    """Whether only the running program knows it, so that specialising on sizes cannot give its value."""
    return isinstance(value, Tensor) or (isinstance(value, Scalar) and value.fix is None)


def _element(value: Tensor | Scalar, dtype: DType, need: str) -> Value:
    if isinstance(value, Tensor):
        if not all(extent.high <= 1 or promotion.is_one(extent) for extent in value._extents):
            raise ShapeError(
                f"{need} needs one element, but this is {value!r}",
                "reduce it, as with `tw.any`, or choose element by element with `tw.where`",
            )
        value = value[(0,) * value.ndim]
    return promotion.converted(value, dtype)


class Tensors:
    def condition(self, value: Any, *, guards: bool = True) -> Condition | bool:
        if not isinstance(value, Tensor | Scalar):
            return bool(value)
        truth = self.truth(value)
        if truth.fix and (guards or truth.condition is None):
            return bool(truth)
        if truth.condition is None:
            return conditions.condition_of(truth.read())
        condition = Condition(current().assumptions.resolve(truth.condition.slack))
        return condition if (holds := condition.outcome) is None else holds

    def truth(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = number_of(_element(value, dtypes.bool_, "a condition"))
        if not isinstance(value, Scalar):
            return bool(value)
        return value if value.dtype is dtypes.bool_ else value != 0

    def negation(self, value: Any) -> Any:
        truth = self.truth(value)
        return ~truth if _is_run_time(truth) else not truth

    def are_scalars(self, yes: Any, no: Any) -> bool:
        if not all(promotion.is_operand(side) and not getattr(side, "ndim", 0) for side in (yes, no)):
            return False
        if any(
            isinstance(side, Scalar) and side.overflow and side.overflow.needs_check() for side in (yes, no)
        ):
            return False  # only the side that is chosen may be checked
        if any(type(side) is int and abs(side) > 2**53 for side in (yes, no)):
            return False
        tensors = [side for side in (yes, no) if isinstance(side, Tensor)]
        return all(side._is_element and side.dtype is tensors[0].dtype for side in tensors)

    def select(self, condition: Any, yes: Any, no: Any) -> Any:
        truth = self.truth(condition)
        if all(isinstance(side, bool) for side in (yes, no)):
            if no is condition or yes is condition:
                return truth & yes if no is condition else truth | no
            return (truth & yes) | (~truth & no)
        return _chosen(truth, yes, no)

    def steps(self, iterable: Any) -> Steps | None:
        if isinstance(iterable, Iteration):
            return iterable.steps
        if isinstance(iterable, range):
            count = max(-((iterable.start - iterable.stop) // iterable.step), 0)
            return Steps((as_expr(count),), (1,), lambda at: size_of(at * iterable.step + iterable.start))
        if isinstance(iterable, Tensor) and iterable.ndim:
            return Steps(iterable._extents[:1], (1,), lambda at: iterable[size_of(at)])
        return None

    def builtin(self, function: Any, *, in_loop_header: bool) -> Any:
        name = getattr(function, "__name__", "")
        if (name not in _BUILTINS and name not in _ITERATORS) or function is not getattr(builtins, name):
            return function

        def call(*arguments: Any, **options: Any) -> Any:
            if name in _BUILTINS:
                result = None if options else _BUILTINS[name](*arguments)
            else:
                result = self._iterator(name, arguments, options, in_loop_header)
            return function(*arguments, **options) if result is None else result

        return call

    def _iterator(self, name: str, arguments: Sequence[Any], options: Any, in_header: bool) -> Any:
        given = arguments if name == "zip" else arguments[:1]
        parts = [steps for steps in map(self.steps, given) if steps]
        if not parts or len(parts) < len(given) or not (in_header or not all(s.unrolls for s in parts)):
            return None
        if len(parts[0].extents) > 1 or (len(parts) > 1 and any(steps.is_parallel for steps in parts)):
            return None
        steps = _ITERATORS[name](*parts, *arguments[len(given) :], **options)
        return None if steps is None else Iteration(name, steps)

    def index(self, value: Any) -> Expr | None:
        is_integer = value.dtype.kind is Kind.INTEGER and not getattr(value, "ndim", 0)
        return sizes.index_of(value, "") if is_integer else None

    def is_staged(self, value: Any) -> bool:
        return isinstance(value, Tensor | Scalar | Tile)

    def same(self, a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            is_alike = (a._view, a._conditions, a._is_detached) == (b._view, b._conditions, b._is_detached)
            return a._storage is b._storage and is_alike
        if isinstance(a, Scalar) and isinstance(b, Scalar):
            return a.expr is not None and b.expr is not None and a.expr == b.expr
        return False

    def is_visible(self, value: Any, at: Segment) -> bool:
        trace = current()
        if isinstance(value, Tensor):
            view = value._view
            return at.sees(value._storage.segment) and trace.knows(
                (*view.shape, *view.index, *(condition.slack for condition in value._conditions)), at
            )
        if isinstance(value, Scalar):
            return trace.knows((value.expr,), at) if value.expr is not None else at.sees(value.segment)
        return not isinstance(value, Tile) or trace.knows((value._start, value._size), at)

    def form(self, values: Sequence[Any], at: Sequence[Segment], *, exact: bool) -> Form | None:
        return forms.form_of(values, at, exact=exact)


# Each of these returns `None` to leave the call to Python.


def _range(*bounds: Any) -> Any:
    return (
        Range(*bounds) if len(bounds) <= 3 and any(isinstance(x, Tensor | Scalar) for x in bounds) else None
    )


def _chosen(truth: Any, yes: Any, no: Any) -> Any:
    with detaching.recording():
        chosen = arithmetic.select(truth, yes, no)
    if isinstance(chosen, Tensor):
        chosen._alternatives = [yes, no]
    return chosen


def _extreme(name: str, *arguments: Any) -> Any:
    """Python keeps the earlier of two items unless the later compares beyond it, which a NaN never does."""
    items = compared_items(arguments)
    if len(items) == 1 and items is arguments and isinstance(row := items[0], Tensor) and row.ndim == 1:
        fold = reductions.max if name == "maximum" else reductions.min
        return fold(arithmetic.select(row != row, row[0], row) if row.dtype.kind is Kind.FLOAT else row)
    if len(items) < 2 or not any(map(_is_run_time, items)):
        return None
    for item in items:
        if isinstance(item, Tensor) and item.ndim:
            _element(item, item.dtype, f"Python's `{name[:3]}`, unlike `tw.{name}`,")

    def pick(best: Any, item: Any) -> Any:
        if is_huge(best) or is_huge(item):
            is_beyond = numbers.operate("less", *((best, item) if name == "maximum" else (item, best)))
            return item if is_beyond else best
        if all(promotion.kind_of(promotion.operand(x)) is not Kind.FLOAT for x in (best, item)):
            return arithmetic.apply(name, best, item)
        return _chosen(
            arithmetic.apply("less", *((best, item) if name == "maximum" else (item, best))), item, best
        )

    return functools.reduce(pick, items)


def _int(value: Any = None, *base: Any) -> Any:
    if (
        isinstance(value, Scalar)
        and value.dtype is dtypes.int64
        and (value.expr is not None or value.overflow)
    ):
        return value
    if not _is_run_time(value):
        return None
    is_data = isinstance(value, Tensor) or value.is_data
    if value.dtype.kind is Kind.FLOAT or value.dtype is dtypes.uint64:
        wide = dtypes.float64 if value.dtype.kind is Kind.FLOAT else value.dtype
        number = value if isinstance(value, Scalar) else _element(value, wide, "`int`")
        return numbers.truncated(number, is_data=is_data)
    return size_of(integers.expr_of(_element(value, dtypes.int64, "`int`"), is_data=is_data))


def _float(value: Any = None) -> Any:
    if not _is_run_time(value):
        return None
    number = number_of(detaching.detached(_element(value, dtypes.float64, "`float`")))
    number.formula = formula_for("float", [value])
    return number


def _bool(value: Any = None) -> Any:
    return Tensors().truth(value) if _is_run_time(value) else None


def _round(value: Any, digits: Any = None) -> Any:
    return _int(arithmetic.apply("round", value)) if _is_run_time(value) and digits is None else None


def _len(value: Any) -> Any:
    if isinstance(value, Iteration) and len(value.steps.extents) == 1:
        return size_of(integers.exposed(count_of(value.steps)))
    if isinstance(value, Tile):
        return value.size
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else None


def _enumerate(steps: Steps, start: Any = 0) -> Steps:
    return dataclasses.replace(steps, item=lambda at: (size_of(at) + start, steps.item(at)))


def _reversed(steps: Steps) -> Steps:
    count = count_of(steps)
    last = integers.exposed(count) - 1
    return dataclasses.replace(steps, extents=(count,), tiles=(1,), item=lambda at: steps.item(last - at))


def _zip(*parts: Steps, strict: bool = False) -> Steps | None:
    counts = [count_of(steps) for steps in parts]
    if strict and any(promotion.common_extent(counts[0], count) is None for count in counts):
        raise ShapeError("the arguments of `zip` have different lengths")
    return Steps(
        (functools.reduce(minimum, current().resolve(tuple(counts))),),
        (1,),
        lambda at: tuple(steps.item(at) for steps in parts),
        unrolls=all(steps.unrolls for steps in parts),
    )


_BUILTINS: dict[str, Callable[..., Any]] = {
    "range": _range,
    "min": functools.partial(_extreme, "minimum"),
    "max": functools.partial(_extreme, "maximum"),
    "int": _int,
    "float": _float,
    "bool": _bool,
    "round": _round,
    "len": _len,
}
_ITERATORS: dict[str, Callable[..., Steps | None]] = {
    "enumerate": _enumerate,
    "reversed": _reversed,
    "zip": _zip,
}
