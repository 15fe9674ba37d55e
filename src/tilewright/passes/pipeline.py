"""The order of the passes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilewright.analysis.steps import is_plain_store
from tilewright.ir import ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.ops import Op
from tilewright.ir.verifier import verify
from tilewright.passes.assertions import as_assertions, checks_into_kernels
from tilewright.passes.fusion.fuse import fuse
from tilewright.passes.isolate import isolate
from tilewright.passes.loops.grids import flatten_grids, sink_bindings
from tilewright.passes.loops.parallelise import parallelise
from tilewright.passes.matmul.masks import skip_masked_matmuls
from tilewright.passes.memory import forward_stores
from tilewright.passes.opaque_ops import tile_opaque_ops
from tilewright.passes.order_reductions import order_reductions
from tilewright.passes.simplify.dead_stores import drop_overwritten
from tilewright.passes.simplify.guards import drop_guards
from tilewright.passes.simplify.local import simplify
from tilewright.passes.target_info import TargetInfo


def stages(body: tuple[Op, ...], assumptions: Assumptions, target: TargetInfo) -> Iterator[tuple[Op, ...]]:
    """The program after each pass; every one of them means the same."""
    names = (f"temporary{number}" for number in itertools.count())
    # First, so that a value written twice is one value when later passes count its users.
    yield (body := simplify(forward_stores(drop_guards(body) if target.is_host else as_assertions(body))))
    # Before fusion, so that how a sum rounds cannot depend on what it is fused with.
    yield (body := order_reductions(body, assumptions, target))
    if not all(is_plain_store(op) for op in body if ops.has_effect(op)):
        yield (body := simplify(drop_overwritten(body, assumptions)))
        yield (body := simplify(parallelise(body, assumptions, target, names)))
    yield (body := tile_opaque_ops(body, assumptions, target, names))
    yield (body := isolate(body, names))
    yield (body := skip_masked_matmuls(body, assumptions))
    yield (body := flatten_grids(fuse(body, assumptions, target, names)))
    if not target.is_host:
        yield (body := sink_bindings(checks_into_kernels(body)))
    # Different views of one buffer may have become the same load.
    yield simplify(body)


def optimise(body: tuple[Op, ...], assumptions: Assumptions, target: TargetInfo) -> tuple[Op, ...]:
    """A host program: loops, branches and scalars around grids, each of which is one kernel."""
    *_, body = stages(body, assumptions, target)
    verify(body)
    return body
