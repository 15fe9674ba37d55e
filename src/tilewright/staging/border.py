"""The border between a function that is being staged and the Python objects that outlive its call.

The function never touches those. It gets a *mirror* of each object that it reaches, which records what is
read as a guard, and keeps what is written to itself. The writes are made again after every call.
This module keeps track of the mirrors, and `outside/` makes them.
"""

from __future__ import annotations

import abc
import types
from collections.abc import Callable
from typing import Any

from tilewright.staging.guards import Guards

# Takes the values to write, which are made anew for each call.
Write = Callable[[list[Any]], None]


class MirrorRecord(abc.ABC):
    """Keeps track of how a mirror differs from its original."""

    name: str

    @abc.abstractmethod
    def changes(self) -> list[Any]:
        """Empty if there are none."""

    @abc.abstractmethod
    def reset(self, changes: list[Any]) -> None:
        """Go back to a moment at which `changes` gave this."""

    @abc.abstractmethod
    def write(self) -> tuple[Write, list[Any]]:
        """What makes the same changes to the original."""

    def subject(self) -> str:
        """The user's name for what has changed."""
        return self.name

    def overwrites_a_guard(self) -> bool:
        return True


# A record of each mirror that has been written to, with its changes.
Changes = list[tuple[MirrorRecord, list[Any]]]


class Outside(abc.ABC):
    """`on_function` is told of each function that gets a mirror, and `prepare` gives what to call for one."""

    def __init__(
        self,
        is_staged: Callable[[Any], bool],
        on_function: Callable[[types.FunctionType], None],
        prepare: Callable[[Any], Any],
    ) -> None:
        self.is_staged, self.on_function, self.prepare = is_staged, on_function, prepare
        self.guards = Guards()
        self.records: list[MirrorRecord] = []
        # Those of the containers among the arguments, which must not change.
        self.arguments: list[MirrorRecord] = []
        # The one whose changes `effects` has refused.
        self.culprit: MirrorRecord | None = None
        # The arrays and tensors that have been reached.
        self.arrays: list[Any] = []
        self.namespaces: dict[int, Any] = {}
        self.metaclasses: dict[type, type] = {}
        # Both hold the original and the mirror, so that neither's address is used again.
        self._by_original: dict[int, tuple[Any, Any]] = {}
        self._by_mirror: dict[int, tuple[Any, Any]] = {}
        self._argument_mirrors: dict[int, Any] = {}

    def pair(self, original: Any, mirror: Any, *, is_guarded: bool = True) -> Any:
        """An argument that is also reached in another way gets a second mirror, as only that one records."""
        if is_guarded:
            self._by_original.setdefault(id(original), (original, mirror))
        self._by_mirror[id(mirror)] = original, mirror
        return mirror

    def has_mirror(self, original: Any) -> bool:
        return id(original) in self._by_original

    def is_mirror(self, value: Any) -> bool:
        """Whether it is a mirror, or an object from outside that needs none."""
        return id(value) in self._by_mirror

    def known_original(self, value: Any) -> Any:
        return self._by_mirror[id(value)][0] if self.is_mirror(value) else value

    def changes(self) -> Changes:
        return [
            (record, changes) for record in (*self.records, *self.arguments) if (changes := record.changes())
        ]

    def reset(self, earlier: Changes) -> None:
        wanted = dict(earlier)
        for record in dict.fromkeys([*wanted, *(record for record, _ in self.changes())]):
            record.reset(wanted.get(record, []))

    def overwritten(self) -> MirrorRecord | None:
        """Something that the function both depends on and changes."""
        return next((record for record, _ in self.changes() if record.overwrites_a_guard()), None)

    @abc.abstractmethod
    def mirror(self, value: Any, name: str) -> Any:
        """What the function gets in place of `value`. `name` is the expression that reached it."""

    @abc.abstractmethod
    def argument(self, value: Any, name: str) -> Any:
        """A compile-time argument, or a container of tensors. Dispatch already checks its contents."""

    @abc.abstractmethod
    def can_report(self) -> bool:
        """Whether the function has reached something that prints or logs."""

    @abc.abstractmethod
    def ask(self, subject: str, function: Callable[..., Any], /, *args: Any) -> Any: ...

    @abc.abstractmethod
    def copied_array(self, array: Any, name: str) -> Any: ...

    @abc.abstractmethod
    def effects(self) -> Callable[[], None] | None:
        """What makes the function's writes to the originals, if it has made any."""

    @abc.abstractmethod
    def released(self, value: Any, role: str, memo: dict[int, Any] | None = None) -> Any:
        """A value from inside as the rest of the program is to see it. `role` completes an error."""
