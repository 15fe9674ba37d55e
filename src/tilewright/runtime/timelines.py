"""Who wants the modelled timelines of launches. A dialect makes one only if somebody does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from tilewright.reporting.timeline import Timeline

# Each can take seconds to model.
MAX_FOR_A_KERNEL, MAX_IN_ALL = 4, 24


@dataclass
class Listener:
    """It is given the timeline of the first launch of each kind, up to a limit."""

    receive: Callable[[Timeline], None]
    _kinds: dict[Hashable, set[Hashable]] = field(default_factory=dict)

    def offer(self, kernel: Hashable, kind: Hashable, make: Callable[[], Timeline]) -> None:
        known = self._kinds.get(kernel, ())
        if kind in known or len(known) >= MAX_FOR_A_KERNEL or self._count >= MAX_IN_ALL:
            return
        self._kinds.setdefault(kernel, set()).add(kind)
        self.receive(make())

    @property
    def _count(self) -> int:
        return sum(map(len, self._kinds.values()))


listeners: list[Listener] = []


@contextlib.contextmanager
def collecting() -> Iterator[list[Timeline]]:
    found: list[Timeline] = []
    listeners.append(listener := Listener(found.append))
    try:
        yield found
    finally:
        listeners[:] = [other for other in listeners if other is not listener]
