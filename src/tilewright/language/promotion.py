"""Brings operands to one dtype, by PyTorch's rules, and to one shape, by NumPy's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilewright.errors import ShapeError, StagingError
from tilewright.ir import dtypes, maps
from tilewright.ir.dtypes import DType, Kind
from tilewright.ir.index import ONE, Expr, Shape
from tilewright.ir.ops import Value
from tilewright.language import values
from tilewright.staging.trace import current

# What a Python number is when no tensor has a say.
PYTHON_DTYPES = {Kind.BOOL: dtypes.bool_, Kind.INTEGER: dtypes.int64, Kind.FLOAT: dtypes.float64}


def operand(value: Any) -> Any:
    """A tensor, a run-time number or a Python number."""
    if isinstance(value, np.generic) and dtypes.find_dtype(value.dtype):
        return value.item()
    if isinstance(value, values.Tensor | values.Scalar | int | float):
        return value
    if hasattr(value, "__dlpack__"):
        raise StagingError(
            f"a {type(value).__name__} from outside cannot be used in a kernel", "pass it as an argument"
        )
    raise StagingError(f"a tensor or a number is needed here, not {value!r}")


def kind_of(value: Any) -> Kind:
    if isinstance(value, values.Tensor | values.Scalar):
        return value.dtype.kind
    return Kind.BOOL if isinstance(value, bool) else Kind.INTEGER if isinstance(value, int) else Kind.FLOAT


def common_dtype(operands: Sequence[Any]) -> DType:
    """Tensors with axes outrank those with none, and those outrank numbers, unless their kind is lower."""
    ranks: list[list[DType]] = [[], [], []]
    for value in operands:
        if isinstance(value, DType):
            ranks[0].append(value)
        elif isinstance(value, values.Tensor):
            ranks[value.ndim == 0].append(value.dtype)
        else:
            ranks[2].append(dtypes.DEFAULT_OF_KIND[kind_of(value)])
    result, *weaker = (reduce(dtypes.promote, rank) for rank in ranks if rank)
    for dtype in weaker:
        if dtype.kind > result.kind:
            result = dtypes.promote(result, dtype)
    return result


def common_extent(a: Expr, b: Expr) -> Expr | None:
    """The extent of two axes that must be equally long, if they are."""
    return a if current().assumptions.equal(a, b) else None


def common_shape(operands: Sequence[Any]) -> Shape:
    assumptions = current().assumptions
    tensors = [value for value in operands if isinstance(value, values.Tensor)]
    rank = max((tensor.ndim for tensor in tensors), default=0)
    shape: list[Expr] = [ONE] * rank
    for number, tensor in enumerate(tensors):
        for axis, extent in enumerate(tensor._extents, rank - tensor.ndim):
            if shape[axis] == 1:
                shape[axis] = extent
            elif extent == 1 or assumptions.equal(shape[axis], extent):
                continue
            elif assumptions.is_one(shape[axis]):
                shape[axis] = extent
            elif not assumptions.is_one(extent):
                raise ShapeError(
                    f"cannot broadcast {' and '.join(map(repr, tensors[:number]))} with {tensor!r}",
                    "from the last axis back, sizes must be equal or 1; a reduction may need `keepdims=True`",
                )
    return current().resolve(tuple(shape))


def fits(tensor: values.Tensor, shape: Shape) -> bool:
    """Whether it broadcasts to `shape`."""
    equal, is_one = current().assumptions.equal, current().assumptions.is_one
    pairs = zip(reversed(tensor._extents), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(own == 1 or equal(own, to) or is_one(own) for own, to in pairs)


def spread(value: Value, shape: Shape) -> Value:
    """Broadcast a value that is known to fit."""
    trace = current()
    source = trace.resolve(value.shape)
    return value if source == shape else trace.builder.reindex(value, maps.broadcast(source, shape))


def converted(value: Any, dtype: DType, shape: Shape = ()) -> Value:
    """An operand as `dtype` and of `shape`; a number, or a tensor with no axes, stays a scalar."""
    builder = current().builder
    if isinstance(value, values.Tensor):
        result = builder.cast(value._read(), dtype)
        return spread(result, shape) if value.ndim and shape else result
    if isinstance(value, values.Scalar):
        return builder.cast(value.read(), dtype)
    if isinstance(value, int) and not -(2**63) <= value < 2**64 and dtype.kind is not Kind.FLOAT:
        raise StagingError(f"{value} does not fit in 64 bits")
    return builder.constant(value, dtype)
