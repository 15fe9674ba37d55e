"""Finds what a function and its helpers can read from outside, so that a change to it is noticed.

That is their globals, closure variables, defaults and imports; the items of every container among those;
and, of every object among them, each attribute whose name occurs anywhere in the code.
"""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime.signature import Change
from tilewright.runtime.source import Source
from tilewright.staging.dialect import Tracked

_ABSENT = object()
# Python calls these without naming them.
_IMPLICIT = ("__call__", "__init__", "__post_init__", "__getitem__", "__getattr__", "__iter__")
_WITHOUT_STATE = (type(None), int, float, bytes, range, np.generic, np.dtype, types.BuiltinFunctionType)


class _Reading(NamedTuple):
    """`test` is Python that is true once `{holder}` no longer gives `{value}`."""

    test: str
    holder: Any
    value: Any
    # The attribute or global that `{name}` stands for.
    name: str
    # What the user calls it.
    subject: str

    def changed(self, source: Source) -> str:
        named = {"holder": self.holder, "value": self.value, "absent": _ABSENT, "differ": _items_differ}
        # A subclass of `str`, such as an enum, has a `repr` of its own.
        literal = str.__repr__(self.name)
        change = Change(self.test.format(name=literal, **{key: source.name(x) for key, x in named.items()}))
        change.subject = self.subject
        return change


def watch(roots: Iterable[Any]) -> Callable[[], Callable[[Source], list[str]]]:
    """Call before staging, and call the result afterwards for the conditions that make a variant outdated.

    What staging itself changes, such as a counter or a log, is left out.
    """
    roots = list(roots)
    before = _Search(roots).readings

    def settle() -> Callable[[Source], list[str]]:
        source = Source()
        tests = "".join(f"{reading.changed(source)}, " for reading in before.values())
        changes = source.function("changes", [], [f"return ({tests})"])() if before else ()
        unstable = {key for key, changed in zip(before, changes, strict=True) if changed}
        # Searched again, since staging may have imported more.
        stable = [reading for key, reading in _Search(roots).readings.items() if key not in unstable]
        return lambda source: [reading.changed(source) for reading in stable]

    return settle


class _Search:
    def __init__(self, roots: list[Any]) -> None:
        self.readings: dict[tuple[int, str, str], _Reading] = {}
        self.own_package = package_of(roots[0])
        self.names = dict.fromkeys(_IMPLICIT)
        self.pending = list(roots)
        # The path of names by which each value was first reached.
        self.subjects: dict[int, str] = {}
        visited: dict[int, Any] = {}
        # Each object with attributes, and how many of the names have been looked up on it.
        holders: list[list[Any]] = []
        while self.pending:
            while self.pending:
                value = self.pending.pop()
                if id(value) not in visited:
                    visited[id(value)] = value
                    holders += [[value, 0]] * self._visit(value)
            names = list(self.names)
            for entry in holders:
                for name in names[entry[1] :]:
                    self._attribute(entry[0], name)
                entry[1] = len(names)

    def _read(self, expression: str, holder: Any, value: Any, name: str = "") -> None:
        self._note(f"{expression} is not {{value}}", holder, value, name)
        self.subjects.setdefault(id(value), self._subject(holder, name))
        self.pending.append(value)

    def _note(self, test: str, holder: Any, value: Any, name: str = "") -> None:
        reading = _Reading(test, holder, value, name, self._subject(holder, name))
        self.readings.setdefault((id(holder), test, name), reading)

    def _subject(self, holder: Any, name: str) -> str:
        return ".".join(filter(None, [self.subjects.get(id(holder)), name]))

    def _visit(self, value: Any) -> bool:
        """Returns whether its attributes are to be watched."""
        if value is _ABSENT or isinstance(value, _WITHOUT_STATE):
            return False
        if isinstance(value, str):
            self.names |= dict.fromkeys([value] * value.isidentifier())  # it may go to `getattr`
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self.pending += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self.pending += [value.func, value.args, value.keywords]
        elif isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            self.pending += [getattr(value, name, None) for name in ("fget", "func", "__func__")]
        elif isinstance(value, np.ndarray):
            self._note("{holder}.tobytes() != {value}", value, value.tobytes())
        elif hasattr(type(value), "__torch_function__"):
            with contextlib.suppress(Exception):  # not every tensor has a version
                self._note("{holder}._version != {value}", value, value._version)
        elif isinstance(value, types.ModuleType | type):
            return not is_library(getattr(value, "__module__", value.__name__), self.own_package)
        else:
            return self._object(value)
        return False

    def _object(self, value: Any) -> bool:
        if isinstance(value, tuple | list | dict | set | frozenset):
            self.pending += (items := _items(value))
            if not isinstance(value, tuple | frozenset):
                self._note("{differ}({holder}, {value})", value, items)
            if type(value).__module__ == "builtins":
                return False
        if isinstance(value, Tracked):
            self.names |= dict.fromkeys(vars(value))
            return True
        if dataclasses.is_dataclass(value):
            self.names |= dict.fromkeys(field.name for field in dataclasses.fields(value))
        self.pending += [type(value), inspect.getattr_static(value, "__wrapped__", None)]
        return not type(value).__module__.startswith("tilewright.")

    def _attribute(self, holder: Any, name: str) -> None:
        declared = inspect.getattr_static(holder, name, _ABSENT)
        if name in _IMPLICIT and not isinstance(declared, types.FunctionType):
            return
        self.pending.append(declared)
        with contextlib.suppress(Exception):
            value = getattr(holder, name)
            if value is getattr(holder, name):  # or else it is made on each use, from what is watched
                self._read("getattr({holder}, {name}, {absent})", holder, value, name)

    def _function(self, function: types.FunctionType) -> None:
        self.pending.append(getattr(function, "__wrapped__", None))
        if gradients := getattr(function, "_gradients", None):  # a kernel may get a backward at any time
            self._note("{holder}.rule is not {value}", gradients, gradients.rule)
        namespace, code = function.__globals__, function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                self._read("{holder}.cell_contents", cell, cell.cell_contents, name)
        if is_library(namespace.get("__name__"), self.own_package):
            return
        self._note("{holder}.__code__ is not {value}", function, code)
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                self._read(f"{{holder}}.{defaults}", function, getattr(function, defaults))
        for use, name in names_in(code):
            if use == "global":
                self._read("{holder}.get({name}, {absent})", namespace, namespace.get(name, _ABSENT), name)
            elif use == "import":
                package = namespace.get("__package__") or ""
                candidates = (name, name.partition(".")[0], f"{package}.{name}".rstrip("."))
                self.pending += [sys.modules.get(candidate) for candidate in candidates]
            else:
                self.names[name] = None


def package_of(function: Any) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def is_library(module: object, own_package: str) -> bool:
    """Installed code, which nobody rebinds, unless the kernel is itself part of it."""
    package = str(module).partition(".")[0]
    if package == "tilewright":
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = package in sys.stdlib_module_names or "-packages/" in file
    return is_installed and package not in (own_package, "__main__")


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _items_differ(container: Any, before: list[Any]) -> bool:
    now = _items(container)
    return len(now) != len(before) or any(map(operator.is_not, now, before))


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> list[tuple[str, str]]:
    """Each "global", "import" and "attribute" that the code, or code within it, names."""
    return list(dict.fromkeys(_scan(code)))


def _scan(code: types.CodeType) -> Iterator[tuple[str, str]]:
    uses = {"LOAD_GLOBAL": "global", "LOAD_NAME": "global", "IMPORT_NAME": "import"}
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            yield uses.get(instruction.opname, "attribute"), instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _scan(constant)
        for text in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(text, str) and text.isidentifier():
                yield "attribute", text
