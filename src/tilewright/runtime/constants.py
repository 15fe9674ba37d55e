"""Compile-time values as dictionary keys."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from tilewright.ir.dtypes import DType, find_dtype
from tilewright.runtime.trees import attributes_of

T = TypeVar("T")
# Types whose values are their own keys.
PLAIN = (type(None), bool, int, str, bytes, type(...), range, DType)
_BY_IDENTITY = (type, enum.Enum, types.ModuleType, types.BuiltinFunctionType, np.ufunc)
_MAX_DEPTH = 12


class NotFreezable(Exception):
    """The value could change without a trace, so nothing may be compiled for it."""


class Keyed:
    """All the constants of a call as one leaf, for a front end with its own rule of which stage alike.

    Caches keep only `key`. Reports list `constants`, which has the user's by name.
    """

    key: Hashable
    constants: Mapping[str, Any]


class _Identity:
    """Holds its object, so that no other can take its address."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class _WeakIdentity:
    """For an object such as a method's `self`, which a kernel must not keep alive."""

    def __init__(self, value: object) -> None:
        self.reference, self.address = weakref.ref(value), id(value)

    def __hash__(self) -> int:
        return self.address

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WeakIdentity) and other.reference is self.reference


def _weak_parts(key: Hashable) -> Iterator[_WeakIdentity]:
    if isinstance(key, _WeakIdentity):
        yield key
    elif isinstance(key, tuple):
        for part in key:
            yield from _weak_parts(part)


def is_held_weakly(value: Any) -> bool:
    return isinstance(freeze(value, strict=False), _WeakIdentity)


def is_dead(key: Hashable) -> bool:
    """Whether it holds the frozen form of an object that has gone, so that no call will have it again."""
    return any(part.reference() is None for part in _weak_parts(key))


_watchers: dict[tuple[int, int], weakref.ref[Any]] = {}


def when_dead(key: Hashable, owner: T, forget: Callable[[T], None]) -> None:
    """Has `forget(owner)` called when `key` dies. It does not keep `owner` alive either."""
    for part in _weak_parts(key):
        place, weak_owner = (id(owner), part.address), weakref.ref(owner)

        def call(_: Any, place: tuple[int, int] = place, weak_owner: Any = weak_owner) -> None:
            _watchers.pop(place, None)
            if (alive := weak_owner()) is not None:
                forget(alive)

        _watchers[place] = weakref.ref(part.reference(), call)


def is_record(value: Any) -> bool:
    """Whether calls are told apart by what it holds, and not by which object it is."""
    is_container = issubclass(type(value), tuple | list | dict | set | frozenset | types.SimpleNamespace)
    return is_container or _has_fields(value)


def _has_fields(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def _attributes(value: Any) -> dict[str, Any]:
    return attributes_of(value) if _has_fields(value) else getattr(value, "__dict__", {})


def _parts(value: Any) -> list[Any] | None:
    """What a container, a record or a function is made of."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, types.FunctionType):
        captured = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                captured.append(cell.cell_contents)
        return [value.__defaults__, value.__kwdefaults__, getattr(value, "__wrapped__", None), *captured]
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if is_record(value):
        return []
    return [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else None


def snapshot(value: Any) -> Any:
    """A constant that later changes to its containers and records leave as it is."""
    if type(value) in (tuple, list, set):
        return type(value)(map(snapshot, value))
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if not (isinstance(value, types.SimpleNamespace) or _has_fields(value)):
        return value
    copied = copy.copy(value)
    for name, item in _attributes(value).items():
        object.__setattr__(copied, name, snapshot(item))
    return copied


def exact_text(value: Any) -> str:
    """Tells the zeros apart and makes a NaN equal itself, as `repr` does, and also has the sign of a NaN."""
    if isinstance(value, float | complex | np.inexact) and value != value:
        signs = np.signbit([value.real, value.imag])
        return f"{value!r} with signs {signs}" if signs.any() else repr(value)
    return repr(value)


def freeze(value: Any, *, strict: bool = True, depth: int = 0) -> Hashable:
    """Equal for values that stage alike. Unless `strict`, an unknown object stands for itself."""
    kind: Any = type(value)
    if kind in PLAIN:
        return kind, value
    if issubclass(kind, Keyed):
        key: Hashable = value.key
        return key
    if isinstance(value, float | np.number | np.bool_):
        return kind, exact_text(value)
    if isinstance(value, _BY_IDENTITY):
        return _Identity(value)
    inner = _parts(value)
    if inner is None and (dtype := find_dtype(value)):
        return kind, dtype.name
    is_object = inner is None and kind.__module__ != "builtins" and not hasattr(kind, "__dlpack__")
    if is_object and kind.__weakrefoffset__:
        return _WeakIdentity(value)
    if strict and not is_object and (inner is None or depth > _MAX_DEPTH):
        raise NotFreezable(kind.__name__)
    if inner is None or depth > _MAX_DEPTH:
        return _Identity(value)
    head: Hashable = kind
    if is_record(value) and kind not in (tuple, list, dict):
        fields = {field.name for field in dataclasses.fields(value)} if _has_fields(value) else None
        # What a dataclass has beside its fields may be anything.
        head = (
            kind,
            *(
                (name, freeze(item, strict=strict and (fields is None or name in fields), depth=depth + 1))
                for name, item in _attributes(value).items()
            ),
        )
    if isinstance(value, types.FunctionType):
        # A lambda is a new object each time that its line runs, yet the same function.
        head, strict, depth = (
            (value.__code__, _Identity(value.__globals__)),
            False,
            max(depth, _MAX_DEPTH - 5),
        )
    return head, *(freeze(part, strict=strict, depth=depth + 1) for part in inner)
