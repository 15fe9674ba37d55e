"""The vendor's fused operators, in ordinary torch operations that compute in float32 and round once."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.ascend._scales import SCALE_MASK
from tilewright.errors import ArgumentError, DTypeError, ShapeError

_PLAIN_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


def npu_quant_matmul(
    x1: Any,
    x2: Any,
    scale: Any,
    *,
    offset: Any = None,
    pertoken_scale: Any = None,
    bias: Any = None,
    output_dtype: Any = None,
) -> Any:
    """An int32 bias is added before the scales and a floating one after; an int32 result is not scaled."""
    if (x1.dtype, x2.dtype) != (torch.int8, torch.int8):
        raise DTypeError(f"`npu_quant_matmul` supports int8 operands only, not {x1.dtype} and {x2.dtype}")
    if output_dtype not in (None, torch.int8, torch.int32, torch.float16, torch.bfloat16, torch.float32):
        raise DTypeError(f"`npu_quant_matmul` cannot give a result of {output_dtype}")
    # Sums of int8 products are exact in float64, which has a fast matmul.
    total = (x1.double() @ x2.double()).to(torch.int64).to(torch.int32)
    if bias is not None and not bias.is_floating_point():
        total, bias = total + bias, None
    if output_dtype == torch.int32:
        if any(extra is not None for extra in (offset, pertoken_scale, bias)):
            raise ArgumentError("an int32 `npu_quant_matmul` takes no offset, row scale or floating bias")
        return total
    if not scale.is_floating_point():
        scale = (scale.view(torch.int64) & SCALE_MASK).to(torch.int32).view(torch.float32)
    result = total.float() * scale.float()
    if pertoken_scale is not None:
        if pertoken_scale.shape not in (x1.shape[-2:-1], x1.shape[:-1]):
            raise ShapeError(
                f"`pertoken_scale` has the shape {list(pertoken_scale.shape)}, "
                f"and must have one element for each of the {x1.shape[-2]} rows"
            )
        result = result * pertoken_scale.float().unsqueeze(-1)
    for addend in (offset, bias):
        if addend is not None:
            result = result + addend.float()
    return _convert(result, output_dtype or torch.int8)


def npu_dynamic_quant(
    input: Any, *, smooth_scales: Any = None, group_index: Any = None, dst_type: Any = None
) -> tuple[Any, Any]:
    """Each row as int8, and the float32 scale that it was divided by."""
    if dst_type not in (None, torch.int8, torch.qint8):
        raise DTypeError(f"`npu_dynamic_quant` supports int8 results only, not {dst_type}")
    if group_index is not None:
        raise ArgumentError("the `group_index` of `npu_dynamic_quant` is not supported by Tilewright")
    values = input.float() if smooth_scales is None else input.float() * smooth_scales.float()
    scale = values.abs().amax(dim=-1) / 127
    return _convert(values / scale.unsqueeze(-1), torch.int8), scale


def npu_quantize(
    input: Any, scales: Any, zero_points: Any, dtype: Any, axis: int = 1, div_mode: bool = True
) -> Any:
    """Divides by `scales` along `axis`, or multiplies without `div_mode`, and adds `zero_points`."""
    dtype = _PLAIN_INTEGERS.get(dtype, dtype)
    if dtype not in _PLAIN_INTEGERS.values():
        raise DTypeError(f"`npu_quantize` supports qint8, quint8 and qint32 results only, not {dtype}")

    def along_axis(vector: Any) -> Any:
        if vector.dim() != 1 or vector.numel() == 1:
            return vector.float()
        shape = [1] * input.dim()
        shape[axis] = -1
        return vector.float().reshape(shape)

    values = input.float() / along_axis(scales) if div_mode else input.float() * along_axis(scales)
    return _convert(values if zero_points is None else values + along_axis(zero_points), dtype)


def npu_swiglu(input: Any, dim: int = -1) -> Any:
    if input.shape[dim] % 2:
        raise ShapeError(f"`npu_swiglu` needs an axis of even size to halve, not of {input.shape[dim]}")
    gate, up = input.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(input.dtype)


def npu_trans_quant_param(scale: Any, offset: Any = None) -> Any:
    """The bits of each float32 scale, in the low half of an int64."""
    if offset is not None:
        raise ArgumentError("the `offset` of `npu_trans_quant_param` is not supported by Tilewright")
    if scale.dtype != torch.float32:
        raise DTypeError(f"`npu_trans_quant_param` needs float32 scales, not {scale.dtype}")
    return scale.view(torch.int32).to(torch.int64) & 0xFFFF_FFFF


def _convert(values: Any, dtype: Any) -> Any:
    """To an integer: rounds to even and saturates, and NaN (a zero row over its zero scale) gives 0."""
    if dtype.is_floating_point:
        return values.to(dtype)
    limits = torch.iinfo(dtype)
    exact = values.double() if limits.bits > 16 else values
    return exact.nan_to_num(0.0).round().clamp(limits.min, limits.max).to(dtype)
