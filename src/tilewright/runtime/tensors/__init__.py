"""The kinds of tensor that a call accepts: how each is inspected, passed to native code and allocated."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilewright.runtime.tensors.dlpack import DLPACK, exported_memory, shape_of
from tilewright.runtime.tensors.library import Library, TensorArgument
from tilewright.runtime.tensors.numpy_arrays import NUMPY
from tilewright.runtime.tensors.pytorch import PYTORCH, symbolic_type

__all__ = [
    "NUMPY",
    "PYTORCH",
    "Library",
    "TensorArgument",
    "exported_memory",
    "is_watched",
    "library_of",
    "shape_of",
    "symbolic_type",
]


def library_of(value: object) -> Library | None:
    if isinstance(value, np.ndarray):
        return NUMPY
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return PYTORCH
    return DLPACK if hasattr(type(value), "__dlpack__") else None


def is_watched(values: Iterable[Any]) -> bool:
    tensors = [value for value in values if library_of(value) is PYTORCH]
    return bool(tensors) and PYTORCH.is_watched(tensors)
