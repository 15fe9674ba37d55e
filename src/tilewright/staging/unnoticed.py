"""Staging that the program did not ask for, and so must not notice."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from tilewright.staging.dependencies import package_of
from tilewright.staging.state import State

_replacing_stdout = threading.RLock()


@contextlib.contextmanager
def unnoticed(roots: Sequence[Any]) -> Iterator[None]:
    """Drops what this thread prints, and undoes its changes to what a kernel and its constants reach."""
    package = package_of(roots[0])
    with _replacing_stdout, contextlib.redirect_stdout(_DeafToThread(sys.stdout)):
        before = State(roots, package)
        try:
            yield
        finally:
            before.restore(State(roots, package))


class _DeafToThread:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        if self._stream is None or threading.get_ident() == self._thread:
            return len(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
