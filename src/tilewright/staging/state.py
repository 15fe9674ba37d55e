"""Snapshots of the Python objects that staged code can change, so that a change is seen and can be undone."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import gc
import operator
import pickle
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright.staging.dialect import Tracked
from tilewright.staging.frames import is_user_code
from tilewright.staging.guards import is_immutable, is_same
from tilewright.staging.holders import items_of, refill
from tilewright.staging.outside import trust
from tilewright.staging.outside.classes import MirroredType, is_written_in_python
from tilewright.staging.outside.functions import Globals
from tilewright.staging.outside.mirroring import Counted
from tilewright.staging.trace import current


class Deferred:
    """Stands in a variable for a value that is worked out when the variable is read."""

    def __init__(self) -> None:
        # The snapshots that have come across it.
        self.states: list[Snapshot] = []

    def reveal(self, value: Any) -> None:
        """Add its value to the earlier snapshots, so that they too notice and undo changes to it."""
        found = Snapshot([value], sees_outside=False)
        for state in self.states if found.holders or found.marks else ():
            # Each has its own copy of the items, as the end of a loop edits them.
            state.holders = {
                key: (it, dict(items)) for key, (it, items) in found.holders.items()
            } | state.holders
            state.marks = found.marks | state.marks
            state.variables |= found.variables

    def use(self) -> Any:
        raise NotImplementedError

    def reachable(self) -> list[Any]:
        raise NotImplementedError


class _Mark(NamedTuple):
    """Something whose changes can be noticed but not carried. Not all can be undone."""

    what: str
    token: Any
    undo: Callable[[], Any] | None
    # Keeps the identity in the mark's key from being reused.
    subject: Any


class Snapshot:
    """Everything made in the function that can be reached from `roots`, and the writes to what was not."""

    def __init__(self, roots: Iterable[Any], *, sees_outside: bool = True) -> None:
        self.holders: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self.marks: dict[Hashable, _Mark] = {}
        # The name of each cell's variable.
        self.variables: dict[int, str] = {}
        # How many variables, and how many other objects, refer to each object.
        self.variable_references, self.references = collections.Counter[int](), collections.Counter[int]()
        outside, pending, seen = current().outside, list(roots), dict[int, Any]()
        if sees_outside:
            changes = outside.changes()
            token = tuple((record, *items) for record, items in changes)
            what = f"`{changes[-1][0].subject()}`" if changes else ""
            self.marks[None] = _Mark(what, token, functools.partial(outside.reset, changes), outside)
            pending.append(token)
        self.references.update(map(id, pending))
        while pending:
            value = pending.pop()
            if not (is_immutable(value) or id(value) in seen or outside.is_mirror(value)):
                seen[id(value)] = value
                pending += (found := list(self._visit(value)))
                is_variable = issubclass(type(value), types.CellType | Deferred)
                (self.variable_references if is_variable else self.references).update(map(id, found))

    def items(self, holder: Any) -> dict[Any, Any] | None:
        return self.holders[id(holder)][1] if id(holder) in self.holders else None

    @property
    def can_be_restored(self) -> bool:
        """An iterator cannot be wound back."""
        return all(mark.undo for mark in self.marks.values())

    def changed_mark(self, other: Snapshot) -> _Mark | None:
        shared = (key for key in self.marks if key in other.marks)
        changed = [
            self.marks[key]._replace(what=other.marks[key].what or self.marks[key].what)
            for key in shared
            if not _same_token(self.marks[key].token, other.marks[key].token)
        ]
        return min(changed, key=lambda mark: mark.undo is not None, default=None)

    def restore(self, now: Snapshot) -> None:
        for holder, items in self.holders.values():
            current = items_of(holder)
            if list(current) != list(items) or any(current.get(k, now) is not v for k, v in items.items()):
                refill(holder, items)
        for key, mark in self.marks.items():
            if mark.undo and key in now.marks and not _same_token(mark.token, now.marks[key].token):
                mark.undo()

    def _visit(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, Deferred):
            value.states.append(self)
            return value.reachable()  # type: ignore[no-any-return]
        if issubclass(kind, Tracked):
            self.holders[id(value)] = value, (items := items_of(value))
            return items.values()
        if kind is Counted:
            self.marks[id(value)] = _Mark("an iterator", value.count, None, value)
        if _is_inert(kind):
            return ()
        if kind is types.FunctionType:
            return self._function(value)
        if kind in (types.MethodType, types.BuiltinMethodType):
            return [getattr(value, "__func__", None), value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property | staticmethod | classmethod):
            return [getattr(value, name, None) for name in ("fget", "fset", "__func__")]
        if isinstance(value, tuple | frozenset):
            return [kind, *value]
        if isinstance(value, type):
            return () if trust.is_trusted(value) else [*value.__bases__, *self._class(value)]
        if kind is types.CellType or (is_written_in_python(kind) and not isinstance(value, set | bytearray)):
            self.holders[id(value)] = value, (items := items_of(value))
            return [kind, *items.values()]
        return self._opaque(value)

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        is_inside = type(function.__globals__) is Globals
        if is_inside or trust.is_trusted(function):
            yield vars(function) if is_inside else vars(function).get("__wrapped__")
            if is_user_code(code := function.__code__):
                self.variables.update(zip(map(id, function.__closure__ or ()), code.co_freevars, strict=True))
                yield from (*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__)

    def _class(self, kind: type) -> Iterator[Any]:
        for name, value in vars(kind).items():
            if not name.startswith("__") or isinstance(value, types.FunctionType):
                undo = functools.partial(setattr, kind, name, value)
                self.marks[id(kind), name] = _Mark(f"`{kind.__name__}.{name}`", value, undo, kind)
                yield value

    def _opaque(self, value: Any) -> Iterable[Any]:
        if isinstance(value, set):
            undo = functools.partial(refill, value, list(value))
            self.marks[id(value)] = _Mark("a set", tuple(sorted(map(id, value))), undo, value)
        elif isinstance(value, np.ndarray):
            undo = functools.partial(np.copyto, value, value.copy())
            self.marks[id(value)] = _Mark("a NumPy array", value.tobytes(), undo, value)
        elif isinstance(value, np.random.Generator):
            return [value.bit_generator]
        elif isinstance(value, types.GeneratorType):
            frame = value.gi_frame
            token = (frame.f_lasti, *frame.f_locals.values()) if frame else ()
            self.marks[id(value)] = _Mark("a generator", token, None, value)
            return [part for part in gc.get_referents(value) if isinstance(part, Iterator)]  # of its loops
        elif isinstance(value, Iterator):
            # What it would be pickled as says how far it has come, and what it draws from.
            parts: Any = (object(),)
            with contextlib.suppress(Exception):
                parts = value.__reduce__()[1:]
            self.marks[id(value)] = _Mark("an iterator", (operator.length_hint(value), parts), None, value)
            return [parts]
        elif not isinstance(value, types.ModuleType):
            # The state of any other native object, such as a random generator, shows in its pickle too.
            with contextlib.suppress(Exception):
                can_undo = hasattr(value, "__setstate__")
                restore = functools.partial(value.__setstate__, value.__getstate__()) if can_undo else None
                self.marks[id(value)] = _Mark(
                    f"a {type(value).__name__}", pickle.dumps(value), restore, value
                )
        return ()


@functools.lru_cache(maxsize=256)
def _is_inert_class(kind: type) -> bool:
    is_constant = trust.has_constant_instances(kind) and not issubclass(kind, Iterator)
    return is_constant or issubclass(kind, enum.Enum) or trust.package_of(kind) in ("logging", "torch")


def _is_inert(kind: type) -> bool:
    """Whether staging takes its instances not to change. The cache must not keep a mirror alive."""
    return issubclass(kind, enum.Enum) if isinstance(kind, MirroredType) else _is_inert_class(kind)


def _same_token(a: Any, b: Any) -> bool:
    if a is not b and type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_same_token, a, b))
    return is_same(a, b)
