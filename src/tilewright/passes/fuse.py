"""Fusion: from ops on whole tensors to as few grids over tiles as will run well."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilewright.ir.assumptions import Assumptions
from tilewright.ir.ops import Grid, Op, Store
from tilewright.ir.rewrite import rewrite, with_blocks
from tilewright.ir.steps import cone, is_plain_store, steps
from tilewright.passes.grouping import Grouper, MustStore
from tilewright.passes.limits import Limits
from tilewright.passes.memory import through_memory
from tilewright.passes.roots import roots_of
from tilewright.passes.tiling import tile


def fuse(
    body: tuple[Op, ...], assumptions: Assumptions, limits: Limits, names: Iterator[str]
) -> tuple[Op, ...]:
    """Make grids of the stores that are outside every grid. The program must be isolated."""

    def block(ops: Iterable[Op]) -> Iterator[Op]:
        for step in steps(ops):
            if is_plain_store(step[0]):
                yield from _grids(tuple(cone(step)), assumptions, limits, names)
            else:
                yield from (
                    op if isinstance(op, Grid) else with_blocks(op, block) for op in rewrite(cone(step))
                )

    return tuple(block(body))


def _grids(
    body: tuple[Op, ...], assumptions: Assumptions, limits: Limits, names: Iterator[str]
) -> list[Grid]:
    """Everything is computed where it is used, until grouping names values for which that cannot work."""
    grouper = Grouper(assumptions, limits)
    while True:
        stores = (op for op in body if isinstance(op, Store))
        roots = [root for store in stores for root in roots_of(store, assumptions, limits)]
        try:
            return [tile(kernel, assumptions, limits) for kernel in grouper.group(roots)]
        except MustStore as demand:
            body = through_memory(body, set(demand.values), names)
