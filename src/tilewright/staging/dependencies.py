"""Finds the globals and closure variables that a function and its helpers read, to notice changes."""

from __future__ import annotations

import dis
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tilewright.runtime.constants import freeze, parts
from tilewright.runtime.source import Source

_ABSENT = object()
# Libraries whose functions and constants nobody rebinds.
_SETTLED = frozenset({"tilewright", "numpy", "torch", "ml_dtypes", *sys.stdlib_module_names}) - {"__main__"}


@dataclass(frozen=True)
class _Reading:
    """`template`, filled in with the name of `holder`, gave `value` or else something that froze to it."""

    template: str
    holder: Any
    value: Any
    frozen: bool = False

    def changed(self, source: Source) -> str:
        now = self.template.format(source.name(self.holder), absent=source.name(_ABSENT))
        if self.frozen:
            return f"{source.name(freeze)}({now}, strict=False) != {source.name(self.value)}"
        return f"{now} is not {source.name(self.value)}"


class Dependencies:
    """Make it before staging, and call `settle` afterwards."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._readings: dict[tuple[int, str], _Reading] = {}
        self._visited: dict[int, Any] = {}
        self._pending = list(roots)
        while self._pending:
            self._visit(self._pending.pop())

    def settle(self) -> Callable[[Source], list[str]]:
        """Leaves out what staging itself changed, such as a counter or a log."""
        source = Source()
        conditions = "".join(f"{reading.changed(source)}, " for reading in self._readings.values())
        changes = source.function("changes", [], [f"return ({conditions})"])() if conditions else ()
        stable = [
            reading for reading, changed in zip(self._readings.values(), changes, strict=True) if not changed
        ]
        return lambda source: [reading.changed(source) for reading in stable]

    def _note(self, reading: _Reading) -> None:
        self._readings.setdefault((id(reading.holder), reading.template), reading)

    def _visit(self, value: Any) -> None:
        if id(value) in self._visited or isinstance(value, types.ModuleType):
            return
        self._visited[id(value)] = value
        if isinstance(value, types.FunctionType) and not _is_settled(value.__globals__.get("__name__")):
            self._read_by(value)
        elif isinstance(value, type):
            if not _is_settled(value.__module__):
                self._pending += [
                    *value.__bases__,
                    *(getattr(v, "__func__", v) for v in vars(value).values()),
                ]
        elif (inner := parts(value)) is not None:
            self._pending += [*inner, type(value)]
        elif not _is_settled(type(value).__module__):
            self._pending += [type(value), *getattr(value, "__dict__", {}).values()]

    def _read_by(self, function: types.FunctionType) -> None:
        self._note(_Reading("{}.__code__", function, function.__code__))
        self._pending += [function.__defaults__, function.__kwdefaults__]
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for is_global, name, *attributes in _paths(function.__code__):
            if is_global:
                value = function.__globals__.get(name, _ABSENT)
                self._note(_Reading(f"{{}}.get({name!r}, {{absent}})", function.__globals__, value))
            elif name in cells and (value := _contents(cells[name])) is not _ABSENT:
                self._note(_Reading("{}.cell_contents", cells[name], value))
            else:
                continue
            self._follow(value, attributes)

    def _follow(self, value: Any, attributes: list[str]) -> None:
        """Along `config.model.eps`; whatever the path ends at may be looked into in any way."""
        for attribute in attributes:
            if value is _ABSENT or (isinstance(value, types.ModuleType) and _is_settled(value.__name__)):
                return
            member = getattr(value, attribute, _ABSENT)
            if member is not getattr(value, attribute, _ABSENT):  # a method, or computed on each use
                break
            self._note(_Reading(f"getattr({{}}, {attribute!r}, {{absent}})", value, member))
            value = member
        self._pending.append(value)
        if value is not _ABSENT and _can_change(value):
            self._note(_Reading("{}", value, freeze(value, strict=False), frozen=True))


def _is_settled(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _SETTLED


def _can_change(value: Any) -> bool:
    """Whether it can stage differently while it stays the same object. Functions are watched by name."""
    if isinstance(value, tuple | frozenset):
        return any(map(_can_change, value))
    if isinstance(value, types.FunctionType | type | types.ModuleType) or hasattr(value, "__wrapped__"):
        return False
    return parts(value) is not None or hasattr(value, "__dlpack__") or not _is_settled(type(value).__module__)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


@lru_cache(maxsize=1024)
def _paths(code: types.CodeType) -> list[tuple[Any, ...]]:
    """`(is_global, name, *attributes)` for each outer variable that the code, or code within it, loads."""
    return list(dict.fromkeys(_scan(code)))


def _scan(code: types.CodeType) -> Iterator[tuple[Any, ...]]:
    path: tuple[Any, ...] = ()
    for instruction in dis.get_instructions(code):
        if path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG":
            yield from [path] * bool(path)
            starts = instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
            path = (instruction.opname != "LOAD_DEREF", instruction.argval) if starts else ()
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _scan(constant)
