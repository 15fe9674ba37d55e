"""NumPy's arrays, with those of `ml_dtypes`."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm_ffi

from tilewright.errors import ArgumentError
from tilewright.ir import dtypes
from tilewright.ir.dtypes import DType
from tilewright.runtime.source import Source
from tilewright.runtime.tensors.library import Library, TensorArgument, supported_dtype


def export_read_only(array: Any) -> Any:
    """Only newer DLPack can mark memory as read-only, and tvm-ffi asks for the older kind."""
    return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


class NumPy(Library):
    def inspect(self, name: str, value: Any) -> TensorArgument:
        if hasattr(value, "mask"):
            raise ArgumentError(f"argument `{name}` is a masked array", "pass `.filled(...)` of it")
        dtype = supported_dtype(name, value.dtype.name)
        strides = tuple(stride // dtype.itemsize for stride in value.strides)
        address = value.__array_interface__["data"][0]
        protection = "" if value.flags.writeable else "it is read-only"
        argument = TensorArgument(name, value, self, dtype, value.shape, strides, address, "cpu", protection)
        if not value.dtype.isnative or any(step % dtype.itemsize for step in (address, *value.strides)):
            return argument.copied("its bytes are swapped or not aligned to its dtype")
        return argument

    def copy(self, value: Any) -> Any:
        return value.astype(value.dtype.newbyteorder("="), order="C")

    def allocation(
        self, source: Source, like: TensorArgument, name: str, shape: str | None, dtype: DType
    ) -> str:
        return f"{source.name(np.empty)}({shape or f'{name}.shape'}, {source.name(dtype.numpy)})"

    def exported_as(self, dtype: DType) -> DType:
        return dtype if hasattr(np, dtype.name) else dtypes.UNSIGNED_OF_SIZE[dtype.itemsize]

    def export(self, source: Source, name: str, dtype: DType, *, written: bool) -> str:
        plain = self.exported_as(dtype)
        view = name if plain is dtype else f"{name}.view({source.name(plain.numpy)})"
        return (
            view
            if written
            else f"({view} if {name}.flags.writeable else {source.name(export_read_only)}({view}))"
        )

    def refusals(self, source: Source, tensors: dict[str, DType]) -> list[str]:
        disguised = ((name, dtype) for name, dtype in tensors.items() if self.exported_as(dtype) is not dtype)
        return [f"{name}.dtype != {source.name(dtype.numpy)}" for name, dtype in disguised]


NUMPY = NumPy()
