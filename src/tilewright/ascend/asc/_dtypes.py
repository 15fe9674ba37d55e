"""Element types."""

from __future__ import annotations

from tilewright.ascend.asc._errors import WrongType
from tilewright.ir import dtypes
from tilewright.ir.dtypes import DType, Kind

_NUMBERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)] + [
    f"float{n}" for n in (16, 32, 64)
]
# `int1` is the type of a comparison.
_NATIVE = {name: dtypes.DTYPES[name] for name in _NUMBERS} | {"int1": dtypes.int8, "void": None}


class DataType:
    def __init__(self, name: str) -> None:
        if name not in _NATIVE:
            raise WrongType(f"asc has no dtype {name}", f"use one of {', '.join(_NUMBERS)}")
        self.name = name

    @property
    def _native(self) -> DType:
        if (found := _NATIVE[self.name]) is None:
            raise WrongType("`void` has no values")
        return found

    def sizeof(self) -> int:
        return self._native.itemsize

    def is_int(self) -> bool:
        return self.name != "void" and self._native.kind is Kind.INTEGER

    def is_float(self) -> bool:
        return self.name.startswith("float")

    def is_signed(self) -> bool:
        return self.is_int() and self._native.signed

    def is_unsigned(self) -> bool:
        return self.name.startswith("uint")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DataType) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


NUMBERS = [DataType(name) for name in _NUMBERS]


class KnownTypes:
    void, int1 = DataType("void"), DataType("int1")
    int8, int16, int32, int64, uint8, uint16, uint32, uint64, float16, float32, float64 = NUMBERS
    half, float_, double, int_ = float16, float32, float64, int32


def native(dtype: object) -> DType:
    if not isinstance(dtype, DataType):
        raise WrongType(f"an asc dtype is needed here, not {dtype!r}", "use one such as `asc.float32`")
    return dtype._native
