"""Conversions, with their rounding modes, and quantisation."""

from __future__ import annotations

from typing import Any

from tilewright import language as tw
from tilewright.ascend.pypto import _views
from tilewright.ascend.pypto._elementwise import mapped
from tilewright.ascend.pypto._enums import CastMode, DataType, SaturationMode, native
from tilewright.ascend.pypto._failures import misuse, operation
from tilewright.ascend.pypto._mistakes import check_wrapping
from tilewright.ascend.pypto._reshape import reshape
from tilewright.ascend.pypto._tensor import Tensor, axis_of, made, read
from tilewright.ir.dtypes import UNSIGNED_OF_SIZE, DType, Kind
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
        return input
    return mapped(lambda x: converted(x, to, mode, saturates=satmode is SaturationMode.ON), input)


def converted(x: tw.Tensor, to: DType, mode: CastMode, *, saturates: bool) -> tw.Tensor:
    source = x.dtype
    if mode is CastMode.CAST_ODD and (source, to) != (tw.float32, tw.float16):
        mode = CastMode.CAST_NONE
    if to.kind is Kind.FLOAT:
        if source is to is tw.float32:
            return x if mode is CastMode.CAST_NONE else _whole(x, mode)
        is_exact = source.bits < to.bits or source is to or source.kind is Kind.BOOL
        if is_exact or mode in (CastMode.CAST_NONE, CastMode.CAST_RINT) or to.bits in (8, 64):
            return x.astype(to)
        return _narrowed(x, to, mode)
    if to.kind is Kind.BOOL or source.kind is Kind.BOOL:
        return x.astype(to)
    if source.kind is Kind.INTEGER:
        low, high = max(to.limits[0], source.limits[0]), min(to.limits[1], source.limits[1])
        if not saturates:
            check_wrapping(x, to)
        return tw.astype(tw.clip(x, low, high) if saturates else x, to)
    whole = _whole(x.astype(source.compute), mode)
    if not saturates:
        check_wrapping(whole, to)
    if saturates or to.bits == 64:
        return whole.astype(to)
    rest = whole - tw.round(whole * 2.0**-32) * 2.0**32
    return tw.astype(tw.where(rest == 2.0**31, -rest, rest).astype(tw.int32), to)


def _whole(x: tw.Tensor, mode: CastMode) -> tw.Tensor:
    if mode is CastMode.CAST_ROUND:
        # Adding a half itself would round up the float just below it.
        x = x + tw.copysign(0.5 - tw.finfo(x.dtype).eps / 4, x)
    roundings = {CastMode.CAST_RINT: tw.round, CastMode.CAST_FLOOR: tw.floor, CastMode.CAST_CEIL: tw.ceil}
    return tw.asarray(roundings.get(mode, tw.trunc)(x))


def _narrowed(x: tw.Tensor, to: DType, mode: CastMode) -> tw.Tensor:
    """Chooses between the two floats of `to` around `x`, whose bits are consecutive."""
    is_narrow = x.dtype.bits <= 32 and (x.dtype.kind is Kind.FLOAT or to is tw.float16)
    wide = tw.float32 if is_narrow else tw.float64
    bits, nearest, size = UNSIGNED_OF_SIZE[to.itemsize], x.astype(to), abs(x.astype(wide))
    inner = nearest.view(bits) - (abs(nearest.astype(wide)) > size).astype(bits)
    below, above = (abs(candidate.view(to).astype(wide)) for candidate in (inner, inner + 1))
    is_inexact = below < size
    if mode is CastMode.CAST_ODD:
        return tw.astype(inner | is_inexact.astype(bits), bits).view(to)
    outwards = {
        CastMode.CAST_TRUNC: False,
        CastMode.CAST_FLOOR: x < 0,
        CastMode.CAST_CEIL: x > 0,
        CastMode.CAST_ROUND: (size - below >= above - size) | tw.isinf(nearest),
    }[mode]
    return tw.astype(inner + (is_inexact & outwards).astype(bits), bits).view(to)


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
    def quantised(x: Any, factor: Any, offset: Any) -> tw.Tensor:
        return converted(
            x.astype(tw.float32) * factor + offset, native(otype), CastMode.CAST_RINT, saturates=True
        )

    return mapped(quantised, input, _along(input, scale, axis), _along(input, zero_points, axis))


@operation
def dequantize(
    input: Tensor, scale: Tensor, otype: DataType, axis: int, zero_points: Tensor | None = None
) -> Tensor:
    def restored(x: Any, factor: Any, offset: Any) -> tw.Tensor:
        return tw.astype((x.astype(tw.float32) + offset) * factor, native(otype))

    return mapped(restored, input, _along(input, scale, axis), _along(input, zero_points, axis))


@operation
def pack(input: Tensor) -> Tensor:
    return reshape(_views.view(input, dtype=DataType.DT_UINT8), [-1])


@operation
def unpack(input: Tensor, dtype: DataType) -> Tensor:
    return _views.view(input, dtype=dtype)
