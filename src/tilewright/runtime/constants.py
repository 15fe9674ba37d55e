"""Compile-time values as dictionary keys."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from tilewright.ir.dtypes import DType, find_dtype

# Types whose values are their own keys.
PLAIN = (type(None), bool, int, str, bytes, type(...), range, DType)
_BY_IDENTITY = (type, enum.Enum, types.ModuleType, types.BuiltinFunctionType, np.ufunc)
_DEEPEST = 12


class NotConstant(Exception):
    """The value could change without a trace, so nothing may be compiled for it."""


class _Identity:
    """Holds its object, so that no other can take its address."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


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
    if isinstance(value, types.SimpleNamespace):
        return [vars(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type | DType):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else None


def snapshot(value: Any) -> Any:
    """A constant that later changes to its containers and records leave as it is."""
    if type(value) in (tuple, list, set):
        return type(value)(map(snapshot, value))
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, types.SimpleNamespace):
        names = list(vars(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type | DType):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    else:
        return value
    copied = copy.copy(value)
    for name in names:
        object.__setattr__(copied, name, snapshot(getattr(value, name)))
    return copied


def freeze(value: Any, *, strict: bool = True, depth: int = 0) -> Hashable:
    """Equal for values that stage alike. Unless `strict`, an unknown object stands for itself."""
    kind: Any = type(value)
    if kind in PLAIN:
        return kind, value
    if isinstance(value, float | np.number | np.bool_):
        return kind, repr(value)  # which tells -0.0 from 0.0, and makes NaN equal itself
    if isinstance(value, _BY_IDENTITY):
        return _Identity(value)
    inner = _parts(value)
    if inner is None and (dtype := find_dtype(value)):
        return kind, dtype.name
    if strict and (inner is None or depth > _DEEPEST):
        raise NotConstant(kind.__name__)
    if inner is None or depth > _DEEPEST:
        return _Identity(value)
    head: Hashable = kind
    if isinstance(value, types.FunctionType):
        # A lambda is a new object each time that its line runs, yet the same function.
        head, strict, depth = (value.__code__, _Identity(value.__globals__)), False, max(depth, _DEEPEST - 5)
    return head, *(freeze(part, strict=strict, depth=depth + 1) for part in inner)
