"""Conversions, with their rounding modes, and quantisation."""

from __future__ import annotations

from typing import Any

from tilewright import language as tw
from tilewright.ascend import _rounding
from tilewright.ascend.pypto._checks.overflow import check_wrapping
from tilewright.ascend.pypto._enums import CastMode, DataType, SaturationMode, native
from tilewright.ascend.pypto._errors import misuse
from tilewright.ascend.pypto._operations import views
from tilewright.ascend.pypto._operations.chains import unchained
from tilewright.ascend.pypto._operations.decorator import operation
from tilewright.ascend.pypto._operations.elementwise import mapped
from tilewright.ascend.pypto._operations.reshape import reshape
from tilewright.ascend.pypto._tensors.tensor import Tensor, axis_of, made, read
from tilewright.ir.dtypes import DType, Kind
from tilewright.ir.index import ONE


@operation
def cast(
    input: Tensor,
    dtype: DataType,
    mode: CastMode = CastMode.CAST_NONE,
    satmode: SaturationMode = SaturationMode.OFF,
) -> Tensor:
    source, to = read(input).data.dtype, native(dtype)
    if not isinstance(mode, CastMode) or not isinstance(satmode, SaturationMode):
        raise misuse(f"`cast` takes a `CastMode` and a `SaturationMode`, not {mode!r} and {satmode!r}")
    if source is to and mode is CastMode.CAST_NONE and satmode is SaturationMode.OFF:
        return unchained(input)
    return mapped(lambda x: converted(x, to, mode, saturates=satmode is SaturationMode.ON), input)


def converted(x: tw.Tensor, to: DType, mode: CastMode, *, saturates: bool) -> Any:
    source, rounding = x.dtype, mode.name.removeprefix("CAST_")
    if rounding == "ODD" and (source, to) != (tw.float32, tw.float16):
        rounding = "NONE"
    if source is to is tw.float32:
        return x if rounding == "NONE" else _rounding.whole(x, rounding)
    if to.kind is Kind.FLOAT:
        return _rounding.to_float(x, to, rounding)
    if to.kind is Kind.BOOL or source.kind is Kind.BOOL:
        return x.astype(to)
    if source.kind is Kind.INTEGER:
        if saturates:
            return _rounding.saturated(x, to)
        check_wrapping(x, to)
        return x.astype(to)
    whole = _rounding.whole(x.astype(source.compute), "TRUNC" if rounding == "NONE" else rounding)
    if not saturates:
        check_wrapping(whole, to)
    if saturates or to.bits == 64:
        return whole.astype(to)
    rest = whole - tw.round(whole * 2.0**-32) * 2.0**32
    return tw.astype(tw.where(rest == 2.0**31, -rest, rest).astype(tw.int32), to)


def _along(input: Tensor, factors: Tensor | None, axis: int) -> Any:
    """`factors` lacks `axis`."""
    if factors is None:
        return 0
    source, at = read(factors), axis_of(axis, input.dim)
    if factors.dim == input.dim:
        return factors
    return made(source.part()[(*[slice(None)] * at, None)], (*source.shape[:at], ONE, *source.shape[at:]))


@operation
def quantize(
    input: Tensor, scale: Tensor, otype: DataType, axis: int, zero_points: Tensor | None = None
) -> Tensor:
    def quantised(x: Any, factor: Any, offset: Any) -> Any:
        return converted(
            x.astype(tw.float32) * factor + offset, native(otype), CastMode.CAST_RINT, saturates=True
        )

    return mapped(quantised, input, _along(input, scale, axis), _along(input, zero_points, axis))


@operation
def dequantize(
    input: Tensor, scale: Tensor, otype: DataType, axis: int, zero_points: Tensor | None = None
) -> Tensor:
    def restored(x: Any, factor: Any, offset: Any) -> tw.Tensor:
        return tw.astype((x.astype(tw.float32) - offset) * factor, native(otype))

    return mapped(restored, input, _along(input, scale, axis), _along(input, zero_points, axis))


@operation
def pack(input: Tensor) -> Tensor:
    return reshape(views.view(input, dtype=DataType.DT_UINT8), [-1])


@operation
def unpack(input: Tensor, dtype: DataType) -> Tensor:
    return views.view(input, dtype=dtype)
