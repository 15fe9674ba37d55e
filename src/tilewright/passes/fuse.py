"""Fusion: from ops on whole tensors to as few grids over tiles as will run well."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

from tilewright.ir import maps
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.builder import Builder
from tilewright.ir.ops import Load, Op, Store, Value, local_buffer
from tilewright.ir.rewrite import rewrite
from tilewright.passes.grouping import Grouper, MustStore
from tilewright.passes.limits import Limits
from tilewright.passes.roots import roots_of
from tilewright.passes.tiling import tile


def fuse(body: tuple[Op, ...], assumptions: Assumptions, limits: Limits) -> tuple[Op, ...]:
    """Everything is computed where it is used, until grouping names values for which that cannot work."""
    grouper = Grouper(assumptions, limits)
    names = (f"temporary{number}" for number in itertools.count())
    while True:
        stores = (op for op in body if isinstance(op, Store))
        roots = [root for store in stores for root in roots_of(store, assumptions, limits)]
        try:
            return tuple(tile(kernel, assumptions, limits) for kernel in grouper.group(roots))
        except MustStore as demand:
            body = _through_memory(body, set(demand.values), names)


def _through_memory(body: tuple[Op, ...], values: Collection[Value], names: Iterator[str]) -> tuple[Op, ...]:
    """Store each of `values` in the workspace where it is defined, and have its users load it."""
    originals = iter(body)

    def rule(builder: Builder, op: Op) -> Op:
        builder.add(op)
        if next(originals) not in values:
            return op
        assert isinstance(op, Value)
        shape = op.shape
        buffer = local_buffer(next(names), op.dtype, shape)
        builder.add(Store(buffer, maps.identity(shape), op))
        return builder.add(Load(buffer, maps.identity(shape)))

    return rewrite(body, rule)
