"""Chrome's trace event format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping
from typing import Any

from tilewright.reporting.records import SourceLine
from tilewright.reporting.timeline import CAVEAT, Span, Timeline

# Of the categories and arguments that we put into it. It changes when one is removed or changes its meaning.
VERSION = 1


class ChromeTrace:
    """Named groups of named lanes, which are its processes and threads, in the order of their first use."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._groups: dict[Hashable, int] = {}
        self._lanes: dict[tuple[int, str], int] = {}

    def add(
        self,
        group: str,
        lane: str,
        name: str,
        start: float,
        duration: float,
        category: str,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        """Times are in microseconds."""
        self._add(self._group(group, group), lane, name, start, duration, category, details or {})

    def add_timeline(self, timeline: Timeline, start: int = 0) -> None:
        """As a group of its own, from the microsecond `start` on.

        A cycle is drawn as a microsecond, as fractions would let a viewer round neighbours into an overlap.
        """
        group = self._group(object(), f"{timeline.kernel} ({CAVEAT}; a cycle is drawn as 1 us)")
        if labels := "; ".join(filter(None, [timeline.launch, *timeline.notes])):
            self._describe("process_labels", group, 0, labels=labels)
        for lane in timeline.lanes:
            spans = [(span, span.name, "work") for span in lane.work]
            spans += [(span, f"waits for {span.name}", "stall") for span in lane.stalls]
            for span, name, category in sorted(spans, key=lambda entry: entry[0].start):
                label = f"{lane.core} {lane.pipe}".rstrip()
                self._add(group, label, name, start + span.start, span.cycles, category, _details(span))

    def text(self) -> str:
        about = {"generator": "tilewright", "version": VERSION}
        return json.dumps({"traceEvents": self._events, "displayTimeUnit": "ns", "otherData": about})

    def _group(self, key: Hashable, name: str) -> int:
        if key not in self._groups:
            number = self._groups[key] = len(self._groups) + 1
            self._describe("process_name", number, 0, name=name)
            self._describe("process_sort_index", number, 0, sort_index=number)
        return self._groups[key]

    def _add(
        self,
        group: int,
        lane: str,
        name: str,
        start: float,
        duration: float,
        category: str,
        details: Mapping[str, Any],
    ) -> None:
        if (group, lane) not in self._lanes:
            number = self._lanes[group, lane] = len(self._lanes) + 1
            self._describe("thread_name", group, number, name=lane)
            self._describe("thread_sort_index", group, number, sort_index=number)
        place = {"pid": group, "tid": self._lanes[group, lane], "ts": start, "dur": duration}
        self._events.append({"name": name, "cat": category, "ph": "X", **place, "args": dict(details)})

    def _describe(self, what: str, group: int, lane: int, /, **values: Any) -> None:
        self._events.append({"name": what, "ph": "M", "pid": group, "tid": lane, "args": values})


def _details(span: Span) -> dict[str, Any]:
    details = {
        "cycles": span.cycles,
        "line": _shown(span.lines[-1:]),
        "called from": _shown(span.lines[:-1]),
        "held up by": span.blocker,
        "held up by line": _shown(span.blocker_lines[-1:]),
    }
    return {key: value for key, value in details.items() if value}


def _shown(lines: tuple[SourceLine, ...]) -> str:
    return "\n".join(f"{line.file}:{line.line}: {line.source}" for line in reversed(lines))
