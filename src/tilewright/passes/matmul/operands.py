"""A product's right operand that is computed a block at a time, in the tile that multiplies it.

Weights that are dequantised, widened or gathered are then read once, and are never stored whole.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

from tilewright.analysis.layouts import fastest_axis
from tilewright.analysis.steps import cone, view_of
from tilewright.ir import maps, ops
from tilewright.ir.builder import Builder
from tilewright.ir.index import ONE, Expr, Index, Shape
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Load, Matmul, Op, Reduce, Routine, Scatter, Space, Tiling, Value
from tilewright.passes.target_info import Limits
from tilewright.passes.windows import windowed

# Each tile of rows computes it again, so it may cost no more than this (see `Operator.cost`).
MOST_COST = 14
# The sums of blocks are added one after another, which rounds too often in a deeper product.
MOST_DEPTH = 1 << 15
SHALLOWEST_BLOCK = 64


def is_computed_in_tiles(product: Matmul, block: tuple[Op, ...], limits: Limits) -> bool:
    """Whether `b` is cheap work on memory that stays as it is, and no loop would repeat that work."""
    if not limits.operand_block or view_of(product.b) or product.a.shape[-1].high > MOST_DEPTH:
        return False
    needed = cone([product.b])
    if any(isinstance(op, Reduce | Routine | Scatter) for op in needed):
        return False
    loads = [op for op in needed if isinstance(op, Load)]
    later = [op for op in block if loads and op.serial > loads[0].serial]
    return (
        sum(op.operator.cost for op in needed if isinstance(op, ops.Apply) and op.shape) <= MOST_COST
        and set(block).issuperset(loads)
        and ops.read_buffers(loads).isdisjoint(ops.written_buffers(later))
    )


def block_strides(b: Value) -> Shape:
    """Along the depth and the columns. A block lies the same way as what it is computed from."""
    return (ONE, b.shape[-2]) if fastest_axis(b, dense=False) == len(b.shape) - 2 else (b.shape[-1], ONE)


def widest_block(limits: Limits) -> int:
    return _power_of_two_within(limits.operand_block // SHALLOWEST_BLOCK)


def by_blocks(
    builder: Builder,
    product: Matmul,
    rows_of_a: Callable[[Expr, Expr], IndexMap],
    plane: Index,
    columns: Tiling,
    limits: Limits,
    names: Iterator[str],
) -> Value:
    """A tile of the product. `rows_of_a` is given an extent and a start along the depth."""
    depth = Tiling(
        next(names), product.a.shape[-1], _power_of_two_within(limits.operand_block // columns.tile)
    )
    turn, sides = Builder(lambda: product.location), (depth.size, columns.size)
    flip = -1 if block_strides(product.b)[0] == 1 else 1
    along, column = maps.coordinates(sides[::flip])[::flip]
    window = IndexMap(sides[::flip], (*plane, depth.start + along, columns.start + column))
    room = ops.local_buffer(next(names), product.b.dtype, window.shape, Space.SCRATCH)
    turn.store(room, windowed(turn, product.b, window))
    b = turn.add(Load(room, IndexMap(sides, maps.coordinates(sides)[::flip])))
    part = turn.add(
        dataclasses.replace(product, a=turn.reindex(product.a, rows_of_a(depth.size, depth.start)), b=b)
    )
    sums = ops.local_buffer(next(names), part.dtype, part.shape, Space.SCRATCH)
    turn.store(sums, turn.apply("add", turn.load(sums), part))
    builder.store(sums, builder.constant(0, part.dtype))
    builder.add(ops.Loop(depth, tuple(turn.ops), location=product.location))
    return builder.load(sums)


def _power_of_two_within(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)
