"""Offers large plain matmuls to cuBLASLt. Our own kernel runs where that is missing, or declines one."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_void_p
from functools import cache

from tilewright.backends.code import Code
from tilewright.backends.cuda import driver
from tilewright.errors import ToolchainError
from tilewright.ir import dtypes, ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import as_expr, product
from tilewright.ir.ops import Buffer, WholeMatmul

# A matmul of fewer multiplications is over before the library has chosen a kernel.
MIN_WORK = 1 << 26
# A thinner one is bound by memory, which our kernel streams.
MIN_SIDE = 17
# The library adds up float32 terms one after another, which is not accurate beyond this K.
MAX_FLOAT32_K = 1 << 15
# What its manual advises for Hopper, and room to align that.
WORKSPACE_BYTES = (32 << 20) + 256

# `cudaDataType`, and the `cublasComputeType_t` of each dtype of sums.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14}
_COMPUTE_TYPES = {"float32": 68, "float64": 70, "int32": 72}
_COMPUTE_TF32 = 77
# In the order of `tw_blas`.
_FUNCTIONS = (
    *("MatmulDescCreate", "MatmulDescSetAttribute", "MatmulDescDestroy"),
    *("MatrixLayoutCreate", "MatrixLayoutSetAttribute", "MatrixLayoutDestroy"),
    *("MatmulPreferenceCreate", "MatmulPreferenceSetAttribute", "MatmulPreferenceDestroy"),
    *("MatmulAlgoGetHeuristic", "Matmul"),
)


def takes(matmul: WholeMatmul, assumptions: Assumptions) -> bool:
    a, _, out = views = matmul[:3]
    dtype, k, at_most = a.buffer.dtype, a.shape[2], assumptions.at_most
    results = (matmul.sums, dtype) if dtype.itemsize == 2 else (matmul.sums,)
    if dtype.name not in _TYPES or dtype is dtypes.int32 or out.buffer.dtype not in results:
        return False
    return (
        all(1 in view.strides[1:] for view in views)
        and all(at_most(MIN_SIDE, side) for side in out.shape[1:])
        and at_most(MIN_WORK, product(out.shape) * k)
        and (dtype is not dtypes.float32 or matmul.tf32 or at_most(k, MAX_FLOAT32_K))
    )


def workspace(name: str) -> Buffer:
    return ops.local_buffer(f"{name}_blas", dtypes.uint8, (as_expr(WORKSPACE_BYTES),))


def initialiser(matmul: WholeMatmul, workspace: Buffer, code: Code) -> str:
    """Of a `tw_matmul`."""
    fields = []
    for view in matmul[:3]:
        dtype, place = view.buffer.dtype, f"&{view.buffer.name}[{code.index(view.start)}]"
        facts = (place, *map(code.index, (*view.shape, *view.strides)), _TYPES[dtype.name], dtype.itemsize)
        fields.append(f"{{{', '.join(map(str, facts))}}}")
    compute = _COMPUTE_TF32 if matmul.tf32 else _COMPUTE_TYPES[matmul.sums.name]
    fields += map(str, (compute, _TYPES[matmul.sums.name], workspace.name, WORKSPACE_BYTES))
    return f"{{{', '.join(fields)}}}"


class State(ctypes.Structure):
    """`tw_blas` of `blas.h`."""

    _fields_ = (("functions", c_void_p * len(_FUNCTIONS)), ("handle", c_void_p))


@cache
def library() -> ctypes.CDLL | None:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (ImportError, OSError, RuntimeError):  # the last is how the search says that it found nothing
        return None


def state(context: int) -> State | None:
    found = library()
    return _state(found, context) if found else None


@cache
def _state(found: ctypes.CDLL, context: int) -> State:
    """A handle belongs to one device."""
    handle = c_void_p()
    with driver.loading(c_void_p(context)):
        if status := found.cublasLtCreate(byref(handle)):
            raise ToolchainError(f"cublasLtCreate failed with status {status}")
    return State(tuple(ctypes.cast(found[f"cublasLt{name}"], c_void_p) for name in _FUNCTIONS), handle)
