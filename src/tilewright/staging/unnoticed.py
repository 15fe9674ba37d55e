"""Staging that the program did not ask for, and so must not notice."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

_replacing_stdout = threading.RLock()


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Drops what this thread prints. Staging has no other side effect."""
    with _replacing_stdout, contextlib.redirect_stdout(_DeafToThread(sys.stdout)):
        yield


class _DeafToThread:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        if self._stream is None or threading.get_ident() == self._thread:
            return len(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
