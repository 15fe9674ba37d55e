"""Stores, indices and casts that go wrong for some sizes or values. Only the checker is told of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tilewright import language as tw
from tilewright.ascend.pypto import _rules
from tilewright.ascend.pypto._boxes import Contents
from tilewright.ascend.pypto._marks import is_checked, listed, require, undefined
from tilewright.interpreter.checker.rules import BAD_INDEX
from tilewright.ir.dtypes import DType, Kind
from tilewright.ir.index import ONE, ZERO, Expr, Shape, maximum, minimum
from tilewright.ir.location import Location
from tilewright.ir.rules import Related
from tilewright.language import integers
from tilewright.language.values import size_of, tensor_of
from tilewright.staging.trace import current


def label_of(data: tw.Tensor) -> str:
    name = getattr(data._storage, "argument", "")
    return f"`{name}`" if name else "a local tensor"


def _unless_empty(margin: Expr, valid: Shape) -> Expr:
    return maximum(margin, -functools.reduce(minimum, valid))


def check_store(valid: Shape, offsets: Sequence[Expr], memory: tw.Tensor) -> None:
    if not is_checked():
        return
    room, label, sizes = memory._extents, label_of(memory), listed(len(valid))
    sides = (minimum(at, size - at - own) for own, at, size in zip(valid, offsets, room, strict=True))
    require(
        _unless_empty(functools.reduce(minimum, sides), valid),
        _rules.CLIPPED_STORE,
        f"a value with the valid shape {sizes} is stored at {sizes}, and overhangs {label}, of shape {sizes}",
        *valid,
        *offsets,
        *room,
        memory=label,
    )


def check_slice(value: Contents, axis: int, start: Expr, stop: Expr, room: Expr) -> None:
    """A `stop` may be meant for the value's shape or for its valid shape."""
    length, size, own = stop - start, value.shape[axis], value.valid[axis]
    message = f"the slice {{}}:{{}} of axis {axis} is given a value with {{}} along it; the `stop` is ignored"
    require(_unless_empty(length - own, value.valid), _rules.SLICE_OVERRUN, message, start, stop, own)
    require(size - minimum(length, room - start), _rules.SHORT_STORE, message, start, stop, size)


def check_mixing(sources: Sequence[Contents], valid: Shape) -> None:
    """Where an operand is wholly valid only because it was not told otherwise."""
    for source in (source for source in sources if source.defaulted):
        sides = zip(reversed(source.shape), reversed(source.valid), reversed(valid), strict=False)
        gaps = (common - own for size, own, common in sides if size != 1)
        require(
            functools.reduce(minimum, gaps, ZERO),
            _rules.MIXED_VALID_SHAPES,
            f"one operand has the valid shape {listed(len(source.valid))}, but only {listed(len(valid))} is "
            "valid in all, and on a card the result may get either",
            *source.valid,
            *valid,
            related=Related("it has no `valid_shape` from", source.defaulted or ()),
        )


def check_fill(fill: Contents, valid: Shape, location: Location) -> None:
    """Of a constant that is stored or reduced, and has the shape of a tensor that is `valid`."""
    if len(valid) == len(fill.valid):
        require(
            functools.reduce(minimum, (model - own for model, own in zip(valid, fill.valid, strict=True))),
            _rules.DROPPED_VALID_SHAPE,
            f"all of this constant counts, but it has the shape of a tensor valid to {listed(len(valid))}",
            *valid,
            related=Related("it comes from", location),
        )


def in_range(index: tw.Tensor, target: tw.Tensor, axis: int, *, writes: bool = False) -> tw.Tensor:
    """The same, but an entry that is out of range reads what is undefined."""
    if not is_checked() or ZERO in index._extents:
        return index
    wide, extent, label = index.astype(tw.int64), target._extents[axis], label_of(target)
    worst = current().bind(tw.max(wide.view(tw.uint64)).view(tw.int64)._read(), is_data=True)
    require(
        _unless_empty(minimum(worst, extent - 1 - worst), index._extents or (ONE,)),
        BAD_INDEX if writes else _rules.INDEX_RANGE,
        f"index {{}} is out of range for an axis of size {{}} of {label}" + ", so its write is lost" * writes,
        worst,
        extent,
    )
    if writes:
        return index
    stray = (
        tensor_of(undefined(tw.int64, f"it was read from {label} at an index out of range", BAD_INDEX)) - 1
    )
    return tw.asarray(tw.where((wide >= 0) & (wide < size_of(extent)), wide, stray))


def check_wrapping(whole: Any, to: DType) -> None:
    """Of whole numbers that are cast to an integer dtype with no saturation."""
    if not is_checked():
        return
    low, high = to.limits
    if whole.dtype.kind is Kind.FLOAT:
        fits = (whole >= float(low)) & (whole < float(high + 1))
    else:
        fits = (whole >= max(low, whole.dtype.limits[0])) & (whole <= min(high, whole.dtype.limits[1]))
    message = f"a value is outside the range of {to}; here it wraps, and a card may do otherwise"
    require(integers.margin_of(tw.all(fits)._read()), _rules.CAST_OVERFLOW, message)
