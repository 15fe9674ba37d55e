"""Functions that make tensors."""

from __future__ import annotations

import math
from typing import Any

from tilewright.errors import ShapeError
from tilewright.ir import dtypes, maps
from tilewright.ir.dtypes import Kind, as_dtype
from tilewright.ir.index import ceil_divide
from tilewright.ir.ops import Iota
from tilewright.language import promotion, sizes
from tilewright.language.conversion import asarray
from tilewright.language.device import check_device
from tilewright.language.values import Tensor, tensor_of
from tilewright.staging.storage import Local
from tilewright.staging.trace import current


def empty(shape: Any, *, dtype: Any = None, device: None = None) -> Tensor:
    check_device(device)
    return Tensor(Local(current(), as_dtype(dtype or dtypes.float32), sizes.shape_of(shape), None))


def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: None = None) -> Tensor:
    tensor = empty(
        shape, dtype=dtype or promotion.common_dtype([promotion.operand(fill_value)]), device=device
    )
    tensor[...] = fill_value
    return tensor


def zeros(shape: Any, *, dtype: Any = None, device: None = None) -> Tensor:
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Any, *, dtype: Any = None, device: None = None) -> Tensor:
    return full(shape, 1.0, dtype=dtype, device=device)


def empty_like(x: Tensor, /, *, dtype: Any = None, device: None = None) -> Tensor:
    return empty(asarray(x).shape, dtype=dtype or asarray(x).dtype, device=device)


def full_like(x: Tensor, /, fill_value: Any, *, dtype: Any = None, device: None = None) -> Tensor:
    return full(asarray(x).shape, fill_value, dtype=dtype or asarray(x).dtype, device=device)


def zeros_like(x: Tensor, /, *, dtype: Any = None, device: None = None) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Tensor, /, *, dtype: Any = None, device: None = None) -> Tensor:
    return full_like(x, 1, dtype=dtype, device=device)


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: None = None
) -> Tensor:
    check_device(device)
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0:
        raise ShapeError("the step of `arange` cannot be zero")
    if Kind.FLOAT in (promotion.kind_of(promotion.operand(bound)) for bound in (start, stop, step)):
        steps = arange(math.ceil((stop - start) / step), dtype=dtypes.float64)
        return asarray(start + steps * step, dtype=dtype or dtypes.float32)
    first, last = sizes.index_of(start, "`start`"), sizes.index_of(stop, "`stop`")
    stride = sizes.integer(step, "`step`")
    shape = (ceil_divide(sizes.extent_of(last - first if stride > 0 else first - last), abs(stride)),)
    counted = current().builder.add(Iota(dtypes.int64, shape, first + maps.coordinates(shape)[0] * stride))
    return asarray(tensor_of(counted), dtype=dtype)


def linspace(
    start: Any, stop: Any, /, num: int, *, dtype: Any = None, device: None = None, endpoint: bool = True
) -> Tensor:
    count = sizes.integer(num, "`num`")
    fraction = arange(count, dtype=dtypes.float64, device=device) / max(count - endpoint, 1)
    return asarray(start * (1 - fraction) + stop * fraction, dtype=dtype or dtypes.float32)


def eye(n_rows: Any, n_cols: Any = None, /, *, k: int = 0, dtype: Any = None, device: None = None) -> Tensor:
    rows, columns = arange(n_rows, device=device), arange(n_rows if n_cols is None else n_cols)
    return asarray(rows[:, None] + k == columns, dtype=dtype or dtypes.float32)
