"""Tuples, lists and dicts of tensors as flat lists."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Tree(NamedTuple):
    """The shape of a container; `None` in its place stands for a leaf."""

    kind: Any
    keys: tuple[Any, ...]
    children: tuple[Tree | None, ...]


def contains(value: Any, wanted: Callable[[Any], Any]) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(contains(item, wanted) for item in (value.values() if isinstance(value, dict) else value))
    return bool(wanted(value))


def flatten(value: Any, leaves: list[Any], opens: Callable[[Any], bool]) -> Tree | None:
    """Append the leaves of `value`; a container for which `opens` is false is one leaf."""
    if not isinstance(value, tuple | list | dict) or not opens(value):
        leaves.append(value)
        return None
    items = value if isinstance(value, dict) else dict(enumerate(value))
    return Tree(type(value), tuple(items), tuple(flatten(item, leaves, opens) for item in items.values()))


def unflatten(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    items = [unflatten(child, leaves) for child in tree.children]
    if issubclass(tree.kind, dict):
        return dict(zip(tree.keys, items, strict=True))
    return tree.kind(*items) if hasattr(tree.kind, "_fields") else tree.kind(items)


def leaf_names(tree: Tree | None, name: str) -> Iterator[str]:
    if tree is None:
        yield name
    else:
        for key, child in zip(tree.keys, tree.children, strict=True):
            yield from leaf_names(child, f"{name}[{key!r}]")
