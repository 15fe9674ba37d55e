"""Tells which grids are the same code on other buffers."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from tilewright.ir import ops
from tilewright.ir.index import Axis, Binary, Condition, Expr, Unknown
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Buffer, Grid, Op, Tiling
from tilewright.ir.rewrite import attribute_names, attributes, bound_in


class Structure:
    """A grid with numbers for its buffers and its own variables. Sizes and the host's variables keep names.

    Grids with equal keys are the same once each of one's `names` is put for the other's at its place.
    """

    def __init__(self, grid: Grid) -> None:
        self._own = {unknown.name for unknown in bound_in([grid])}
        self._numbers: dict[str, int] = {}
        self._values: dict[Op, int] = {}
        self._exprs: dict[Expr, Hashable] = {}
        self.key = self._op(grid)
        self.names = list(self._numbers)

    def _number(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def _op(self, op: Op) -> Hashable:
        parts: list[Hashable] = [type(op)]
        for name in attribute_names(type(op)):  # type: ignore[arg-type]
            if name in op.REGIONS:
                parts.append(tuple(map(self._op, getattr(op, name))))
            elif name != "remarks":
                parts.append(self._key(getattr(op, name)))
        if isinstance(op, ops.Fallible | ops.Asserted):  # its failure shows the line
            parts.append(op.location)
        self._values[op] = len(self._values)
        return tuple(parts)

    def _key(self, item: Any) -> Hashable:
        match item:
            case Op():
                return self._values.get(item, item)
            case Expr():
                if item not in self._exprs:
                    self._exprs[item] = self._key(tuple(item.terms.items()))
                return self._exprs[item]
            case tuple():
                return tuple(map(self._key, item))
            case Unknown():
                name = self._number(item.name) if item.name in self._own else item.name
                return name, item.interval, self._key(item.limit), item.is_data
            case Axis():
                return item.name, self._key(item.extent)
            case Binary():
                return item.operator, self._key(item.left), self._key(item.right)
            case Buffer():
                layout = item.shape, item.strides, item.base, item.handle, item.is_passed
                return self._number(item.name), item.dtype.name, item.space, item.alignment, self._key(layout)
            case Tiling():
                return self._number(item.name), self._key(item.extent), item.tile
            case IndexMap() | Condition():
                return self._key(attributes(item))
            case float():  # which tells the zeros apart
                return repr(item)
        return item  # type: ignore[no-any-return]
