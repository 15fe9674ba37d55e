"""What the checker has found in this process. Repeats are folded into one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from tilewright.ir.location import Location
from tilewright.ir.rules import Related, Rule


@dataclass
class Finding:
    """The message and the bytes are those of its first occurrence."""

    rule: Rule
    message: str
    location: Location
    related: Related | None = None
    memory: str = ""
    # A start and a stop in `memory`.
    span: tuple[int, ...] = ()
    # The cores or iterations that have a part in it, in any occurrence.
    tiles: dict[str, None] = field(default_factory=dict)
    kernel: str = ""
    count: int = 1

    @property
    def key(self) -> Hashable:
        lines = frozenset([self.location, self.related.location if self.related else ()])
        return self.kernel, self.rule.name, self.memory, lines


class Findings:
    def __init__(self) -> None:
        self._folded: dict[Hashable, Finding] = {}
        self._lock = threading.Lock()
        self.launches = 0

    def __iter__(self) -> Iterator[Finding]:
        return iter(list(self._folded.values()))

    def add(self, finding: Finding) -> None:
        with self._lock:
            first = self._folded.setdefault(finding.key, finding)
            if first is not finding:
                first.tiles |= finding.tiles
                first.count += finding.count


_collectors = [Findings()]


def publish(findings: Iterable[Finding]) -> None:
    """Those of one launch, when it has ended."""
    _collectors[-1].launches += 1
    for finding in findings:
        _collectors[-1].add(finding)


@contextlib.contextmanager
def collecting() -> Iterator[Findings]:
    """What is found meanwhile goes here, and nowhere else."""
    _collectors.append(findings := Findings())
    try:
        yield findings
    finally:
        _collectors.remove(findings)
