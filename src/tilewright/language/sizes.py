"""Reads the axes, sizes and shapes that users pass."""

from __future__ import annotations

import operator
from typing import Any

from tilewright.errors import ShapeError, StagingError
from tilewright.ir.index import ZERO, Expr, Shape, as_expr
from tilewright.ir.ops import Check
from tilewright.language import values
from tilewright.staging.trace import current


def integer(value: Any, what: str) -> int:
    """An int that is needed while compiling."""
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise StagingError(f"{what} must be an integer, not {value!r}")
    return operator.index(value)


def index_of(value: Any, what: str) -> Expr:
    """An int that may stay a run-time value."""
    if isinstance(value, values.Scalar) and value.expr is not None:
        return current().assumptions.resolve(value.expr)
    return as_expr(integer(value, what))


def extent_of(size: Expr) -> Expr:
    """`max(size, 0)`. An extent that is not a constant is at least one, and fusion relies on that."""
    assumptions = current().assumptions
    size = assumptions.learn_signs(size)
    return assumptions.resolve(size) if assumptions.is_positive(size) else ZERO


def is_at_most(a: Expr, b: Expr, message: str) -> bool:
    """If only the running program can tell, it raises `message`, which has a `{}` for each of the two."""
    trace = current()
    holds = trace.assumptions.at_most(a, b)
    if holds or (b - a).is_fixed:
        return holds
    trace.builder.add(Check(b - a, message, (a, b)))
    return True


def sequence(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list | range) else (value,)


def shape_of(shape: Any) -> Shape:
    sizes = [index_of(size, "a size") for size in sequence(shape)]
    if not all(current().assumptions.at_most(0, size) for size in sizes):
        raise ShapeError(f"the shape {shape} has a negative size")
    return current().resolve(tuple(map(extent_of, sizes)))


def axis_of(axis: Any, rank: int) -> int:
    number = integer(axis, "an axis")
    if not -rank <= number < rank:
        raise ShapeError(f"axis {number} is out of range for a tensor with {rank} axes")
    return number % rank


def axes_of(axes: Any, rank: int) -> tuple[int, ...]:
    """`None` stands for all of them."""
    numbers = tuple(range(rank)) if axes is None else tuple(axis_of(axis, rank) for axis in sequence(axes))
    if len(set(numbers)) < len(numbers):
        raise ShapeError(f"an axis is repeated in {axes}")
    return numbers
