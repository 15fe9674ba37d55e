"""The scans and sorts that a block runs together on one tile."""

from __future__ import annotations

from tilewright.backends.cuda.schedule import ACCESS_BYTES, WARP
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.bounds import capacity
from tilewright.ir.index import Expr, as_expr, maximum, minimum
from tilewright.ir.ops import Scan, Sort, View

# A kernel with a scan or a sort has this many threads at least.
OPAQUE_OP_THREADS = 256
# A row is scanned by one thread up to the first length, by a warp up to the second, and else by the block.
THREAD_SCAN, WARP_SCAN = 16, 512
# Up to this length, each key finds its place by counting the smaller ones.
COUNTED_KEYS = 128
# A longer row is sorted in scratch for this many candidates, or for twice as many as are wanted.
CANDIDATES = 2048


def scan(op: Scan, out: View, threads: int, assumptions: Assumptions) -> tuple[str, Expr | None]:
    """The function, and the bytes of scratch that it needs."""
    length, down_columns = op.shape[1], out.strides[0] == 1 and out.strides[1] != 1
    if down_columns or assumptions.at_most(length, THREAD_SCAN):
        group = 1
    else:
        group = WARP if assumptions.at_most(length, WARP_SCAN) else threads
    scratch = as_expr(threads // WARP * 8) if group > WARP else None
    return f"tw_scan<{threads}, {group}, {str(op.combiner.name == 'multiply').lower()}>", scratch


def sort(op: Sort, threads: int, assumptions: Assumptions) -> tuple[str, Expr | None]:
    length = op.source.shape[1]
    if assumptions.at_most(length, COUNTED_KEYS):
        return f"tw_sort_by_counting<{threads}>", None
    candidates = minimum(capacity(length), maximum(2 * capacity(op.count), as_expr(CANDIDATES)))
    return f"tw_sort<{threads}>", ACCESS_BYTES + candidates * (8 + op.source.dtype.itemsize)
