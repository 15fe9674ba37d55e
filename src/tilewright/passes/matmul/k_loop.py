"""The loop over a matmul's reduction axis, K."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.ir.builder import Builder
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Buffer, Store, Tiling


@contextmanager
def k_loop(
    builder: Builder, k: Tiling, sums: Buffer, where: IndexMap, *, adds: bool = False
) -> Iterator[None]:
    """Its body is to add one block's matmul to `sums`, which start from zero unless it `adds` to them."""
    if not adds:
        builder.add(Store(sums, where, builder.constant(0, sums.dtype)))
    with builder.loop(k):
        yield
