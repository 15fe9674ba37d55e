"""A printed kernel's schedule in words, for the call that it was made for."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.backends.cuda.kernel import CudaKernel
from tilewright.backends.cuda.passes.matmuls import matmuls_in
from tilewright.backends.cuda.passes.operand_layouts import uses_tensor_cores
from tilewright.backends.description import described, scratch, value_in_call
from tilewright.backends.target import PrintedKernel
from tilewright.ir import ops
from tilewright.ir.device import CachedLoad, Kernel, Pipeline, RowCopy, ThreadNest, TileOrder, WarpgroupMatmul
from tilewright.ir.index import minimum
from tilewright.ir.placement import Ring, Spilled
from tilewright.reporting.units import counted, format_bytes


@dataclass(frozen=True)
class LaunchedKernel(PrintedKernel):
    # `None` if only the running program knows it.
    blocks: int | None
    threads: int
    shared_bytes: int


def describe(kernel: CudaKernel, offer: ops.WholeMatmul | None) -> PrintedKernel:
    schedule = {
        "threads": _threads(kernel),
        "cluster": _cluster(kernel.grid),
        "vectors": _vectors(kernel),
        "order": _order(kernel.grid),
        "matmuls": _matmuls(kernel),
        "scratch": scratch(kernel, kernel.shared_bytes, "of shared memory"),
        "library": _library(offer) if offer else "",
    }
    shown, blocks = described(kernel, schedule), value_in_call(kernel, kernel.blocks)
    labelled = [*shown.schedule, *(("spills", text) for text in _spills(kernel))]
    return LaunchedKernel(
        shown.name, shown.lines, labelled, blocks, kernel.block_threads, kernel.shared_bytes
    )


def _threads(kernel: CudaKernel) -> str:
    along = {nest.layout.threads for nest in kernel.grid.find(ThreadNest) if nest.lane is not None}
    return f"{kernel.threads} for each tile" + (f", {max(along)} along a row" if along else "")


def _cluster(grid: Kernel) -> str:
    if grid.cluster_blocks > 1:
        return f"{grid.cluster_blocks} blocks of that many threads share each tile"
    return f"none, as {grid.why_not_clustered}" if grid.why_not_clustered else ""


def _vectors(kernel: CudaKernel) -> str:
    if ops.Matmul in kernel.kinds:
        return "the tensor cores' fragments, of 16 rows for each warp"
    parts = [f"{kernel.vectors.lanes} lanes for each thread"]
    if kernel.vectors.has_shifted:
        parts.append("unaligned ones shifted in registers")
    if cached := kernel.grid.find(CachedLoad):
        is_whole = all(load.is_whole for load in cached)
        what = "a row" if is_whole else "the start of a row"
        if (copy := kernel.grid.find(RowCopy)[0]).part is not None:
            is_whole = copy.map.shape[0] == minimum(copy.length, copy.part)
            what = f"{'' if is_whole else 'the start of '}a block's part of a row"
        parts.append(f"{what} read again from shared memory")
    return ", ".join(parts)


def _matmuls(kernel: CudaKernel) -> str:
    grid = kernel.grid
    kinds = {_instruction(store, op) for store, op in matmuls_in([grid])}
    parts = [" and ".join(sorted(kinds))]
    if stages := max((loop.stages for loop in grid.find(Pipeline)), default=0):
        parts.append(f"operands copied {counted(stages - 1, 'iteration')} ahead")
    if slots := [b.placement.slots for b in grid.scratch if isinstance(b.placement, Ring)]:
        parts.append(f"bulk copies by a producer warp into {counted(max(slots), 'slot')}")
    if grid.why_not_streamed:
        parts.append(f"no bulk copies, as {grid.why_not_streamed}")
    return ", ".join(parts)


def _instruction(store: ops.Store, op: ops.Matmul) -> str:
    if isinstance(store, WarpgroupMatmul):
        return "wgmma"
    return "mma.sync" if uses_tensor_cores(op) else "multiply-adds"


def _order(grid: Kernel) -> str:
    parts = [] if grid.order is TileOrder.ROWS else [grid.order.value]
    if grid.blocks_per_multiprocessor:
        parts.append(f"in turn by {counted(grid.blocks_per_multiprocessor, 'block')} on each multiprocessor")
    return ", ".join(parts)


def _spills(kernel: CudaKernel) -> Iterator[str]:
    """Each value that is in neither registers nor shared memory, and why."""
    for buffer in kernel.grid.scratch:
        if not isinstance(where := buffer.placement, Spilled):
            continue
        writes = (op for op in ops.walk([kernel.grid]) if buffer in ops.writes_of(op) and op.location)
        location = buffer.remark.subject if buffer.remark else next((op.location for op in writes), ())
        name, size = buffer.label or f"a {buffer.dtype} value", value_in_call(kernel, where.size)
        if location:
            frame = location[-1].summary()
            name += f" of {os.path.basename(frame.filename)}:{frame.lineno}, `{frame.line}`"
        needs = f"its {format_bytes(size)} fit" if size else "its size varies, and at its largest it fits"
        free = format_bytes(where.free_bytes)
        yield f"{name}: {needs} neither in registers nor in the {free} of shared memory that are left"


def _library(offer: ops.WholeMatmul) -> str:
    added = [name for name, view in {"the bias": offer.bias, "the residual": offer.residual}.items() if view]
    epilogue = f" and adds {' and '.join(added)}" if added else ""
    return f"cuBLASLt runs in its place{epilogue}, if that is installed and accepts it"
