"""Flags between the pipes of one core, and the event ids that they share with the signals of queues."""

from __future__ import annotations

from typing import Any

from tilewright.ascend.asc import _rules
from tilewright.ascend.asc._enums import HardEvent, PipeID, member
from tilewright.ascend.asc._hardware.cells import Cells
from tilewright.ascend.asc._hardware.core import core
from tilewright.ascend.asc._values.scalars import integer
from tilewright.ir import cores
from tilewright.ir.index import NEVER, ZERO, Expr, as_expr
from tilewright.staging.conditions import equal, iterations, leave_loop, unequal, when, within
from tilewright.staging.integers import bounded

# A card has `IDS` for each event; up to `_KEPT_IDS` work here.
IDS, _KEPT_IDS = 8, 32
# Who holds an id. Only the checker follows those that queues hold.
NOBODY, PROGRAM, ENQUEUED, FREED = range(4)
# The first number of a channel of `Release` and `Acquire`.
FLAG_CHANNEL, ENQUEUED_CHANNEL, FREED_CHANNEL = map(as_expr, range(3))


class PipeEvent:
    """One of `HardEvent`, on one core."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._sets = Cells("flags", _KEPT_IDS)
        self._lines = Cells("setters", _KEPT_IDS, is_cleared=False)
        self._holders = Cells("holders", _KEPT_IDS, FREED)
        self._epoch = Cells("epoch")
        if core().is_checked:
            core().at_end.append(self._check_lowered)

    def set(self, number: Expr) -> None:
        here, at = core(), self._slot(number)
        raised = self._sets[at]
        self._sets[at] = raised + 1
        if here.is_checked:
            flag = f"flag {{}} of `{self.name}`"
            message = f"{flag} is set again before its wait, so one set is lost"
            here.lint(raised <= 0, _rules.FLAG_MISUSE, message, number)
            self._lint_collision(self._holder(at), f"{flag} is in use by a queue", number)
            self._lines[at] = here.suspect(self)

    def wait(self, number: Expr) -> None:
        at = self._slot(number)
        raised = self._sets[at]
        message = f"the kernel would hang: flag {{}} of `{self.name}` has not been set"
        core().require(raised > 0, _rules.MISSING_SET, message, number)
        self._sets[at] = raised - 1

    def free_id(self) -> Expr:
        """The lowest id that is not held."""
        found = Cells("found", high=_KEPT_IDS - 1)
        self._holder(ZERO)
        with iterations(_KEPT_IDS) as number:
            found[0] = number
            with when(equal(self._holders[number], NOBODY)):
                leave_loop()
        number = found[0]
        message = f"more than {IDS} ids of `{self.name}` are in use, by flags and the signals of queues"
        core().lint(number < IDS, _rules.FLAG_MISUSE, message, fix="use fewer buffers, or release ids sooner")
        return number

    def take_id(self, holder: int) -> Expr:
        number = self.free_id()
        self._holders[number] = holder
        if holder != PROGRAM:
            with when(self._sets[number] > 0):
                self._lint_collision(
                    as_expr(holder), f"a queue takes id {{}} of `{self.name}`, whose flag is set", number
                )
        return number

    def release_id(self, number: Expr) -> None:
        self._holders[self._slot(number)] = NOBODY

    def _holder(self, at: Expr) -> Expr:
        """Who holds the id. If the `TPipe` was reset since the last look, all ids are freed first."""
        epoch = core().part(resets)[0]
        with when(unequal(epoch, self._epoch[0])):
            self._holders.clear()
            self._epoch[0] = epoch
        return self._holders[at]

    def _slot(self, number: Expr) -> Expr:
        message = f"the event id {{}} is not from 0 to {IDS - 1}"
        core().lint(within(number, 0, IDS - 1), _rules.FLAG_MISUSE, message, number)
        return bounded(number, 0, _KEPT_IDS - 1)

    def _lint_collision(self, holder: Expr, message: str, number: Expr) -> None:
        core().lint(unequal(holder, ENQUEUED), _rules.EVENT_COLLISION, message, number)
        core().lint(unequal(holder, FREED), _rules.LIKELY_COLLISION, message, number)

    def _check_lowered(self) -> None:
        with iterations(IDS) as number, when(self._sets[number] > 0):
            message = f"flag {{}} of `{self.name}` is still set at the end, where the next kernel finds it"
            core().blame(self, self._lines[number], NEVER, _rules.FLAG_MISUSE, message, number)


def resets() -> Cells:
    """How often the core's `TPipe` has been reset."""
    return Cells("resets")


def event_of(event: Any) -> PipeEvent:
    return core().part(PipeEvent, member(HardEvent, event).name)


def set_flag(event: Any, event_id: Any = 0) -> None:
    event, number = member(HardEvent, event), integer(event_id, "`event_id`")
    if not core().launch.inserts_sync:
        event_of(event).set(number)
        core().mark(cores.Release((FLAG_CHANNEL, as_expr(int(event)), number), event.name.split("_")[0]))


def wait_flag(event: Any, event_id: Any = 0) -> None:
    event, number = member(HardEvent, event), integer(event_id, "`event_id`")
    if not core().launch.inserts_sync:
        event_of(event).wait(number)
        channel, pipe = (FLAG_CHANNEL, as_expr(int(event)), number), event.name.split("_")[1]
        core().mark(cores.Acquire(channel, pipe, f"a flag of `{event.name}`"))


def pipe_name(pipe: Any) -> str:
    return str(member(PipeID, pipe).name.removeprefix("PIPE_"))


def pipe_barrier(pipe: Any) -> None:
    if (name := pipe_name(pipe)) == "S":
        core().remark(_rules.PRECONDITION, "`pipe_barrier` does not take `PIPE_S`", "leave it out")
    core().mark(cores.Fence(None if name == "ALL" else name))
