"""The order of the passes."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.ir.assumptions import Assumptions
from tilewright.ir.ops import Op
from tilewright.ir.verifier import verify
from tilewright.passes.fuse import fuse
from tilewright.passes.limits import Limits
from tilewright.passes.order_reductions import order_reductions
from tilewright.passes.simplify import simplify


def stages(body: tuple[Op, ...], assumptions: Assumptions, limits: Limits) -> Iterator[tuple[Op, ...]]:
    """The program after each pass; every one of them means the same."""
    # First, so that a value written twice is one value when fusion counts its users.
    yield (body := simplify(body))
    # Before fusion, so that how a sum rounds cannot depend on what it is fused with.
    yield (body := order_reductions(body, assumptions, limits))
    yield (body := fuse(body, assumptions, limits))
    # Different views of one buffer may have become the same load.
    yield simplify(body)


def optimise(body: tuple[Op, ...], assumptions: Assumptions, limits: Limits) -> tuple[Op, ...]:
    """A list of grids, each of which is one kernel."""
    *_, body = stages(body, assumptions, limits)
    verify(body)
    return body
