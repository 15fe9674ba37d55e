"""Takes apart containers of a known structure in straight-line code, which costs far less than `flatten`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.runtime.dynamo import hidden_from_dynamo
from tilewright.runtime.source import Source
from tilewright.runtime.tensors import library_of
from tilewright.runtime.trees import Tree, attributes_of, contains, entries_of, is_container


def unpacker(
    trees: Sequence[Tree | None],
    leaves: Sequence[Any],
    call: Callable[..., Any],
    otherwise: Callable[..., Any],
) -> Callable[..., Any]:
    """Passes the leaves to `call` if the trees and types are as here, and else the values to `otherwise`."""
    source, numbers = Source(), itertools.count()
    parameters = [f"v{next(numbers)}" for _ in trees]
    decline = f"return {source.name(otherwise)}({', '.join(parameters)})"
    body: list[str] = []
    found: list[str] = []

    def unpack(tree: Tree | None, name: str) -> None:
        if tree is None:
            found.append(name)
            return
        body.append(f"if type({name}) is not {source.name(tree.kind)}: {decline}")
        if issubclass(tree.kind, tuple | list):
            differs, items = f"len({name}) != {len(tree.keys)}", name
        else:
            convert = source.name(entries_of if issubclass(tree.kind, dict) else attributes_of)
            convert = "" if tree.kind is dict else convert
            body.append(f"items = {convert}({name})")
            differs, items = f"tuple(items) != {source.name(tree.keys)}", "items.values()"
        children = [f"v{next(numbers)}" for _ in tree.children]
        body.extend([f"if {differs}: {decline}", f"[{', '.join(children)}] = {items}"])
        for child, own in zip(tree.children, children, strict=True):
            unpack(child, own)

    for tree, name in zip(trees, parameters, strict=True):
        unpack(tree, name)
    pairs = list(zip(found, leaves, strict=True))
    differs = [f"type({name}) is not {source.name(type(leaf))}" for name, leaf in pairs]
    # A container of constants may have come to hold a tensor.
    holds = f"{source.name(contains)}({{}}, {source.name(library_of)})"
    differs += [holds.format(name) for name, leaf in pairs if is_container(leaf)]
    body += [f"if {' or '.join(differs)}: {decline}", f"return {source.name(call)}({', '.join(found)})"]
    return hidden_from_dynamo(source.function("unpack", parameters, body))
