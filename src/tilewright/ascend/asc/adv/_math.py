"""The elementwise functions of `asc.adv`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from tilewright import language as tw
from tilewright.ascend.asc._dtypes import KnownTypes
from tilewright.ascend.asc._errors import WrongType
from tilewright.ascend.asc._operations.elementwise import FLOATS, LaneFormula, named_functions, scalar_for
from tilewright.ascend.asc._operations.lanes import (
    LIBRARY_PASSES,
    Operand,
    counted,
    repeats,
    same_dtype,
    width_of,
)
from tilewright.ascend.asc._parameters import record
from tilewright.ascend.asc._values.scalars import converted
from tilewright.ascend.asc._values.tensors import in_ub
from tilewright.ascend.asc.adv._scratch import use_scratch
from tilewright.ir import dtypes
from tilewright.ir.ops import Value
from tilewright.language.values import tensor_of

# The asymptotic series below are accurate to float32 from here on.
_SHIFT = 6


def _reflected(x: Any) -> tuple[Any, Any, Any]:
    """`x` in float64; it or `1 - x`, whichever is larger; and pi times its distance from an integer."""
    x = x.astype(tw.float64)
    return x, tw.maximum(x, 1 - x), math.pi * (x - tw.round(x))


def _lgamma(x: Any) -> Any:
    x, z, angle = _reflected(x)
    far = z + _SHIFT
    series = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / 1680 / far**2) / far**2) / far**2) / far
    result = (far - 0.5) * tw.log(far) - far + math.log(2 * math.pi) / 2 + series
    result -= tw.log(math.prod(z + step for step in range(_SHIFT)))
    result = tw.where(x < 0.5, tw.log(math.pi / tw.abs(tw.sin(angle))) - result, result)
    return tw.where(tw.isinf(x), math.inf, tw.where((x == 1) | (x == 2), 0.0, result))


def _digamma(x: Any) -> Any:
    x, z, angle = _reflected(x)
    far = z + _SHIFT
    series = (1 / 12 - (1 / 120 - (1 / 252 - 1 / 240 / far**2) / far**2) / far**2) / far**2
    result = tw.log(far) - 0.5 / far - series - sum(1 / (z + step) for step in range(_SHIFT))
    return tw.where(
        (x < 0) & (angle == 0), math.nan, tw.where(x < 0.5, result - math.pi / tw.tan(angle), result)
    )


def _erfc(x: Any) -> Any:
    """Far out, where `1 - erf` has no digits left, a continued fraction."""
    x = fraction = x.astype(tw.float64)
    for term in range(10, 0, -1):
        fraction = x + term / 2 / fraction
    return tw.where(x < 4, 1 - tw.erf(x), tw.exp(-x * x) / math.sqrt(math.pi) / fraction)


_SAME_NAMES = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf floor log round sign sin sinh tan tanh trunc"
)
_UNARY = {name: getattr(tw, name) for name in _SAME_NAMES.split()} | {
    "digamma": _digamma,
    "erfc": _erfc,
    "frac": lambda x: x - tw.trunc(x),
    "lgamma": _lgamma,
}
_BINARY = {
    "power": LaneFormula(tw.pow, (*FLOATS, dtypes.int32)),
    "xor": LaneFormula(operator.xor, (dtypes.int16, dtypes.uint16)),
}
QuantConfig = record("QuantConfig", calc_count=0, offset_count=0, scale_count=0, work_local_size=0)


def _map(
    name: str,
    function: Callable[..., Value],
    tensors: dict[str, Any],
    count: Any,
    temp_buffer: Any,
    reads_dst: bool = False,
) -> None:
    """`count` defaults to the size of the first source."""
    operands = [Operand.of(role, in_ub(tensor, role)) for role, tensor in tensors.items()]
    target, *sources = operands
    whole = list(tensors.values())[1].get_size()
    lanes = counted(width_of(*(operand.window for operand in operands)), whole if count is None else count)
    with repeats(name, lanes, operands, passes=LIBRARY_PASSES) as repeat:
        repeat.write(target, function(*map(repeat.read, [*sources, target] if reads_dst else sources)))
    use_scratch(name, temp_buffer, [operand.span(lanes) for operand in operands])


def _apply(name: str, formula: LaneFormula, tensors: dict[str, Any], count: Any, temp_buffer: Any) -> None:
    dtype = same_dtype(name, *(in_ub(tensor, role) for role, tensor in tensors.items()))
    formula.check(name, dtype)
    _map(name, lambda *values: formula(dtype, *values), tensors, count, temp_buffer)


def _unary(name: str) -> Callable[..., None]:
    def issue(
        dst: Any, src: Any, count: Any = None, temp_buffer: Any = None, is_reuse_source: Any = False
    ) -> None:
        _apply(name, LaneFormula(_UNARY[name], FLOATS), {"dst": dst, "src": src}, count, temp_buffer)

    return issue


def _binary(name: str) -> Callable[..., None]:
    def issue(
        dst: Any,
        src0: Any,
        src1: Any,
        count: Any = None,
        temp_buffer: Any = None,
        is_reuse_source: Any = False,
    ) -> None:
        _apply(name, _BINARY[name], {"dst": dst, "src0": src0, "src1": src1}, count, temp_buffer)

    return issue


FUNCTIONS = named_functions((_unary, _UNARY), (_binary, _BINARY))


def exp(
    dst: Any,
    src: Any,
    count: Any,
    taylor_expand_level: Any = 0,
    temp_buffer: Any = None,
    is_reuse_source: Any = False,
) -> None:
    """It is exact to the dtype at every level."""
    _apply("exp", LaneFormula(tw.exp, FLOATS), {"dst": dst, "src": src}, count, temp_buffer)


def axpy(
    dst: Any, src: Any, scalar: Any, count: Any = None, temp_buffer: Any = None, is_reuse_source: Any = False
) -> None:
    formula = LaneFormula(tw.fma, FLOATS)
    dtype = in_ub(dst, "dst").element
    factor = scalar_for(in_ub(src, "src"), scalar)
    formula.check("axpy", dtype)
    tensors = {"dst": dst, "src": src}
    _map(
        "axpy", lambda x, y: formula(dtype, x, factor._read(), y), tensors, count, temp_buffer, reads_dst=True
    )


def swiglu(
    dst_tensor: Any,
    src_tensor0: Any,
    src_tensor1: Any,
    scalar_value: Any = 1.0,
    shared_tmp_buffer: Any = None,
    cal_count: Any = None,
) -> None:
    beta = converted(scalar_value, KnownTypes.float32)
    formula = LaneFormula(lambda x, gate: x * (gate / (1 + tw.exp(-tensor_of(beta._read()) * gate))), FLOATS)
    tensors = {"dst_tensor": dst_tensor, "src_tensor0": src_tensor0, "src_tensor1": src_tensor1}
    _apply("swiglu", formula, tensors, cal_count, shared_tmp_buffer)


def quant(
    dst: Any,
    src: Any,
    scale: Any,
    offset: Any,
    count: Any = None,
    temp_buffer: Any = None,
    reuse_source: Any = False,
    config: Any = None,
) -> None:
    if in_ub(dst, "dst").dtype is not dtypes.int8 or in_ub(src, "src").dtype not in FLOATS:
        raise WrongType(f"`quant` takes float16 or float32 to int8, not {src.dtype} to {dst.dtype}")
    numbers = [converted(number, KnownTypes.float16) for number in (scale, offset)]

    def quantised(value: Value) -> Any:
        factor, shift = (tensor_of(number._read()) for number in numbers)
        return tw.round(tensor_of(value).astype(tw.float16) * factor + shift).astype(tw.int8)._read()

    _map("quant", quantised, {"dst": dst, "src": src}, count, temp_buffer)
