"""A container that differs between paths is carried as a copy, where Python has a reference.

That shows only if the program can also reach the original, and then changes one of the two or asks `is`.
"""

from __future__ import annotations

from typing import Any

from tilewright.staging.errors import NotConstant
from tilewright.staging.guards import are_same
from tilewright.staging.holders import items_of


class Copy:
    def __init__(self, copies: Copies) -> None:
        self.copies = copies
        # Each with the items that it had when it was copied, or made.
        self.sources: list[tuple[Any, dict[Any, Any]]] = []
        self.results: list[tuple[Any, dict[Any, Any]]] = []
        self.shared: set[int] = set()

    def note_result(self, result: Any) -> None:
        self.results.append((result, items_of(result)))

    def note_source(self, source: Any, items: dict[Any, Any], *, is_shared: bool) -> None:
        """`is_shared` says that the program can also reach `source` in another way."""
        if any(source is result for result, _ in self.results):
            return
        self.sources.append((source, dict(items)))
        others = [copy for copy in self.copies.all if copy is not self and copy.has_source(source)]
        if is_shared or others:
            for copy in (self, *others):
                copy.shared.add(id(source))
        self.copies.check()

    def has_source(self, value: Any) -> bool:
        return any(value is source for source, _ in self.sources)

    def is_changed(self) -> bool:
        watched = [*self.results, *(pair for pair in self.sources if id(pair[0]) in self.shared)]
        return any(not _is_unchanged(items_of(holder), before) for holder, before in watched)


def _is_unchanged(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return now.keys() == before.keys() and are_same(now.values(), list(before.values()))


class Copies:
    def __init__(self) -> None:
        self.all: list[Copy] = []

    def new(self) -> Copy:
        self.all.append(copy := Copy(self))
        return copy

    def note_kept(self, value: Any) -> None:
        """After a loop or branch, a variable holds `value` itself and not a copy."""
        for copy in self.all:
            if copy.has_source(value):
                copy.shared.add(id(value))

    def _of_shared(self) -> list[Copy]:
        """The copies of what the program can also reach in another way, and the copies of those."""
        found = [copy for copy in self.all if copy.shared]
        for copy in found:
            rest = (other for other in self.all if other not in found)
            found += [other for other in rest if any(other.has_source(result) for result, _ in copy.results)]
        return found

    def check(self) -> None:
        if any(copy.is_changed() for copy in self._of_shared()):
            raise NotConstant(
                "which object a write changes depends on an assignment in a run-time loop or branch",
                "write to the object inside the branch that chooses it, or keep the values in a tensor",
            )

    def check_identity(self, a: Any, b: Any) -> None:
        for copy in self._of_shared():
            is_asked = any(result is x for result, _ in copy.results for x in (a, b))
            if is_asked and type(a) is type(b):
                raise NotConstant(
                    "which object this is depends on an assignment in a run-time loop or branch",
                    "keep a number or a bool that says which was chosen",
                )
