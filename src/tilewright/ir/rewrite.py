"""Copies a block op by op, which is how every pass changes one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

from tilewright.ir.builder import Builder
from tilewright.ir.index import Expr
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Buffer, Grid, Op, Tiling, Value

T = TypeVar("T")
# Given a copy of an op, a rule appends what replaces it. For a value it returns the new one.
Rule = Callable[[Builder, Op], Op | None]


@cache
def attribute_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if field.init and not field.kw_only)


def attributes(op: Any) -> tuple[Any, ...]:
    return tuple(getattr(op, name) for name in attribute_names(type(op)))  # type: ignore[arg-type]


def map_exprs(item: T, function: Callable[[Expr], Expr]) -> T:
    """An attribute of an op, with `function` applied to each index expression in it."""
    mapped: Any = item
    if isinstance(item, Expr):
        mapped = function(item)
    elif isinstance(item, tuple):
        mapped = tuple(map_exprs(part, function) for part in item)
    elif isinstance(item, IndexMap | Buffer | Tiling):
        mapped = type(item)(*map_exprs(attributes(item), function))
    return mapped  # type: ignore[no-any-return]


def rewrite(
    body: Iterable[Op],
    rule: Rule = Builder.add,
    change: Callable[[Any], Any] = lambda attribute: attribute,
    outer: dict[Op, Any] | None = None,
) -> tuple[Op, ...]:
    """Pass a copy of each op to `rule`, with the new operands and with `change` applied to its attributes."""
    builder = Builder()
    replaced = dict(outer or {})

    def renew(item: Any) -> Any:
        if isinstance(item, Value):
            return replaced[item]
        if isinstance(item, tuple) and item and isinstance(item[0], Value):
            return tuple(replaced[value] for value in item)
        return change(item)

    for op in body:
        builder.locate = lambda op=op: op.location  # type: ignore[misc]
        if isinstance(op, Grid):
            copy: Op = Grid(
                change(op.tilings), rewrite(op.body, rule, change, replaced), location=op.location
            )
        else:
            copy = type(op)(*map(renew, attributes(op)), location=op.location)
        replaced[op] = rule(builder, copy)
    return tuple(builder.ops)
