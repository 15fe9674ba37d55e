"""Any other library's tensors, and memory that no library owns, by way of DLPack."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import tvm_ffi

from tilewright.errors import ArgumentError
from tilewright.ir import dtypes
from tilewright.ir.dtypes import DType
from tilewright.ir.operators import Array
from tilewright.runtime.source import Source
from tilewright.runtime.tensors.library import Library, TensorArgument, supported_dtype
from tilewright.runtime.tensors.numpy_arrays import NUMPY, export_read_only

DLPACK_DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}


def export_any(value: Any) -> Any:
    try:
        return export_read_only(value)
    except TypeError:  # a producer from before DLPack 1.0
        return tvm_ffi.from_dlpack(value.__dlpack__())


def _namespace(value: Any) -> Any:
    """The module that makes tensors of this kind, if there is one."""
    if hasattr(value, "__array_namespace__"):
        return value.__array_namespace__()
    package = sys.modules.get(type(value).__module__.partition(".")[0])
    return package if hasattr(package, "from_dlpack") else None


def _allocate_like(value: Any, shape: tuple[int, ...], dtype: DType) -> Any:
    module = _namespace(value)
    if not hasattr(module, "empty"):
        raise ArgumentError(
            f"cannot allocate GPU memory for a {type(value).__name__}", "pass PyTorch tensors"
        )
    device = {"device": value.device} if hasattr(value, "__array_namespace__") else {}
    return module.empty(shape, dtype=getattr(module, dtype.name), **device)


class DLPack(Library):
    """Anything else. Results are made by its `from_dlpack`; without one they are NumPy arrays."""

    def inspect(self, name: str, value: Any) -> TensorArgument:
        try:
            tensor = export_any(value)
        except Exception as error:
            raise ArgumentError(f"argument `{name}` cannot be exported through DLPack: {error}") from error
        kind = DLPACK_DEVICES.get(tensor.device.dlpack_device_type())
        if kind is None:
            raise ArgumentError(
                f"argument `{name}` is on the device {tensor.device}", "move it to the CPU or a GPU"
            )
        device = kind if kind == "cpu" else f"cuda:{tensor.device.index}"
        dtype, address = supported_dtype(name, str(tensor.dtype)), tensor.data_ptr()
        try:
            value.__dlpack__()
            protection = (
                "" if hasattr(type(value), "__setitem__") or not _namespace(value) else "it is immutable"
            )
        except BufferError:
            protection = "it is read-only"
        if address % dtype.itemsize:
            raise ArgumentError(f"argument `{name}` is not aligned to its dtype", "pass a copy of it")
        return TensorArgument(
            name, value, self, dtype, tensor.shape, tensor.strides, address, device, protection
        )

    def copy(self, value: Any) -> Any:
        argument = self.inspect("", value)
        if argument.device == "cpu":
            return Exporter(argument.as_numpy().copy())
        return _namespace(value).asarray(value, copy=True)

    def allocator(self, like: TensorArgument) -> Library:
        return NUMPY if like.device == "cpu" else self

    def allocation(
        self, source: Source, like: TensorArgument, name: str, shape: str | None, dtype: DType
    ) -> str:
        shape = shape or self.shape(source, name)
        if like.device == "cpu":
            return NUMPY.allocation(source, like, name, shape, dtype)
        return f"{source.name(_allocate_like)}({name}, {shape}, {source.name(dtype)})"

    def export(self, source: Source, name: str, dtype: DType, *, written: bool) -> str:
        # The older protocol refuses read-only memory, which is just right for an output.
        return name if written else f"{source.name(export_any)}({name})"

    def dispatch_key(self, name: str) -> str:
        return "None"

    def shape(self, source: Source, name: str) -> str:
        return f"{source.name(export_any)}({name}).shape"

    def returned(self, source: Source, like: TensorArgument, name: str, result: str) -> str:
        module = _namespace(like.value)
        if like.device != "cpu" or module is None:
            return result
        return f"{source.name(module.from_dlpack)}({source.name(Exporter)}({result}))"


def tensor_address(capsule: Any) -> int:
    """Of the `DLManagedTensor` in a capsule that has not been consumed."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


class Exporter:
    """A NumPy array through DLPack, even if its dtype is one of `ml_dtypes`, which NumPy will not export."""

    # Of a `DLManagedTensor`: its data pointer, device and rank come first.
    DEVICE_OFFSET, DTYPE_CODE_OFFSET = 8, 20

    def __init__(self, array: Array, device: tuple[int, int] = (1, 0)) -> None:
        self.array, self.device = array, device

    def __dlpack__(self, **options: Any) -> Any:
        dtype = dtypes.as_dtype(self.array.dtype)
        capsule = self.array.view(NUMPY.exported_as(dtype).numpy).__dlpack__()
        tensor = tensor_address(capsule)
        ctypes.c_uint8.from_address(tensor + self.DTYPE_CODE_OFFSET).value = dtype.dlpack_code
        (ctypes.c_int * 2).from_address(tensor + self.DEVICE_OFFSET)[:] = list(self.device)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device


def exported_memory(tensor: TensorArgument, device: tuple[int, int]) -> Any:
    """What an entry point takes, for memory that no library owns. The host does not touch it."""
    return tvm_ffi.from_dlpack(Exporter(tensor.as_numpy(), device).__dlpack__())


def shape_of(exported: Any) -> tuple[int, ...]:
    """Of a tensor as an entry point is given it."""
    return tuple(exported.shape if hasattr(exported, "shape") else export_any(exported).shape)


DLPACK = DLPack()
