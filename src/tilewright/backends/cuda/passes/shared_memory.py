"""Gives each scratch buffer that is not in registers its bytes of shared memory, or else of the workspace."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.lifetimes import Lifetimes, overlap
from tilewright.backends.cuda.chips import Chip
from tilewright.backends.cuda.schedule import ACCESS_BYTES, WARP, Schedule
from tilewright.errors import InternalError
from tilewright.ir import ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.device import Allocate, Kernel, SharedCopy, placed
from tilewright.ir.index import Expr, as_expr
from tilewright.ir.ops import Buffer, Space
from tilewright.ir.placement import Registers, Shared, Spilled
from tilewright.ir.rewrite import with_buffers

# Scratch beyond this is in the workspace, so that a multiprocessor still fits two blocks.
SHARED_BYTES = 112 << 10
TRANSPOSED_BYTES = 20 << 10
# A kernel whose scratch is in the workspace runs this many blocks, each of which takes many tiles.
SPILLING_BLOCKS = 256


def transposed_bytes() -> int:
    return min(TRANSPOSED_BYTES, SHARED_BYTES // 2)


def shared_limit(kernel: Kernel, chip: Chip) -> int:
    """Each reduction may have a small array of its own beside what is planned."""
    return chip.shared_bytes - len(kernel.find(ops.Reduce)) * kernel.threads // WARP * 16


def spans_of(kernel: Kernel, assumptions: Assumptions) -> dict[Buffer, range]:
    """When each scratch buffer in memory is live. A region with no loop counts as one step."""
    in_registers = {buffer for buffer in kernel.scratch if isinstance(buffer.placement, Registers)}
    lifetimes = Lifetimes(kernel.body, Space.SCRATCH, assumptions, in_registers | kernel.allocations.keys())
    for region in kernel.find(Allocate) if lifetimes.spans else ():
        if not any(isinstance(op, ops.Loop) for op in region.body):
            for buffer in lifetimes.spans.keys() & ops.buffers(region.body):
                lifetimes.extend(buffer, region)
    allocated = {b: lifetimes.during(op) for b, op in kernel.allocations.items() if b not in in_registers}
    return lifetimes.spans | allocated


class SharedMemory:
    def __init__(self, places: dict[Buffer, range], spans: dict[Buffer, range]) -> None:
        self.places, self.spans = places, spans

    @property
    def bytes(self) -> int:
        return max((place.stop for place in self.places.values()), default=0)

    def place(self, buffer: Buffer, size: int, limit: int) -> Buffer | None:
        """At the first gap among the buffers that are live with it, if that ends within `limit`."""
        size, start = max(-(-size // ACCESS_BYTES), 1) * ACCESS_BYTES, 0
        live = (at for other, at in self.places.items() if overlap(self.spans[other], self.spans[buffer]))
        for taken in sorted(live, key=lambda place: place.start):
            if start + size > taken.start:
                start = max(start, taken.stop)
        if start + size > limit:
            return None
        self.places[buffer] = range(start, start + size)
        swizzle = buffer.placement.swizzle if isinstance(buffer.placement, Shared) else 0
        return placed(buffer, Shared(as_expr(size), start, swizzle))


def allocate_shared_memory(kernel: Kernel, schedule: Schedule) -> Kernel:
    """The operands of matmuls come first, as they cannot spill, and then the rest from the smallest."""
    if not (buffers := [b for b in kernel.scratch if not isinstance(b.placement, Registers)]):
        return kernel
    memory, limit = (
        SharedMemory({}, spans_of(kernel, schedule.assumptions)),
        shared_limit(kernel, schedule.chip),
    )
    operands = {copy.buffer for copy in kernel.find(SharedCopy)}
    new: dict[Buffer, Buffer] = {}
    for buffer in sorted((b for b in buffers if b in operands), key=lambda b: -len(memory.spans[b])):
        if not (fitted := memory.place(buffer, int(_size(buffer).high), limit)):
            raise InternalError("the operands of a matmul do not fit in shared memory")
        new[buffer] = fitted
    limit = min(SHARED_BYTES, limit)
    for buffer in sorted((b for b in buffers if b not in operands), key=lambda b: _size(b).high):
        bound = schedule.assumptions.bound(_size(buffer), limit)
        fitted = None if bound is None else memory.place(buffer, bound, max(limit, memory.bytes))
        new[buffer] = fitted or placed(buffer, Spilled(_size(buffer)))

    spills = len(memory.places) < len(buffers)
    return replace(
        kernel, body=with_buffers(kernel.body, new), max_blocks=SPILLING_BLOCKS if spills else None
    )


def _size(buffer: Buffer) -> Expr:
    return buffer.placement.size if isinstance(buffer.placement, Shared) else buffer.size_in_bytes
