"""Streams and events. Work is finished when its call returns, so there is never anything to wait for."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

from tilewright.ascend.npu import selection

_identifiers = itertools.count()


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False):
        self._seconds: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds, on the host's clock."""
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("both events must be recorded before the time between them is asked for")
        return 1e3 * (end_event._seconds - self._seconds)

    def query(self) -> bool:
        return True

    def wait(self, stream: Stream | None = None) -> None: ...

    def synchronize(self) -> None: ...


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device = selection.resolve(device)
        self.priority = priority
        self.stream_id = self.npu_stream = next(_identifiers)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None: ...

    def wait_stream(self, stream: Stream) -> None: ...

    def synchronize(self) -> None: ...


_default: dict[int, Stream] = {}
_current: dict[int, Stream] = {}


def default_stream(device: Any = None) -> Stream:
    index = selection.resolve(device).index
    if index not in _default:
        _default[index] = Stream(index)
    return _default[index]


def current_stream(device: Any = None) -> Stream:
    return _current.get(selection.resolve(device).index) or default_stream(device)


def set_stream(stream: Stream) -> None:
    _current[stream.device.index] = stream


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    stream = stream or current_stream()
    previous = current_stream(stream.device)
    set_stream(stream)
    try:
        with selection.device(stream.device):
            yield
    finally:
        set_stream(previous)


def synchronize(device: Any = None) -> None: ...
