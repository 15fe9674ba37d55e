"""Tensor maps of NumPy arrays, for the executor's bulk tensor copies."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_char_p, c_uint32, c_uint64, c_void_p

import numpy as np

from support.ptx.build import library_path

# `CUtensorMapDataType`. Any other dtype is copied as the unsigned integer of its size.
DATA_TYPES = (
    "uint8",
    "uint16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "float32",
    "float64",
    "bfloat16",
)
# `CUtensorMapSwizzle`, by the span in bytes.
SWIZZLES = (0, 32, 64, 128)
MAP_BYTES, MAP_ALIGNMENT = 128, 64


@functools.cache
def library() -> ctypes.CDLL:
    """It has `cuTensorMapEncodeTiled`, with the driver's signature."""
    loaded = ctypes.CDLL(str(library_path()))
    loaded.ptx_tensor_map_refusal.restype = c_char_p
    return loaded


def tensor_map(
    array: np.ndarray,
    box: Sequence[int],
    *,
    swizzle: int = 0,
    steps: Sequence[int] = (),
    fills_with_nan: bool = False,
) -> bytes:
    """`box` and `steps` are in NumPy's order of axes. Raises `ValueError` for a map that is refused."""
    if array.strides[-1] != array.itemsize:
        raise ValueError("the innermost axis must be contiguous")

    def innermost_first(kind: type, values: Sequence[int]) -> ctypes.Array:
        return (kind * len(values))(*reversed(values))

    name = array.dtype.name if array.dtype.name in DATA_TYPES else f"uint{8 * array.itemsize}"
    storage = ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGNMENT)
    result = ctypes.addressof(storage) + -ctypes.addressof(storage) % MAP_ALIGNMENT
    interleave = promotion = 0
    code = library().cuTensorMapEncodeTiled(
        c_void_p(result),
        DATA_TYPES.index(name),
        array.ndim,
        c_void_p(array.ctypes.data),
        innermost_first(c_uint64, array.shape),
        innermost_first(c_uint64, array.strides[:-1]),
        innermost_first(c_uint32, box),
        innermost_first(c_uint32, steps or [1] * array.ndim),
        interleave,
        SWIZZLES.index(swizzle),
        promotion,
        int(fills_with_nan),
    )
    if code:
        raise ValueError(library().ptx_tensor_map_refusal().decode())
    return ctypes.string_at(result, MAP_BYTES)
