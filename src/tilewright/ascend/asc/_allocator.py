"""Hands out a core's on-chip memory, and keeps a numbered slot for each buffer of its `TPipe`."""

from __future__ import annotations

from typing import Any

from tilewright.ascend.asc import _rules
from tilewright.ascend.asc._core import BLOCK, UB, Memory, core, on_chip
from tilewright.ascend.asc._enums import TPosition, member
from tilewright.ascend.asc._errors import WrongValue
from tilewright.ascend.asc._integers import Cells, Integer, any_of, bound, rounded_up, turns, unequal
from tilewright.ascend.asc._windows import Window
from tilewright.ir.dtypes import DType
from tilewright.ir.index import ZERO, Expr, as_expr

# A card has `MOST_BUFFERS`; up to `SLOTS` work here.
MOST_BUFFERS, SLOTS = 64, 256
FREE, HELD, QUEUED = range(3)
# What a few instructions use of the top of UB.
RESERVED_BYTES = 8 << 10
_MEMORIES = {
    TPosition[position]: UB if name == "UB" else on_chip(name)
    for name, positions in {
        "UB": "VECIN VECOUT VECCALC",
        "L1": "A1 B1 C1",
        "L0A": "A2",
        "L0B": "B2",
        "L0C": "CO1 CO2",
        "BIAS": "C2",
    }.items()
    for position in positions.split()
}
_NUMBERS = {memory: number for number, memory in enumerate(dict.fromkeys(_MEMORIES.values()))}


def memory_at(position: Any) -> Memory:
    if (position := member(TPosition, position)) not in _MEMORIES:
        raise WrongValue(f"`TPosition.{position.name}` is not on the chip")
    return _MEMORIES[position]


def byte_count(size: Expr) -> Expr:
    """In whole blocks."""
    return bound(rounded_up(bound(size, 0, 2**31), BLOCK))


class Allocator:
    """A bump pointer for each memory."""

    def __init__(self) -> None:
        self._tops = Cells("tops", len(_NUMBERS))
        # The end of the automatic tensors, which outlive a reset.
        self._floor = Cells("floor")

    def top(self, memory: Memory = UB) -> Expr:
        return self._tops[_NUMBERS[memory]]

    def take(self, memory: Memory, size: Expr) -> Expr:
        address = self.top(memory)
        self._tops[_NUMBERS[memory]] = address + size
        fits = memory.size - address - size
        message = f"this takes {memory.label} to {{}} bytes, and it has {{}}"
        core().lint(
            fits, _rules.OUT_OF_MEMORY, message, address + size, memory.size, span=(memory, address, size)
        )
        core().note_overrun(fits)
        return address

    def take_for_good(self, size: Expr) -> Expr:
        address = self.take(UB, size)
        self._floor[0] = address + size
        return address

    def reset(self) -> None:
        floor = self._floor[0]
        self._tops.clear()
        self._tops[_NUMBERS[UB]] = floor


class Slots:
    def __init__(self) -> None:
        self.count = Cells("slots", high=SLOTS)
        self.states = Cells("states", SLOTS, QUEUED, is_cleared=False)
        self._addresses = Cells("addresses", SLOTS, is_cleared=False)
        self._lengths = Cells("lengths", SLOTS, is_cleared=False)

    def add(self, memory: Memory, count: Expr, size: Expr, state: int) -> Expr:
        """Returns the number of the first."""
        here, first = core(), self.count[0]
        message = f"this makes {{}} buffers, and a `TPipe` can have {MOST_BUFFERS}"
        here.require(SLOTS - first - count, _rules.OUT_OF_MEMORY, message, first + count)
        here.lint(MOST_BUFFERS - first - count, _rules.OUT_OF_MEMORY, message, first + count)
        address = here.part(Allocator).take(memory, count * size)
        self.count[0] = first + count
        with turns(count) as number:
            self.states[first + number] = state
            self._addresses[first + number] = address + number * size
            self._lengths[first + number] = size
        return first

    def window(self, slot: Expr, position: Any, dtype: DType) -> Window:
        address, length = self._addresses[slot], self._lengths[slot]
        memory, stop = memory_at(position), address + length
        return Window(dtype, (memory,), ZERO, address, length, address, stop, slot, as_expr(int(position)))

    def lint_state(self, slot: Expr, state: Integer, message: str, fix: str = "") -> None:
        """A finding if the buffer is in that state."""
        if core().is_checked and slot.high >= 0:
            found = self.states[bound(slot, 0, SLOTS - 1)]
            core().lint(any_of(-slot - 1, unequal(found, state)), _rules.QUEUE_MISUSE, message, fix=fix)
