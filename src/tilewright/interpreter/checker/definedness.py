"""Follows undefined elements through values. Each carries the number of its cause; 0 is for a defined one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.interpreter.evaluate import Machine
from tilewright.ir import ops
from tilewright.ir.dtypes import Kind
from tilewright.ir.location import Location
from tilewright.ir.operators import Array
from tilewright.ir.rules import Related


class Cause(NamedTuple):
    """`why` completes "undefined, because ..."."""

    why: str
    location: Location = ()
    # The last store that put it into an argument or a result, and the tile that made that store.
    store: Location = ()
    tile: str = ""

    @property
    def related(self) -> Related | None:
        return Related("it comes from", self.location) if self.location else None


class Causes:
    def __init__(self) -> None:
        self._all = [Cause("")]
        self._numbers: dict[Cause, int] = {}

    def __getitem__(self, number: int) -> Cause:
        return self._all[number]

    def number(self, cause: Cause) -> int:
        if cause not in self._numbers:
            self._numbers[cause] = len(self._all)
            self._all.append(cause)
        return self._numbers[cause]

    def updated(self, numbers: Array, **changes: object) -> Array:
        """The same causes with some of their fields changed."""
        present, positions = np.unique(numbers, return_inverse=True)
        changed = [number and self.number(self[number]._replace(**changes)) for number in present.tolist()]  # type: ignore[arg-type]
        return np.array(changed, np.int32)[positions].reshape(numbers.shape)


def propagated(machine: Machine, op: ops.Value, causes: Sequence[Array]) -> Array:
    """Those of a value that does not read memory, given its operands'. Each has its value's shape."""
    match op:
        case ops.Select():
            return np.maximum(causes[0], np.where(machine.values[op.condition], *causes[1:]))
        case ops.Choose():
            return np.where(machine.over(op.shape, op.margin) >= 0, *causes)
        case ops.Reindex():
            return machine.reindexed(op.map, causes[0])
        case ops.Reduce() if op.combiner.name == "bitwise_or" and op.dtype.kind is Kind.INTEGER:
            # It packs bits. A word of which some are defined may be read for just those.
            return np.asarray(causes[0].min(op.axes))
        case ops.Reduce():
            return np.asarray(causes[0].max(op.axes, initial=0))
        case ops.Matmul():
            rows, columns = (
                causes[0].max(-1, initial=0)[..., None],
                causes[1].max(-2, initial=0)[..., None, :],
            )
            causes = [rows, columns, *causes[2:]]
        case ops.Scan():
            return np.maximum.accumulate(causes[0], op.axis)
        case ops.Sort():
            return np.asarray(causes[0].max(op.axis, keepdims=True, initial=0))
    return functools.reduce(np.maximum, causes)
