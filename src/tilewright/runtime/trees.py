"""Tuples, lists, dicts and dataclasses of tensors as flat lists."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# A dataclass that is nested more deeply is not looked into, as it may hold itself.
_MAX_DEPTH = 8
_ATTRIBUTE = "<attribute>"


class Tree(NamedTuple):
    """The shape of a container; `None` in its place stands for a leaf."""

    kind: Any
    keys: tuple[Any, ...]
    children: tuple[Tree | None, ...]


def is_dataclass(value: Any) -> bool:
    """An instance of one of the user's."""
    kind = type(value)
    return hasattr(kind, "__dataclass_fields__") and not kind.__module__.startswith("tilewright.")


def is_container(value: Any) -> bool:
    return isinstance(value, tuple | list | dict) or is_dataclass(value)


def attributes_of(record: Any) -> dict[str, Any]:
    """Those of a dataclass, whether they are fields or not."""
    if hasattr(record, "__dict__") and not hasattr(record, "__slots__"):
        return dict(vars(record))
    names = (field.name for field in dataclasses.fields(record) if hasattr(record, field.name))
    return {name: getattr(record, name) for name in names} | getattr(record, "__dict__", {})


def entries_of(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Its items, and then any attributes that an instance of a subclass has."""
    own = dict(getattr(mapping, "__dict__", {}))
    if isinstance(mapping, collections.defaultdict):
        own["default_factory"] = mapping.default_factory
    return {**mapping, **{(_ATTRIBUTE, name): x for name, x in own.items()}} if own else mapping


def _rebuilt_mapping(kind: Any, entries: dict[Any, Any]) -> Any:
    """Its `__init__` has run once already."""
    base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
    made = base.__new__(kind) if not issubclass(kind, collections.defaultdict) else kind.__new__(kind)
    for key, item in entries.items():
        if type(key) is tuple and key[:1] == (_ATTRIBUTE,):
            object.__setattr__(made, key[1], item)
        else:
            base.__setitem__(made, key, item)
    return made


def contains(value: Any, wanted: Callable[[Any], Any], depth: int = 0) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(contains(x, wanted, depth) for x in (value.values() if isinstance(value, dict) else value))
    if wanted(value):
        return True
    return depth < _MAX_DEPTH and is_dataclass(value) and contains(attributes_of(value), wanted, depth + 1)


def flatten(value: Any, leaves: list[Any], opens: Callable[[Any], bool], depth: int = 0) -> Tree | None:
    """Append the leaves of `value`; a container for which `opens` is false is one leaf."""
    if isinstance(value, tuple | list | dict) and opens(value):
        items = entries_of(value) if isinstance(value, dict) else dict(enumerate(value))
    elif depth < _MAX_DEPTH and is_dataclass(value) and opens(value):
        items, depth = attributes_of(value), depth + 1
    else:
        leaves.append(value)
        return None
    return Tree(type(value), tuple(items), tuple(flatten(x, leaves, opens, depth) for x in items.values()))


def unflatten(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    kind, items = tree.kind, [unflatten(child, leaves) for child in tree.children]
    if issubclass(kind, tuple | list):
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if issubclass(kind, dict):
        entries = dict(zip(tree.keys, items, strict=True))
        return entries if kind is dict else _rebuilt_mapping(kind, entries)
    record = object.__new__(kind)  # its `__init__` has run once already
    for name, item in zip(tree.keys, items, strict=True):
        object.__setattr__(record, name, item)
    return record


def with_kinds(tree: Tree | None, convert: Callable[[Any], Any]) -> Tree | None:
    """With `convert` applied to each container's class and keys."""
    if tree is None:
        return None
    children = tuple(with_kinds(child, convert) for child in tree.children)
    return Tree(convert(tree.kind), tuple(map(convert, tree.keys)), children)


def leaf_names(tree: Tree | None, name: str) -> Iterator[str]:
    if tree is None:
        yield name
    else:
        has_items = issubclass(tree.kind, tuple | list | dict)
        for key, child in zip(tree.keys, tree.children, strict=True):
            yield from leaf_names(child, f"{name}[{key!r}]" if has_items else f"{name}.{key}")
