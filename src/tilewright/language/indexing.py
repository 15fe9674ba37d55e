"""Subscripts, to read and to assign."""

from __future__ import annotations

from typing import Any

from tilewright.errors import DTypeError, ShapeError, StagingError
from tilewright.ir import maps
from tilewright.ir.dtypes import DType
from tilewright.ir.index import ONE, ZERO, Expr, Shape, ceil_divide
from tilewright.ir.ops import Value
from tilewright.language import arithmetic, promotion, sizes, values
from tilewright.staging.trace import current


def is_range(entry: Any) -> bool:
    return isinstance(entry, slice)


def spelled_out(tensor: values.Tensor, key: Any) -> list[Any]:
    """The entries of a subscript, with a slice for each axis that `...` or nothing stands for."""
    entries = list(key) if isinstance(key, tuple) else [key]
    for entry in entries:
        if isinstance(entry, bool) or (not isinstance(entry, values.Tensor) and hasattr(entry, "__dlpack__")):
            raise StagingError(
                f"a {type(entry).__name__} cannot index a tensor",
                "use integers, slices, `None`, `...`, or an integer tensor that is an argument",
            )
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    missing = tensor.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(ellipses) > 1:
        raise ShapeError(f"too many indices for {tensor!r}")
    at = ellipses[0] if ellipses else len(entries)
    entries[at : at + 1] = [slice(None)] * missing
    return entries


def out_of_range(tensor: values.Tensor) -> str:
    """A message, with a `{}` for the index and one for the size."""
    name = getattr(tensor._storage, "argument", "")
    return "index {} is out of range for an axis of size {}" + (f" of `{name}`" if name else "")


def subscript(tensor: values.Tensor, key: Any) -> values.Tensor:
    entries = spelled_out(tensor, key)
    shape: list[Expr] = []
    # For each axis of the source: its start, its step, and the axis of the result that walks along it.
    walks: list[tuple[Expr, int, int]] = []
    for entry in entries:
        if entry is None:
            shape.append(ONE)
            continue
        extent = tensor._extents[len(walks)]
        if isinstance(entry, slice):
            start, count, step = _slice(entry, extent)
            walks.append((start, step, len(shape)))
            shape.append(count)
        else:
            walks.append((_position(entry, extent, tensor), 0, -1))
    own = maps.coordinates(tuple(shape))
    index = tuple(start + own[axis] * step if step else start for start, step, axis in walks)
    return tensor._viewed(maps.IndexMap(tuple(shape), index))


def _position(entry: Any, extent: Expr, tensor: values.Tensor) -> Expr:
    assumptions, given = current().assumptions, sizes.index_of(entry, "an index")
    at = given if assumptions.at_most(0, given) else given + extent
    if not (assumptions.at_most(0, at) and assumptions.at_most(at, extent - 1)):
        raise ShapeError(
            f"index {entry} is out of range for an axis of size {current().show(extent)} of {tensor!r}"
        )
    return at


def _slice(entry: slice, extent: Expr) -> tuple[Expr, Expr, int]:
    """Start, count and step. Bounds are clamped as Python clamps them."""
    assumptions = current().assumptions
    step = 1 if entry.step is None else sizes.integer(entry.step, "a slice's step")
    if step == 0:
        raise ShapeError("a slice's step cannot be zero")
    low, high = (ZERO, extent) if step > 0 else (-ONE, extent - 1)

    def clamped(bound: Any, default: Expr) -> Expr:
        if bound is None:
            return default
        at = sizes.index_of(bound, "a slice's bound")
        at = at if assumptions.at_most(0, at) else at + extent
        return low if not assumptions.at_most(low, at) else at if assumptions.at_most(at, high) else high

    start, stop = (
        clamped(entry.start, low if step > 0 else high),
        clamped(entry.stop, high if step > 0 else low),
    )
    length = stop - start if step > 0 else start - stop
    # Only the signs that the length depends on are fixed: a window at a moving offset is one variant.
    count = sizes.extent_of(length)
    return assumptions.resolve(start), ceil_divide(count, abs(step)), step


def fitted(given: Any, dtype: DType, shape: Shape, target: str) -> Value:
    """What is assigned to a target of this dtype and shape."""
    value = promotion.operand(given)
    arithmetic.check_range(value, dtype)
    if isinstance(value, values.Tensor):
        while value.ndim > len(shape) and current().assumptions.is_one(value._extents[0]):
            value = value[0]
        if not promotion.fits(value, shape):
            raise ShapeError(
                f"cannot assign {given!r} to {target}", "the value must broadcast to the target's shape"
            )
    return promotion.spread(promotion.converted(value, dtype), current().resolve(shape))


def assign(target: values.Tensor, given: Any) -> None:
    target._write(fitted(given, target.dtype, target._extents, repr(target)))


def update(target: values.Tensor, result: values.Tensor) -> None:
    """The store of `+=` and its like."""
    if result.dtype.kind > target.dtype.kind:
        raise DTypeError(
            f"the {result.dtype} result cannot be stored in {target!r}",
            "write `x = x + y`, or convert with `.astype`",
        )
    assign(target, result)
