"""The local tensors of a loop whose turns are promised to be independent.

Each turn may use one as its own scratch, and a carried one is copied even if nothing needs it. So a conflict
there only leaves elements undefined, and is a race once those matter.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.interpreter.checker import rules
from tilewright.interpreter.checker.definedness import Cause, Causes
from tilewright.interpreter.checker.history import Granules, distinct
from tilewright.interpreter.checker.order import Tile
from tilewright.interpreter.checker.shadow import Shadow
from tilewright.ir.location import Location
from tilewright.ir.operators import Array


class _Write(NamedTuple):
    turn: Tile
    location: Location
    adds: bool
    # If it replaced another turn's write: the one of `turn.path` that runs beside that.
    rival: Tile | None


class Locals:
    def __init__(self, causes: Causes) -> None:
        self.causes = causes
        # For each granule, its last write as a number of `_writes`, or -1 if no turn made that.
        self._last: dict[Shadow, Array] = {}
        self._writes: list[_Write] = []

    def write(self, shadow: Shadow, granules: Granules, turn: Tile | None, at: Location, adds: bool) -> None:
        if turn is None:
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
                rival = _rival(turn, self._writes[number])
            after[before == number] = len(self._writes)
            self._writes.append(_Write(turn, at, adds, rival))
        self._last[shadow][granules] = after

    def conflicts(self, shadow: Shadow, granules: Granules, turn: Tile | None, adds: bool) -> Array | None:
        """A cause for each granule whose contents depend on the order of turns."""
        if shadow not in self._last:
            return None
        last, found = self._last[shadow][granules], None
        for number in distinct(last):
            write = self._writes[number] if number >= 0 else None
            if write is None or (adds and write.adds):
                continue
            if turn and turn.runs_beside(write.turn):
                why = "it is read in one iteration of a parallel loop and written in another"
            elif write.rival and not (turn and write.rival in turn.path):
                why = "several iterations of a parallel loop write it"
            else:
                continue
            found = np.zeros_like(last) if found is None else found
            found[last == number] = self.causes.number(Cause(why, write.location, rule=rules.RACE))
        return found


def _rival(turn: Tile, earlier: _Write) -> Tile | None:
    if turn.runs_beside(earlier.turn):
        return next(mine for mine in turn.path if mine not in earlier.turn.path)
    return earlier.rival if earlier.rival in turn.path else None
