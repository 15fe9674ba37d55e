"""The kinds of tensor that a call accepts: how each is inspected, passed to native code and allocated."""

from __future__ import annotations

import abc
import ctypes
import dataclasses
import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi

from tilewright.errors import ArgumentError, DTypeError
from tilewright.ir import dtypes
from tilewright.ir.dtypes import DType
from tilewright.ir.operators import Array
from tilewright.runtime.source import Source

DLPACK_DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}


@dataclass(frozen=True)
class TensorArgument:
    name: str
    value: Any
    library: Library
    dtype: DType
    shape: tuple[int, ...]
    # In elements.
    strides: tuple[int, ...]
    address: int
    # "cpu" or "cuda:N".
    device: str
    # Why a kernel may not write to it, if so.
    protection: str = ""

    @property
    def view(self) -> tuple[Any, ...]:
        """Equal for two arguments that are the same elements in the same order."""
        strides = tuple(stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self.address, self.dtype.name, self.shape, strides

    @property
    def span(self) -> tuple[int, int]:
        """The addresses at which its memory starts and ends."""
        if 0 in self.shape:
            return self.address, self.address
        pairs = zip(self.shape, self.strides, strict=True)
        reach = [stride * (size - 1) * self.dtype.itemsize for size, stride in pairs]
        start = self.address + sum(step for step in reach if step < 0)
        return start, start + sum(map(abs, reach)) + self.dtype.itemsize

    def as_numpy(self) -> Array:
        """The same host memory."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.numpy)
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        start, end = self.span
        memory: Any = ctypes.c_char * (end - start)
        return np.ndarray(
            self.shape, self.dtype.numpy, memory.from_address(start), self.address - start, strides
        )

    def copied(self, protection: str) -> TensorArgument:
        copy = self.library.inspect(self.name, self.library.copy(self.value))
        return dataclasses.replace(copy, protection=protection)


class Library(abc.ABC):
    """Methods that take a `Source` write the Python that a warm call runs; `name` is a variable in it."""

    @abc.abstractmethod
    def inspect(self, name: str, value: Any) -> TensorArgument:
        """Raises if native code cannot use the tensor, and copies one that it cannot read as it is."""

    def outline(self, name: str, value: Any) -> TensorArgument:
        """Like `inspect`, for a kernel that will not run, so that the tensor need have no memory."""
        return self.inspect(name, value)

    @abc.abstractmethod
    def copy(self, value: Any) -> Any: ...

    @abc.abstractmethod
    def allocation(
        self, source: Source, like: TensorArgument, name: str, shape: str | None, dtype: DType
    ) -> str:
        """A new contiguous tensor; with no `shape`, one just like `name`, which is contiguous."""

    def exported_as(self, dtype: DType) -> DType:
        return dtype

    def export(self, source: Source, name: str, dtype: DType, *, written: bool) -> str:
        return name

    def refusals(self, source: Source, tensors: dict[str, DType]) -> list[str]:
        """Conditions, out of native code's sight, under which a warm call may not go ahead."""
        return []

    def recorders(self, source: Source, tensors: Iterable[str]) -> list[str]:
        """Conditions under which the library has to record the call, or else lose a gradient."""
        return []

    def observers(self, source: Source, has_product: bool) -> list[str]:
        """Other conditions under which the library wants to see the call."""
        return []

    def dispatch_key(self, name: str) -> str:
        """Cheap facts that tell most variants apart. It may raise."""
        return f"{name}.dtype, {name}.shape[-1]"

    def after_writing(self, source: Source, names: list[str]) -> list[str]:
        return []

    def shape(self, source: Source, name: str) -> str:
        return f"{name}.shape"

    def returned(self, source: Source, like: TensorArgument, name: str, result: str) -> str:
        return result

    def allocator(self, like: TensorArgument) -> Library:
        """The library whose tensors `allocation` makes."""
        return self


def _dtype(name: str, dtype: object) -> DType:
    if found := dtypes.find_dtype(dtype):
        return found
    raise DTypeError(
        f"argument `{name}` has the unsupported dtype {dtype}", f"use one of {', '.join(dtypes.DTYPES)}"
    )


def _export_read_only(array: Any) -> Any:
    """Only newer DLPack can mark memory as read-only, and tvm-ffi asks for the older kind."""
    return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


class NumPy(Library):
    def inspect(self, name: str, value: Any) -> TensorArgument:
        if hasattr(value, "mask"):
            raise ArgumentError(f"argument `{name}` is a masked array", "pass `.filled(...)` of it")
        dtype = _dtype(name, value.dtype.name)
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
            else f"({view} if {name}.flags.writeable else {source.name(_export_read_only)}({view}))"
        )

    def refusals(self, source: Source, tensors: dict[str, DType]) -> list[str]:
        disguised = ((name, dtype) for name, dtype in tensors.items() if self.exported_as(dtype) is not dtype)
        return [f"{name}.dtype != {source.name(dtype.numpy)}" for name, dtype in disguised]


class PyTorch(Library):
    @property
    def torch(self) -> Any:
        return sys.modules["torch"]

    def inspect(self, name: str, value: Any) -> TensorArgument:
        torch = self.torch
        if value.device.type not in ("cpu", "cuda"):
            raise ArgumentError(
                f"argument `{name}` is on the device {value.device}", "move it to the CPU or a GPU"
            )
        if torch._C._is_tracing():
            raise ArgumentError("`torch.jit.trace` cannot record a kernel, and would replay it as nothing")
        if (
            self.is_wrapper(value)
            or value.layout != torch.strided
            or value.is_nested
            or (value.numel() and not value.data_ptr())
        ):
            raise ArgumentError(f"argument `{name}` is not a plain dense tensor with memory of its own")
        if value.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"argument `{name}` needs a gradient, and this kernel has none",
                f"call under `torch.no_grad()`, or pass `{name}.detach()`",
            )
        if torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
            raise ArgumentError(f"argument `{name}` carries a tangent, and this kernel has no gradient")
        dtype = _dtype(name, value.dtype)
        shape, device = tuple(value.shape), str(value.device) if value.is_cuda else "cpu"
        argument = TensorArgument(name, value, self, dtype, shape, value.stride(), value.data_ptr(), device)
        if value.is_neg() or argument.address % dtype.itemsize:
            return argument.copied("it is a negated view, or not aligned to its dtype")
        return argument

    def is_wrapper(self, value: Any) -> bool:
        torch = self.torch
        is_subclass = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        return bool(is_subclass or torch._C._functorch.is_functorch_wrapped_tensor(value))

    def outline(self, name: str, value: Any) -> TensorArgument:
        if not (value.is_meta or isinstance(value, self.torch._subclasses.FakeTensor)):
            return self.inspect(name, value.detach())
        dtype, device = _dtype(name, value.dtype), str(value.device) if value.is_cuda else "cpu"
        shape, strides = tuple(map(int, value.shape)), tuple(map(int, value.stride()))
        # Each storage is taken to be well aligned, and far from the others.
        address = (value.untyped_storage()._cdata << 64) + int(value.storage_offset()) * dtype.itemsize
        return TensorArgument(name, value, self, dtype, shape, strides, address, device)

    def contiguous(self, name: str, shape: tuple[int, ...], dtype: Any, place: int) -> TensorArgument:
        """With no memory, and sharing none with those at other places."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return TensorArgument(name, None, self, _dtype(name, dtype), shape, strides, place << 64, "cpu")

    def copy(self, value: Any) -> Any:
        return value.detach().clone(memory_format=self.torch.contiguous_format)

    def allocation(
        self, source: Source, like: TensorArgument, name: str, shape: str | None, dtype: DType
    ) -> str:
        if shape is None:
            return f"{source.name(self.torch.empty_like)}({name})"
        return f"{name}.new_empty({shape}, dtype={source.name(getattr(self.torch, dtype.name))})"

    def refusals(self, source: Source, tensors: dict[str, DType]) -> list[str]:
        return [_any_of("{}.is_neg()", tensors), f"{source.name(self.torch._C._is_tracing)}()"]

    def recorders(self, source: Source, tensors: Iterable[str]) -> list[str]:
        forward_ad = source.name(self.torch.autograd.forward_ad)
        has_tangent = _any_of(forward_ad + ".unpack_dual({}).tangent is not None", tensors)
        return [
            f"({_any_of('{}.requires_grad', tensors)} and {source.name(self.torch.is_grad_enabled)}())",
            f"({forward_ad}._current_level >= 0 and {has_tangent})",
        ]

    def observers(self, source: Source, has_product: bool) -> list[str]:
        # The flag costs less than asking for this thread's modes, and covers those of `torch.export` too.
        modes = f"{source.name(self.torch.utils._python_dispatch)}._is_in_torch_dispatch_mode"
        return [modes, *[f"{source.name(self.torch._C._is_any_autocast_enabled)}()"] * has_product]

    def is_watched(self, tensors: list[Any]) -> bool:
        """The conditions of `recorders` and `observers`, and tensors that native code cannot be given."""
        torch = self.torch
        return bool(
            (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
            or torch.autograd.forward_ad._current_level >= 0
            or torch.utils._python_dispatch._is_in_torch_dispatch_mode
            or torch._C._is_any_autocast_enabled()
            or any(tensor.is_meta or self.is_wrapper(tensor) for tensor in tensors)
        )

    def after_writing(self, source: Source, names: list[str]) -> list[str]:
        return [f"{source.name(self.torch._C._increment_version)}(({', '.join(names)},))"]


def _any_of(condition: str, names: Iterable[str]) -> str:
    return f"({' or '.join(condition.format(name) for name in names)})"


def _export_any(value: Any) -> Any:
    try:
        return _export_read_only(value)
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
            tensor = _export_any(value)
        except Exception as error:
            raise ArgumentError(f"argument `{name}` cannot be exported through DLPack: {error}") from error
        kind = DLPACK_DEVICES.get(tensor.device.dlpack_device_type())
        if kind is None:
            raise ArgumentError(
                f"argument `{name}` is on the device {tensor.device}", "move it to the CPU or a GPU"
            )
        device = kind if kind == "cpu" else f"cuda:{tensor.device.index}"
        dtype, address = _dtype(name, str(tensor.dtype)), tensor.data_ptr()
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
            return _Exporter(argument.as_numpy().copy())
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
        return name if written else f"{source.name(_export_any)}({name})"

    def dispatch_key(self, name: str) -> str:
        return "None"

    def shape(self, source: Source, name: str) -> str:
        return f"{source.name(_export_any)}({name}).shape"

    def returned(self, source: Source, like: TensorArgument, name: str, result: str) -> str:
        module = _namespace(like.value)
        if like.device != "cpu" or module is None:
            return result
        return f"{source.name(module.from_dlpack)}({source.name(_Exporter)}({result}))"


def _tensor_address(capsule: Any) -> int:
    """Of the `DLManagedTensor` in a capsule that has not been consumed."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


class _Exporter:
    """A NumPy array through DLPack, even if its dtype is one of `ml_dtypes`, which NumPy will not export."""

    # Of a `DLManagedTensor`: its data pointer, device and rank come first.
    DEVICE_OFFSET, DTYPE_CODE_OFFSET = 8, 20

    def __init__(self, array: Array, device: tuple[int, int] = (1, 0)) -> None:
        self.array, self.device = array, device

    def __dlpack__(self, **options: Any) -> Any:
        dtype = dtypes.as_dtype(self.array.dtype)
        capsule = self.array.view(NUMPY.exported_as(dtype).numpy).__dlpack__()
        tensor = _tensor_address(capsule)
        ctypes.c_uint8.from_address(tensor + self.DTYPE_CODE_OFFSET).value = dtype.dlpack_code
        (ctypes.c_int * 2).from_address(tensor + self.DEVICE_OFFSET)[:] = list(self.device)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device


def exported_memory(tensor: TensorArgument, device: tuple[int, int]) -> Any:
    """What an entry point takes, for memory that no library owns. The host does not touch it."""
    return tvm_ffi.from_dlpack(_Exporter(tensor.as_numpy(), device).__dlpack__())


NUMPY, PYTORCH, DLPACK = NumPy(), PyTorch(), DLPack()


def library_of(value: object) -> Library | None:
    if isinstance(value, np.ndarray):
        return NUMPY
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return PYTORCH
    return DLPACK if hasattr(type(value), "__dlpack__") else None


def shape_of(exported: Any) -> tuple[int, ...]:
    """Of a tensor as an entry point is given it."""
    return tuple(exported.shape if hasattr(exported, "shape") else _export_any(exported).shape)


def symbolic_type(value: object) -> type | None:
    """For a number that one of PyTorch's tracers keeps symbolic, the type that it stands for."""
    torch = sys.modules.get("torch")
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool} if torch else {}
    return kinds.get(type(value))


def is_watched(values: Iterable[Any]) -> bool:
    tensors = [value for value in values if library_of(value) is PYTORCH]
    return bool(tensors) and PYTORCH.is_watched(tensors)
