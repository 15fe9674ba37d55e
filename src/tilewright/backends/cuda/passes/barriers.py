"""Prints a barrier wherever one thread may touch what another has touched since the last one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tilewright.analysis.disjointness import disjoint
from tilewright.backends.code import Code
from tilewright.backends.loop_nests import Domain
from tilewright.ir.index import Index
from tilewright.ir.ops import Buffer, Space


class Touch(NamedTuple):
    """An access to memory. With no index `at`, it may be to any element."""

    buffer: Buffer
    writes: bool
    at: Index | None = None
    domain: Domain | None = None


class Barriers:
    def __init__(self, code: Code, alias: Callable[[Buffer, Buffer], bool]) -> None:
        self.code = code
        self.alias = alias
        # What has been touched since the last barrier, on any path that leads here.
        self.pending: set[Touch] = set()

    def wait(self) -> None:
        self.code.add("tw_barrier();")
        self.pending = set()

    def before(self, touches: Iterable[Touch]) -> None:
        touches = set(touches)
        if any(self._conflict(earlier, later) for earlier in self.pending for later in touches):
            self.wait()
        self.note(touches)

    def note(self, touches: Iterable[Touch]) -> None:
        self.pending = self.pending.union(touches)

    def branches(self, condition: str, has_otherwise: bool) -> Iterator[bool]:
        """Opens each side of a branch that all threads take alike, and yields whether the condition holds."""
        before, after = self.pending, set[Touch]()
        for holds in self.code.branches(condition, has_otherwise):
            self.pending = before
            yield holds
            after |= self.pending
        self.pending = after if has_otherwise else after | before

    def forget_indices(self) -> None:
        """They may name counters and bindings that are about to change."""
        self.pending = {Touch(touch.buffer, touch.writes) for touch in self.pending}

    def _conflict(self, a: Touch, b: Touch) -> bool:
        if not a.writes and not b.writes:
            return False
        if a.buffer != b.buffer:
            return self.alias(a.buffer, b.buffer)
        if a.at is None or b.at is None or b.domain is None:
            return True
        by_one_thread = (a.at, a.domain) == (b.at, b.domain) and b.domain.lane is not None
        # Threads beyond the last row read it too. They drop what they get, but a sanitizer could not know.
        if by_one_thread and a.buffer.space is not Space.SCRATCH:
            return False
        return not disjoint(a.at, b.at, b.domain.axes)
