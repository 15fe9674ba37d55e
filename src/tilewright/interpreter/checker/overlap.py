"""Finds an instruction that reads what it writes, in a way that hardware does not allow."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.interpreter.checker.history import Granules, numbers_of
from tilewright.interpreter.checker.shadow import Shadow
from tilewright.ir.cores import Instruction, Overlap
from tilewright.ir.operators import Array


class OperandAccess(NamedTuple):
    shadow: Shadow
    granules: Granules
    itemsize: int
    is_write: bool
    # How many stores the instruction had made before.
    iteration: int

    def table(self, repeat: int) -> Array:
        """Rows of the granule, the repeat and the element within the store."""
        granules = numbers_of(self.granules)
        elements = np.arange(len(granules)) // (self.itemsize // self.shadow.granule)
        return np.stack([granules, (self.iteration << 32) + elements // repeat, elements])

    @property
    def bounds(self) -> tuple[int, int]:
        if isinstance(self.granules, slice):
            return self.granules.start, self.granules.stop
        return int(self.granules.min()), int(self.granules.max()) + 1


def overlap_of(instruction: Instruction, touches: list[OperandAccess]) -> tuple[str, Shadow, Array] | None:
    """What is wrong, and at which granules."""
    for shadow in {touch.shadow for touch in touches if touch.is_write}:
        writes = [touch for touch in touches if touch.shadow is shadow and touch.is_write]
        low, high = min(touch.bounds[0] for touch in writes), max(touch.bounds[1] for touch in writes)
        reads = [
            t
            for t in touches
            if t.shadow is shadow and not t.is_write and t.bounds[0] < high and t.bounds[1] > low
        ]
        is_run = (
            len(writes) == 1
            and isinstance(writes[0].granules, slice)
            and instruction.overlap is not Overlap.NEVER
        )
        if all(is_run and isinstance(read.granules, slice) and read[1:3] == writes[0][1:3] for read in reads):
            continue
        written = np.concatenate([touch.table(instruction.repeat) for touch in writes], axis=1)
        read = np.concatenate([touch.table(instruction.repeat) for touch in reads], axis=1)
        places, first = np.unique(written[0], return_index=True)
        at = np.searchsorted(places, read[0]).clip(max=len(places) - 1)
        read, write = read[:, places[at] == read[0]], written[:, first[at[places[at] == read[0]]]]
        if instruction.overlap is Overlap.NEVER and read.size:
            return "writes bytes that it also reads", shadow, read[0]
        # An element may replace itself or, as when it narrows, one that was read before it.
        narrows = all(touch.itemsize > writes[0].itemsize and touch.bounds[0] >= low for touch in reads)
        shifted = (write[1] == read[1]) & (write[2] != read[2]) & ~(narrows & (write[2] > read[2]))
        if shifted.any():
            return (
                "has a source and a destination that overlap in part within a repeat",
                shadow,
                read[0][shifted],
            )
        late = write[1] < read[1]
        if instruction.overlap is Overlap.ACCUMULATING:
            late &= write[2] != read[2]
        if late.any():
            return "reads in one repeat what it wrote in an earlier one", shadow, read[0][late]
    return None
