"""The local tensors of a loop whose iterations are promised to be independent.

Each iteration may use one as its own scratch, and a carried one is copied even if nothing needs it. So a
conflict there only leaves elements undefined, and is a race once those matter.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.interpreter.checker import rules
from tilewright.interpreter.checker.definedness import Causes, UndefinedCause
from tilewright.interpreter.checker.history import Granules, distinct
from tilewright.interpreter.checker.order import GridIteration
from tilewright.interpreter.checker.shadow import Shadow
from tilewright.ir.location import Location
from tilewright.ir.operators import Array


class _Write(NamedTuple):
    iteration: GridIteration
    location: Location
    adds: bool
    # If it replaced another iteration's write: the one of `iteration.path` that runs beside that.
    rival: GridIteration | None


class Locals:
    def __init__(self, causes: Causes) -> None:
        self.causes = causes
        # For each granule, its last write as a number of `_writes`, or -1 if no iteration made that.
        self._last: dict[Shadow, Array] = {}
        self._writes: list[_Write] = []

    def write(
        self, shadow: Shadow, granules: Granules, iteration: GridIteration | None, at: Location, adds: bool
    ) -> None:
        if iteration is None:
            if shadow in self._last:
                self._last[shadow][granules] = -1
            return
        if shadow not in self._last:
            self._last[shadow] = np.full(shadow.size, -1, np.int32)
        before = self._last[shadow][granules]
        after = np.empty_like(before)
        for number in distinct(before):
            rival = None
            if number >= 0 and not (adds and self._writes[number].adds):
                rival = _rival(iteration, self._writes[number])
            after[before == number] = len(self._writes)
            self._writes.append(_Write(iteration, at, adds, rival))
        self._last[shadow][granules] = after

    def conflicts(
        self, shadow: Shadow, granules: Granules, iteration: GridIteration | None, adds: bool
    ) -> Array | None:
        """A cause for each granule whose contents depend on the order of iterations."""
        if shadow not in self._last:
            return None
        last, found = self._last[shadow][granules], None
        for number in distinct(last):
            write = self._writes[number] if number >= 0 else None
            if write is None or (adds and write.adds):
                continue
            if iteration and iteration.runs_beside(write.iteration):
                why = "it is read in one iteration of a parallel loop and written in another"
            elif write.rival and not (iteration and write.rival in iteration.path):
                why = "several iterations of a parallel loop write it"
            else:
                continue
            found = np.zeros_like(last) if found is None else found
            found[last == number] = self.causes.number(UndefinedCause(why, write.location, rule=rules.RACE))
        return found


def _rival(iteration: GridIteration, earlier: _Write) -> GridIteration | None:
    if iteration.runs_beside(earlier.iteration):
        return next(mine for mine in iteration.path if mine not in earlier.iteration.path)
    return earlier.rival if earlier.rival in iteration.path else None
