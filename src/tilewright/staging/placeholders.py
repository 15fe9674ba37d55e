"""A run-time value that is formatted into a string leaves a placeholder, which `tw.print` finds again."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from tilewright.ir.location import Location

_PLACEHOLDER = re.compile(r"<run-time value (\d+)>")


def has_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.search(text))


class Placeholders:
    def __init__(self, locate: Callable[[], Location]) -> None:
        self._locate = locate
        self._formatted: list[tuple[Any, str, Location]] = []
        # The numbers of those that have gone into no message yet.
        self.unprinted: set[int] = set()

    def new(self, value: Any, spec: str) -> str:
        self.unprinted.add(number := len(self._formatted))
        self._formatted.append((value, spec, self._locate()))
        return f"<run-time value {number}>"

    def split(self, text: str) -> list[Any]:
        """Alternating pieces of text and pairs of a run-time value and its format."""
        pieces: list[Any] = _PLACEHOLDER.split(text)
        numbers = [int(number) for number in pieces[1::2]]
        self.unprinted.difference_update(numbers)
        pieces[1::2] = [self._formatted[number][:2] for number in numbers]
        return pieces

    def lost(self) -> list[tuple[Any, Location]]:
        """The values that were formatted and never printed, each with the line that formatted it."""
        return [self._formatted[number][::2] for number in self.unprinted]
