"""A tensor as plain facts, and what the runtime asks of the library that it comes from."""

from __future__ import annotations

import abc
import ctypes
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import DTypeError
from tilewright.ir import dtypes
from tilewright.ir.dtypes import DType
from tilewright.ir.operators import Array
from tilewright.runtime.source import Source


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
        strides = tuple(
            stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)
        )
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

    def abstract(self, name: str, value: Any) -> TensorArgument:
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

    def observers(self, source: Source, autocasts: bool) -> list[str]:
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


def supported_dtype(name: str, dtype: object) -> DType:
    if found := dtypes.find_dtype(dtype):
        return found
    raise DTypeError(
        f"argument `{name}` has the unsupported dtype {dtype}", f"use one of {', '.join(dtypes.DTYPES)}"
    )
