"""`cast`, in each of its rounding modes."""

from __future__ import annotations

from typing import Any

from tilewright.ascend._rounding import saturated, to_float, whole
from tilewright.ascend.asc import _parameters, _rules
from tilewright.ascend.asc._dtypes import KnownTypes
from tilewright.ascend.asc._enums import RoundMode, member
from tilewright.ascend.asc._hardware.core import core
from tilewright.ascend.asc._hardware.registers import Register
from tilewright.ascend.asc._operations.lanes import lanes_and_operands, repeats
from tilewright.ascend.asc._values.scalars import converted
from tilewright.ascend.asc._values.tensors import in_ub
from tilewright.ir import dtypes
from tilewright.ir.dtypes import DType, Kind
from tilewright.language.values import tensor_of

_DEQ_SCALE = Register("scale", dtypes.float32, 1.0, "`set_deq_scale` has not been called")
_ROUNDING = "RINT FLOOR CEIL ROUND TRUNC"
_SHORT = {"f": "float", "i": "int", "u": "uint"}
# The modes that a card has for each pair.
_PAIRS = {
    tuple(dtypes.DTYPES[_SHORT[name[0]] + name[1:]] for name in pair.split(">")): modes.split()
    for modes, pairs in {
        "NONE": "i8>f16 u8>f16 f16>f32 i16>f32 i32>i16 i32>i64 i64>i32",
        f"NONE {_ROUNDING}": "f16>i8 f16>u8 i16>f16 i32>f32",
        f"NONE {_ROUNDING} ODD": "f32>f16 i32>f16",
        _ROUNDING: "f16>i16 f16>i32 f32>i16 f32>i32 f32>i64 i64>f32 f32>f32",
    }.items()
    for pair in pairs.split()
}


def _converted(x: Any, to: DType, mode: str) -> Any:
    source = x.dtype
    if (source, to) == (dtypes.int32, dtypes.float16):
        return (x.astype(dtypes.float32) * tensor_of(_DEQ_SCALE.read())).astype(to)
    if source.kind is Kind.INTEGER:
        return saturated(x, to) if to.kind is Kind.INTEGER else to_float(x, to, mode)
    if to.kind is Kind.INTEGER or (to is source and mode != "NONE"):
        return whole(x.astype(source.compute), "RINT" if mode in ("NONE", "ODD") else mode).astype(to)
    return to_float(x, to, mode)


def cast(dst: Any, src: Any, round_mode: Any, *tail: Any, **named: Any) -> None:
    windows = {"dst": in_ub(dst, "dst"), "src": in_ub(src, "src")}
    mode = member(RoundMode, round_mode).name[5:]
    to, source = windows["dst"].element, windows["src"].element
    if mode not in (modes := _PAIRS.get((source, to), [])):
        fix = f"use CAST_{', CAST_'.join(modes)}" if modes else "go by way of float32 or float16"
        core().remark(_rules.PRECONDITION, f"a card has no cast from {source} to {to} with CAST_{mode}", fix)
    lanes, (target, operand) = lanes_and_operands("cast", windows, _parameters.UnaryRepeatParams, tail, named)
    with repeats("cast", lanes, [target, operand], in_rows=True) as repeat:
        repeat.write(target, _converted(tensor_of(repeat.read(operand)), to, mode)._read())


def set_deq_scale(scale: Any) -> None:
    _DEQ_SCALE.write(converted(converted(scale, KnownTypes.float16), KnownTypes.float32)._read())
