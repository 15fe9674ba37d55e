"""Copies everything that a program can reach into plain data, and compares two such copies.

Taking a snapshot runs none of the program's own code.
"""

import array
import cmath
import collections
import contextvars
import decimal
import enum
import fractions
import functools
import io
import itertools
import operator
import random
import threading
import types
from typing import NamedTuple

import numpy as np

OWN_MODULES = ("program", "user_module")
# Sums and powers may round differently.
TOLERANCE = 1e-9


class Node(NamedTuple):
    kind: str
    parts: dict


class Array(NamedTuple):
    kind: str
    values: list


def _generator_state(generator):
    return dict(generator.gi_frame.f_locals) if generator.gi_frame else None


def _cell_contents(cell):
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


_ITERATORS = tuple(type(iter(items)) for items in ([], (), range(0)))
_TEXTS = (decimal.Decimal, fractions.Fraction, range, slice, itertools.count, bytearray, array.array)
# What a library's object holds, apart from its attributes.
_CONTENTS = (
    (_TEXTS, repr),
    (_ITERATORS, operator.length_hint),
    (types.GeneratorType, _generator_state),
    (types.CellType, _cell_contents),
    (types.MethodType, lambda method: (method.__self__, method.__func__)),
    (types.MappingProxyType, dict),
    (functools.partial, lambda partial: (partial.func, partial.args, partial.keywords)),
    (random.Random, lambda generator: hash(generator.getstate()[1])),
    (np.random.Generator, lambda generator: generator.bit_generator.state),
    (io.StringIO, io.StringIO.getvalue),
    (contextvars.ContextVar, lambda variable: variable.get(None)),
    (BaseException, lambda error: error.args),
)
_WITH_ATTRIBUTES = (types.SimpleNamespace, collections.ChainMap, collections.UserDict, threading.local)


def snapshot(value, *, aliases=True):
    """With `aliases`, an object that is met again is recorded as that, and not as its contents."""
    return _Walk(aliases).copy(value)


class _Walk:
    def __init__(self, aliases):
        self.aliases, self.seen = aliases, {}

    def copy(self, value):
        # `isinstance` would ask a stand-in for its `__class__`.
        kind = type(value)
        if value is None or kind in (bool, int, float, complex, str, bytes):
            return value
        if issubclass(kind, (np.ndarray, np.generic)):
            if value.dtype == object:
                return self.copy(value.tolist())
            return (
                Array(f"{value.dtype}{value.shape}", value.ravel().tolist()) if value.ndim else value.item()
            )
        if issubclass(kind, enum.Enum):
            return f"{kind.__name__}.{value._name_}"
        if not _is_own(value) and callable(value) and hasattr(value, "__wrapped__"):
            return self.copy(value.__wrapped__)
        if id(value) in self.seen:
            return f"object {self.seen[id(value)][0]} again"
        # The entry keeps the object alive, so that its id is not used again.
        self.seen[id(value)] = len(self.seen), value
        node = Node(kind.__name__, {name: self.copy(part) for name, part in _parts(value)})
        if not self.aliases or issubclass(kind, (tuple, frozenset, *_TEXTS)) or not node.parts:
            del self.seen[id(value)]
        return node


def _is_own(value):
    kind = type(value)
    if kind is types.FunctionType:
        return value.__globals__.get("__name__") in OWN_MODULES
    if kind is types.ModuleType:
        return value.__name__ in OWN_MODULES or value.__spec__ is None
    return (value if issubclass(kind, type) else kind).__module__ in OWN_MODULES


def _parts(value):
    kind = type(value)
    if issubclass(kind, dict):
        items = collections.OrderedDict.items if kind is collections.OrderedDict else dict.items
        yield from ((f"[{_key(key)}]", item) for key, item in items(value))
        yield " order", " ".join(_key(key) for key, _ in items(value))
    elif issubclass(kind, list | tuple | collections.deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif issubclass(kind, set | frozenset):
        yield "", " ".join(sorted(map(_key, value)))
    if contents := _reader_of(kind):
        yield "", contents(value)
    if _is_own(value) or issubclass(kind, _WITH_ATTRIBUTES):
        yield from ((f".{name}", part) for name, part in _attributes(value))


@functools.lru_cache
def _reader_of(kind):
    return next((contents for kinds, contents in _CONTENTS if issubclass(kind, kinds)), None)


def _key(key):
    if issubclass(type(key), tuple):
        return f"({', '.join(map(_key, key))})"
    if issubclass(type(key), np.generic):
        key = key.item()
    return repr(key) if key is None or type(key) in (bool, int, float, str) else type(key).__name__


def _attributes(value):
    kind = type(value)
    own = kind.__getattribute__(value, "__dict__") if kind.__dictoffset__ or kind is threading.local else {}
    yield from sorted((name, part) for name, part in own.items() if not name.startswith(("__", "_abc_")))
    if kind is types.FunctionType:
        yield "__defaults__", (value.__defaults__, value.__kwdefaults__)
        yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    elif not issubclass(kind, type | types.ModuleType):
        yield "__class__", kind
        for name in getattr(kind, "__slots__", ()):
            try:
                yield name, object.__getattribute__(value, name)
            except AttributeError:
                continue


def difference(got, want, path="", *, elements=True):
    """Where two snapshots first differ, or `None`. Without `elements`, what arrays hold is left out."""
    if type(got) is type(want) is Node and got.kind == want.kind:
        for name in want.parts | got.parts:
            pair = got.parts.get(name, "<absent>"), want.parts.get(name, "<absent>")
            if found := difference(*pair, path + name, elements=elements):
                return found
        return None
    if type(got) is type(want) is Array and got.kind == want.kind:
        if not elements or all(map(_same, got.values, want.values)):
            return None
    elif type(got) is Array and type(want) in (bool, int, float) and path.startswith("the result"):
        # A number on one path and a tensor on another is a tensor on both.
        if got.values and all(_same(value, want) for value in got.values):
            return None
    elif _same(got, want):
        return None
    return f"{path} is {_brief(got)}, not {_brief(want)}"


def _same(got, want):
    """A kernel returns a number as itself or as an array with no axes, so numbers are compared by value."""
    if got == want:
        return True
    if type(want) not in (float, complex) or type(got) not in (int, float, complex):
        return False
    if cmath.isnan(got) or cmath.isnan(want):
        return cmath.isnan(got) and cmath.isnan(want)
    return cmath.isclose(got, want, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def _brief(part):
    if type(part) is Node:
        return f"a {part.kind}"
    return (f"{part.kind} {part.values}" if type(part) is Array else repr(part))[:120]
