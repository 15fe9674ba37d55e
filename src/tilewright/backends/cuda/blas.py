"""Offers large plain matmuls to cuBLASLt. Our own kernel runs where that is missing, or declines one."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_void_p
from dataclasses import dataclass
from functools import cache

from tilewright.analysis.steps import View, view_of
from tilewright.backends.code import Code
from tilewright.backends.cuda import driver
from tilewright.errors import ToolchainError
from tilewright.ir import dtypes, ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.dtypes import DType
from tilewright.ir.index import ONE, ZERO, Expr, Shape, Unknown, as_expr, product
from tilewright.ir.ops import Buffer, Grid, Matmul, Space, Store, Tiling

# A matmul of fewer multiplications is over before the library has chosen a kernel.
MIN_WORK = 1 << 26
# A thinner one is bound by memory, which our kernel streams.
MIN_SIDE = 17
# The library adds up float32 terms one after another, which is not accurate beyond this depth.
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


@dataclass(frozen=True)
class PlainMatmul:
    """`out = a @ b`. The first axis of each view is the batch."""

    a: View
    b: View
    out: View
    sums: DType
    tf32: bool
    workspace: Buffer

    def initialiser(self, code: Code) -> str:
        """Of a `tw_matmul`."""
        fields = []
        for view in (self.a, self.b, self.out):
            dtype, place = view.buffer.dtype, f"&{view.buffer.name}[{code.index(view.start)}]"
            facts = (
                place,
                *map(code.index, (*view.shape, *view.strides)),
                _TYPES[dtype.name],
                dtype.itemsize,
            )
            fields.append(f"{{{', '.join(map(str, facts))}}}")
        compute = _COMPUTE_TF32 if self.tf32 else _COMPUTE_TYPES[self.sums.name]
        fields += map(str, (compute, _TYPES[self.sums.name], self.workspace.name, WORKSPACE_BYTES))
        return f"{{{', '.join(fields)}}}"


def large_plain_matmul(grid: Grid, name: str, assumptions: Assumptions) -> PlainMatmul | None:
    """What the tiles of a grid make up, if each only multiplies, converts and stores."""
    match [op for op in grid.body if ops.has_effect(op)]:
        case [Store(value=Matmul() as op) as first, Store() as last]:
            result = last.value.source if isinstance(last.value, ops.Cast) else last.value
        case _:
            return None
    a, b, out = view_of(op.a), view_of(op.b), view_of(last)
    if not (a and b and out) or view_of(result) != view_of(first) or first.buffer.space is not Space.SCRATCH:
        return None
    dtype = a.buffer.dtype
    results = (op.dtype, dtype) if dtype.itemsize == 2 else (op.dtype,)
    if dtype.name not in _TYPES or dtype is dtypes.int32 or out.buffer.dtype not in results:
        return None
    if op.addend or out.buffer in (a.buffer, b.buffer) or not (whole := _joined([a, b, out], grid.tilings)):
        return None
    a, b, out = whole
    at_most, depth = assumptions.at_most, a.shape[2]
    if not all(1 in view.strides[1:] and view.buffer.space is not Space.SCRATCH for view in whole):
        return None
    if not (
        all(at_most(MIN_SIDE, n) for n in out.shape[1:]) and at_most(MIN_WORK, product(out.shape) * depth)
    ):
        return None
    if dtype is dtypes.float32 and not op.tf32 and not at_most(depth, MAX_FLOAT32_K):
        return None
    workspace = ops.local_buffer(f"{name}_blas", dtypes.uint8, (as_expr(WORKSPACE_BYTES),))
    return PlainMatmul(a, b, out, op.dtype, op.tf32, workspace)


def _joined(tiles: list[View], tilings: tuple[Tiling, ...]) -> list[View] | None:
    """The views of `a`, `b` and the result over all tiles, if those lie edge to edge."""
    counters = {tiling.name: Unknown(tiling.name).expr for tiling in tilings}
    a, b, out = tiles
    (rows, columns), batch = out.shape, ONE
    batch_strides: Shape = (ZERO,) * 3
    for tiling in reversed(tilings):
        counter = Unknown(tiling.name)
        slopes = [view.start.substitute(counters).slope(counter) for view in tiles]
        steps = tuple(slope for slope in slopes if slope is not None)
        tile = tiling.tile
        if (
            rows == tiling.size
            and steps == (a.strides[0] * tile, ZERO, out.strides[0] * tile)
            and rows == out.shape[0]
        ):
            rows = tiling.extent
        elif (
            columns == tiling.size
            and steps == (ZERO, b.strides[1] * tile, out.strides[1] * tile)
            and columns == out.shape[1]
        ):
            columns = tiling.extent
        elif (
            tile == 1 and len(steps) == 3 and (batch == 1 or steps == tuple(s * batch for s in batch_strides))
        ):
            batch_strides, batch = steps if batch == 1 else batch_strides, batch * tiling.extent
        else:
            return None
    origin, depth = dict.fromkeys(counters, ZERO), a.shape[1]
    whole = [
        View(view.buffer, view.start.substitute(origin), (batch, *shape), (stride, *view.strides))
        for view, shape, stride in zip(
            tiles, [(rows, depth), (depth, columns), (rows, columns)], batch_strides, strict=True
        )
    ]
    exprs: list[Expr] = [expr for view in whole for expr in (*view.shape, *view.strides)]
    return None if any(unknown.name in counters for expr in exprs for unknown in expr.unknowns) else whole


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
