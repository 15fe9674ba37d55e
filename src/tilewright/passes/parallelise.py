"""Decides how each sequential loop outside the grids runs.

One whose iterations are independent becomes a grid. One that only does small things becomes a single kernel.
Any other stays on the host, where each of its operations is a parallel kernel.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.ir import ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import ONE, ZERO, Expr, maximum, product
from tilewright.ir.ops import Buffer, Grid, If, Loop, Op, Space
from tilewright.ir.rewrite import rewrite, with_blocks
from tilewright.ir.steps import breaks
from tilewright.passes import dependences
from tilewright.passes.limits import Limits
from tilewright.passes.simplify import fold_branches

# A product does this many multiplications in the time that other operations take for an element.
PRODUCT_SPEED = 32


def parallelise(
    body: tuple[Op, ...], assumptions: Assumptions, limits: Limits, names: Iterator[str]
) -> tuple[Op, ...]:
    return tuple(_Paralleliser(assumptions, limits, names).block(body, set()))


@dataclass
class _Paralleliser:
    assumptions: Assumptions
    limits: Limits
    names: Iterator[str]

    def block(self, block: tuple[Op, ...], live: set[Buffer]) -> Iterator[Op]:
        """`live` has the local buffers whose contents matter after the block."""
        for number, op in enumerate(block):
            if not isinstance(op, Loop | If):
                yield op
                continue
            after = live | self._exposed(block[number + 1 :])
            if isinstance(op, Loop):
                yield from self._loop(op, after)
            else:
                yield with_blocks(op, lambda side: self.block(side, after))  # noqa: B023

    def _exposed(self, block: tuple[Op, ...]) -> set[Buffer]:
        return dependences.read_before_written(block, self.assumptions)

    def _loop(self, loop: Loop, live: set[Buffer]) -> Iterator[Op]:
        private = self._private_buffers(loop, live)
        if private is None and dependences.treats_first_apart(loop) and not _is_ordered(loop):
            rest = with_blocks(dependences.later_iterations(loop), fold_branches)
            if self._private_buffers(rest, live) is not None:
                tiling = dataclasses.replace(rest.tiling, extent=maximum(rest.tiling.extent, ZERO))
                peeled = (*dependences.first_iteration(loop), dataclasses.replace(rest, tiling=tiling))
                yield If(loop.tiling.count - 1, tuple(self.block(fold_branches(peeled), live)))
                return
        is_small = self._is_within(loop, self.limits.largest_tile // 4)
        grid, count = (None, ZERO) if private is None else self._as_grid(loop, private, live)
        if grid and self._has_enough_tiles(loop, count, is_small):
            yield grid
            return
        nested = with_blocks(loop, lambda body: self.block(body, live | self._exposed(loop.body)))
        if not is_small or any(isinstance(op, Grid) and op.tilings for op in ops.walk(nested.body)):
            yield nested
        else:
            yield grid or Grid((), (loop,), location=loop.location)

    def _private_buffers(self, loop: Loop, live: set[Buffer]) -> list[Buffer] | None:
        """The buffers that each iteration needs a copy of to run in parallel, or `None` if it cannot."""
        if _is_ordered(loop):
            return None
        written, shared = ops.written_buffers(loop.body), live | self._exposed(loop.body)
        outer = [b for b in ops.buffers(loop.body) if b in written and b.space is not Space.SCRATCH]
        private = [buffer for buffer in outer if buffer.is_local and buffer not in shared]
        promised = {b for b in outer if loop.is_independent and (b in live or not b.is_local)}
        independent = all(
            b in private or b in promised or dependences.iterations_are_disjoint(loop, b) for b in outer
        )
        return private if independent else None

    def _has_enough_tiles(self, loop: Loop, count: Expr, is_small: bool) -> bool:
        """If the count cannot be known, one turn must not be left to do what could occupy every core."""
        limits, at_most = self.limits, self.assumptions.at_most
        if is_small:
            return not at_most(count, limits.busy_tiles - 1)
        if at_most(limits.many_tiles, count):
            return True
        return not at_most(count, limits.many_tiles - 1) and self._is_within(loop, 4 * limits.largest_tile)

    def _is_within(self, loop: Loop, most: int) -> bool:
        """Whether none of its operations has more elements than that."""
        sizes = {
            product(op.map.shape) for op in ops.walk(loop.body) if isinstance(op, ops.Store | ops.Scatter)
        }
        for op in ops.walk(loop.body):
            if isinstance(op, ops.Matmul):
                sizes |= {product(op.shape) * op.a.shape[-1] // PRODUCT_SPEED, product(op.b.shape)}
            elif isinstance(op, ops.Reduce | ops.Routine):
                sizes.add(product(op.operands[0].shape))
        return all(self.assumptions.at_most(size, most) for size in sorted(sizes, key=repr))

    def _as_grid(self, loop: Loop, private: list[Buffer], live: set[Buffer]) -> tuple[Grid, Expr]:
        """With the loops and grids that are all that it does. Also gives the number of tiles in all."""
        body, count = loop.body, loop.tiling.count
        effects = [op for op in body if ops.has_effect(op) and not isinstance(op, ops.Bind | ops.Check)]
        match effects:
            case [Loop() as only]:
                live = live | self._exposed(body)
                if (own := self._private_buffers(only, live)) is not None:
                    grid, more = self._as_grid(only, own, live)
                    body = tuple(grid if op is only else op for op in body)
                    count *= more if more.is_fixed else ONE
            case [Grid(tilings=tilings)]:
                count *= product(tiling.count for tiling in tilings if tiling.count.is_fixed)
        copies = {b: ops.local_buffer(next(self.names), b.dtype, b.shape, Space.SCRATCH) for b in private}
        body = rewrite(body, change=lambda item: copies.get(item, item) if isinstance(item, Buffer) else item)
        return Grid((loop.tiling,), body, location=loop.location), count


def _is_ordered(loop: Loop) -> bool:
    """Whether it prints, or may end early."""
    return breaks(loop.body) or any(isinstance(op, ops.Print) for op in ops.walk(loop.body))
