"""Snapshots of the Python objects that staged code can change, so that a change is seen and can be undone."""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright.staging.dependencies import is_library, names_in
from tilewright.staging.dialect import Tracked
from tilewright.staging.trace import is_user_code

UNBOUND: Any = type("Unbound", (), {})()
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
# A larger array is taken not to be written while a kernel is staged.
LARGEST_WATCHED_ARRAY = 1 << 16


class Deferred:
    """Stands in a variable for a value that is worked out when the variable is read."""

    def __init__(self) -> None:
        # The snapshots that have come across it.
        self.states: list[State] = []

    def reveal(self, value: Any, package: str) -> None:
        """Add its value to the earlier snapshots, so that they too notice and undo changes to it."""
        found = State([value], package)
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


def items_of(holder: Any) -> dict[Any, Any]:
    if type(holder) is types.CellType:
        try:
            return {None: holder.cell_contents}
        except ValueError:
            return {None: UNBOUND}
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | collections.deque):
        return dict(enumerate(holder))
    slots = (item for kind in type(holder).__mro__ for item in vars(kind).items())
    names = [name for name, slot in slots if isinstance(slot, types.MemberDescriptorType)]
    values = {name: getattr(holder, name, UNBOUND) for name in names if not name.startswith("__")}
    return {name: value for name, value in values.items() if value is not UNBOUND} | getattr(
        holder, "__dict__", {}
    )


def set_item(holder: Any, key: Any, value: Any) -> None:
    if type(holder) is types.CellType:
        holder.cell_contents = value
        if value is UNBOUND:
            del holder.cell_contents
    elif isinstance(holder, dict | list | collections.deque):
        holder[key] = value
    else:
        object.__setattr__(holder, key, value)


def _refill(holder: Any, items: Any) -> None:
    if isinstance(holder, dict | set):
        holder.clear()
        holder.update(items)
    elif isinstance(holder, list | collections.deque):
        holder.clear()
        holder.extend(items.values())
    else:
        for name in items_of(holder).keys() - items.keys():
            object.__delattr__(holder, name)
        for key, value in items.items():
            set_item(holder, key, value)


def is_same(a: Any, b: Any) -> bool:
    """Constants compare by their text, which tells the zeros apart and makes NaN equal to itself."""
    return a is b or (type(a) is type(b) and issubclass(type(a), PLAIN) and repr(a) == repr(b))


class State:
    """Everything that can be reached from `roots`. A holder is a cell, a list, a dict or an object."""

    def __init__(self, roots: Iterable[Any], package: str) -> None:
        self.holders: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self.marks: dict[Hashable, _Mark] = {}
        # The name of each cell's variable.
        self.variables: dict[int, str] = {}
        self.has_loops = False
        self._is_library = functools.cache(functools.partial(is_library, own_package=package))
        pending, seen = list(roots), dict[int, Any]()
        while pending:
            value = pending.pop()
            if not issubclass(type(value), PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                pending += self._visit(value)

    def items(self, holder: Any) -> dict[Any, Any] | None:
        return self.holders[id(holder)][1] if id(holder) in self.holders else None

    @property
    def can_be_restored(self) -> bool:
        """An iterator cannot be wound back."""
        return all(mark.undo for mark in self.marks.values())

    def changed_mark(self, other: State) -> _Mark | None:
        shared = (key for key in self.marks if key in other.marks)
        changed = [
            self.marks[k] for k in shared if not _same_token(self.marks[k].token, other.marks[k].token)
        ]
        return min(changed, key=lambda mark: mark.undo is not None, default=None)

    def restore(self, now: State) -> None:
        for holder, items in self.holders.values():
            current = items_of(holder)
            if len(current) != len(items) or any(current.get(k, now) is not v for k, v in items.items()):
                _refill(holder, items)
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
        if kind.__module__.startswith("tilewright.") or issubclass(kind, enum.Enum):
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
            return () if self._is_library(value.__module__) else [*value.__bases__, *self._class(value)]
        is_container = isinstance(
            value, types.CellType | list | dict | collections.deque | types.SimpleNamespace
        )
        if is_container or not (self._is_library(kind.__module__) or value is UNBOUND):
            self.holders[id(value)] = value, (items := items_of(value))
            return [kind, *items.values()]
        return self._opaque(value)

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        yield vars(function)
        namespace, code = function.__globals__, function.__code__
        # A library's kernels and helpers have variables like any others; only its globals are left alone.
        if is_user_code(code):
            self.variables.update(zip(map(id, function.__closure__ or ()), code.co_freevars, strict=True))
            yield from (*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__)
        module = str(namespace.get("__name__"))
        is_library = self._is_library(module)
        if not is_library or module.startswith("tilewright.ops"):
            self.has_loops |= _has_loop(code)
        if is_library:
            return
        names = [name for _, name in names_in(code)]
        spaces = [namespace]
        for space in spaces:
            for name in filter(space.__contains__, names):
                undo = functools.partial(space.__setitem__, name, value := space[name])
                self.marks[id(space), name] = _Mark(f"the global `{name}`", value, undo, space)
                if type(value) is not types.ModuleType:
                    yield value
                elif not self._is_library(value.__name__) and all(vars(value) is not s for s in spaces):
                    spaces.append(vars(value))

    def _class(self, kind: type) -> Iterator[Any]:
        for name, value in vars(kind).items():
            if not name.startswith("__") or isinstance(value, types.FunctionType):
                undo = functools.partial(setattr, kind, name, value)
                self.marks[id(kind), name] = _Mark(f"`{kind.__name__}.{name}`", value, undo, kind)
                yield value

    def _opaque(self, value: Any) -> Iterable[Any]:
        if isinstance(value, set):
            undo = functools.partial(_refill, value, list(value))
            self.marks[id(value)] = _Mark("a set", tuple(sorted(map(id, value))), undo, value)
        elif isinstance(value, np.ndarray) and value.nbytes <= LARGEST_WATCHED_ARRAY:
            undo = functools.partial(np.copyto, value, value.copy())
            self.marks[id(value)] = _Mark("a NumPy array", value.tobytes(), undo, value)
        elif isinstance(value, types.GeneratorType):
            frame = value.gi_frame
            token = (frame.f_lasti, *frame.f_locals.values()) if frame else ()
            self.marks[id(value)] = _Mark("a generator", token, None, value)
        elif isinstance(value, Iterator):
            # What it would be pickled as says how far it has come, and what it draws from.
            parts: Any = ()
            with contextlib.suppress(Exception):
                parts = value.__reduce__()[1:]
            self.marks[id(value)] = _Mark("an iterator", (operator.length_hint(value), parts), None, value)
            return [parts]
        return ()


@functools.lru_cache(maxsize=1024)
def _has_loop(code: types.CodeType) -> bool:
    """A `for` or a `while` statement; comprehensions have names such as `<listcomp>`."""
    names = (dis.opname[opcode] for opcode in code.co_code[::2])
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    is_own = not code.co_name.startswith("<") and any("JUMP_BACKWARD" in name for name in names)
    return is_own or any(map(_has_loop, inner))


def _same_token(a: Any, b: Any) -> bool:
    if a is not b and type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_same_token, a, b))
    return is_same(a, b)
