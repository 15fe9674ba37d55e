"""A matmul's right operand that is computed a block at a time, in the tile that multiplies it.

Weights that are dequantised, widened or gathered are then read once, and are never stored whole.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

from tilewright.analysis.layouts import fastest_axis
from tilewright.analysis.steps import backward_slice, view_of
from tilewright.ir import maps, ops
from tilewright.ir.builder import Builder
from tilewright.ir.index import ONE, Expr, Index, Shape
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Load, Matmul, Op, OpaqueOp, Read, Reduce, Scatter, Space, Tiling, Value
from tilewright.passes.target_info import TargetInfo
from tilewright.passes.windows import windowed

# Each tile of rows computes it again, so it may cost no more than this (see `Operator.cost`).
MAX_COST = 14
# The sums of blocks are added one after another, which rounds too often in a deeper matmul.
MAX_DEPTH = 1 << 15
MIN_BLOCK_K = 64


def is_computed_in_tiles(matmul: Matmul, block: tuple[Op, ...], target: TargetInfo) -> bool:
    """Whether `b` is cheap work on memory that stays as it is, and no loop would repeat that work."""
    if not target.operand_block or view_of(matmul.b) or matmul.a.shape[-1].high > MAX_DEPTH:
        return False
    needed = backward_slice([matmul.b])
    if any(isinstance(op, Reduce | OpaqueOp | Scatter) for op in needed):
        return False
    loads = [op for op in needed if isinstance(op, Read)]
    later = [op for op in block if loads and op.serial > loads[0].serial]
    return (
        sum(op.operator.cost for op in needed if isinstance(op, ops.Apply) and op.shape) <= MAX_COST
        and set(block).issuperset(loads)
        and ops.read_buffers(loads).isdisjoint(ops.written_buffers(later))
    )


def block_strides(b: Value) -> Shape:
    """Along the depth and the columns. A block lies the same way as what it is computed from."""
    return (ONE, b.shape[-2]) if fastest_axis(b, dense=False) == len(b.shape) - 2 else (b.shape[-1], ONE)


def widest_block(target: TargetInfo) -> int:
    return _power_of_two_within(target.operand_block // MIN_BLOCK_K)


def by_blocks(
    builder: Builder,
    matmul: Matmul,
    rows_of_a: Callable[[Expr, Expr], IndexMap],
    plane: Index,
    columns: Tiling,
    target: TargetInfo,
    names: Iterator[str],
) -> Value:
    """A tile of the matmul. `rows_of_a` is given an extent and a start along the depth."""
    depth = Tiling(
        next(names), matmul.a.shape[-1], _power_of_two_within(target.operand_block // columns.tile)
    )
    iteration, sides = Builder(lambda: matmul.location), (depth.size, columns.size)
    flip = -1 if block_strides(matmul.b)[0] == 1 else 1
    along, column = maps.coordinates(sides[::flip])[::flip]
    window = IndexMap(sides[::flip], (*plane, depth.start + along, columns.start + column))
    scratch = ops.local_buffer(next(names), matmul.b.dtype, window.shape, Space.SCRATCH)
    iteration.store(scratch, windowed(iteration, matmul.b, window))
    b = iteration.add(Load(scratch, IndexMap(sides, maps.coordinates(sides)[::flip])))
    part = iteration.add(
        dataclasses.replace(matmul, a=iteration.reindex(matmul.a, rows_of_a(depth.size, depth.start)), b=b)
    )
    sums = ops.local_buffer(next(names), part.dtype, part.shape, Space.SCRATCH)
    iteration.store(sums, iteration.apply("add", iteration.load(sums), part))
    builder.store(sums, builder.constant(0, part.dtype))
    builder.add(ops.Loop(depth, tuple(iteration.ops), location=matmul.location))
    return builder.load(sums)


def _power_of_two_within(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)
