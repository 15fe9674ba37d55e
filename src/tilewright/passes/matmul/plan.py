"""Decides how matmuls of whole tensors run, before anything is tiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.elements import element
from tilewright.analysis.steps import view_of
from tilewright.ir import maps
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import ZERO, Expr, Shape, ceil_divide, product, unravel
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Cast, Matmul, Reindex, Store, Value, WholeMatmul
from tilewright.passes.matmul.operands import block_strides, max_block_width
from tilewright.passes.target_info import MatmulShape, TargetInfo


@dataclass(frozen=True)
class MatmulPlan:
    """For matmuls of one shape, whose results meet in one epilogue."""

    batch: Shape
    # With the batch axes along which only `a` varies, so that `b` is read once for all of them.
    row_axes: Shape
    columns: Expr
    # Of a tile.
    height: int
    width: int

    @property
    def tiles(self) -> Expr:
        down, across = ceil_divide(product(self.row_axes), self.height), ceil_divide(self.columns, self.width)
        return product(self.batch) * down * across


def plan_matmuls(matmuls: Sequence[Matmul], assumptions: Assumptions, target: TargetInfo) -> MatmulPlan:
    shape, first = matmuls[0].shape, matmuls[0]
    split = len(shape) - 2
    while split and all(_joins_rows(op, split - 1) for op in matmuls):
        split -= 1
    batch, row_axes = shape[:split], shape[split:-1]
    strides = b.strides[-2:] if (b := view_of(first.b)) else block_strides(first.b)
    sizes = MatmulShape(
        first.a.dtype, product(batch), product(row_axes), shape[-1], first.a.shape[-1], strides
    )
    height, width = target.matmul_tile(sizes, assumptions)
    if not all(view_of(op.b) for op in matmuls):
        width = min(width, max_block_width(target))
    return MatmulPlan(batch, row_axes, shape[-1], height, width)


def _joins_rows(op: Matmul, axis: int) -> bool:
    a, at = op.a.shape, maps.coordinates(op.b.shape)
    is_shared = b.strides[axis] == 0 if (b := view_of(op.b)) else at[axis].atom not in element(op.b, at).axes
    joined = (*a[:axis], product(a[axis:-1]), a[-1])
    return is_shared and bool(view_of(Reindex(op.a, maps.reshape(a, joined))))


def for_library(
    store: Store, plan: MatmulPlan, assumptions: Assumptions, target: TargetInfo
) -> WholeMatmul | None:
    """What to offer the target's library, if it takes the matmul and the epilogue is at most a cast."""
    op: Value = store.value.source if isinstance(store.value, Cast) else store.value
    if not isinstance(op, Matmul) or op.addend:
        return None
    batch, rows, k = product(plan.batch), product(plan.row_axes), op.a.shape[-1]
    plane, along, column = maps.coordinates(of_b := (batch, k, plan.columns))
    first_row = (*unravel(plane, plan.batch), *[ZERO] * (len(plan.row_axes) - 1))
    a = view_of(Reindex(op.a, maps.reshape(op.a.shape, (batch, rows, k))))
    b = view_of(Reindex(op.b, IndexMap(of_b, (*first_row, along, column))))
    out = view_of(
        Store(store.buffer, store.map.then(maps.reshape(op.shape, (batch, rows, plan.columns))), op)
    )
    if not (a and b and out) or out.buffer in (a.buffer, b.buffer):
        return None
    whole = WholeMatmul(a, b, out, op.dtype, op.tf32)
    return whole if target.library_takes(whole, assumptions) else None
