"""Runs a block, at any stage of compilation, on NumPy arrays."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tilewright.errors import InternalError
from tilewright.ir import ops
from tilewright.ir.dtypes import Kind
from tilewright.ir.index import Expr, Shape
from tilewright.ir.maps import IndexMap, identity
from tilewright.ir.numerics import cast_array
from tilewright.ir.operators import Array, identity_of
from tilewright.ir.ops import Op, Value


def interpret(body: Iterable[Op], memory: Mapping[str, Array], scalars: Mapping[str, Any]) -> None:
    """`memory` has an array for each argument and result; `scalars` has each symbol and parameter."""
    body = tuple(body)
    machine = _Machine(dict(memory), dict(scalars))
    for buffer in ops.buffers(body):
        if buffer.space is ops.Space.WORKSPACE:
            machine.memory[buffer.name] = np.zeros(machine.sizes(buffer.shape), buffer.dtype.numpy)
    with np.errstate(all="ignore"):
        machine.run(body)


class _Machine:
    def __init__(self, memory: dict[str, Array], scalars: dict[str, Any]) -> None:
        self.memory = memory
        self.scalars = scalars
        self.values: dict[Value, Array] = {}

    def run(self, body: tuple[Op, ...]) -> None:
        for op in body:
            if isinstance(op, Value):
                result = self.evaluate(op, *(self.values[operand] for operand in op.operands))
                self.values[op] = np.broadcast_to(np.asarray(result, op.dtype.numpy), self.sizes(op.shape))
            elif isinstance(op, ops.Store):
                target = self.memory[op.buffer.name]
                index, inside = self.locate(op.map, target)
                self.require(inside, op)
                target[None][(np.zeros(inside.shape, np.intp), *index)] = self.values[op.value]
            elif isinstance(op, ops.Grid):
                counts = self.sizes(tuple(tiling.count for tiling in op.tilings))
                # Backwards, so that a grid that depends on the order shows.
                for tile in itertools.product(*(range(count)[::-1] for count in counts)):
                    self.scalars.update(zip((tiling.name for tiling in op.tilings), tile, strict=True))
                    self.run(op.body)

    def evaluate(self, op: Value, *operands: Array) -> Any:
        match op:
            case ops.Constant():
                return op.value
            case ops.Parameter():
                return self.scalars[op.name]
            case ops.Iota():
                return self.over(op.shape, op.expr)
            case ops.Apply():
                return op.operator.evaluate(*operands)
            case ops.Select():
                return np.where(*operands)
            case ops.Choose():
                return np.where(self.over(op.shape, op.margin) >= 0, *operands)
            case ops.Cast():
                return cast_array(operands[0], op.to)
            case ops.Bitcast():
                return operands[0].view(op.to.numpy)
            case ops.Reindex():
                return self.gather(op.map, operands[0])[0]
            case ops.Reduce():
                wide = np.float64 if op.dtype.kind is Kind.FLOAT else op.dtype.numpy
                start = np.array(identity_of(op.combiner, op.dtype), wide)
                fold: Any = op.combiner.evaluate
                return fold.reduce(operands[0], op.axes, wide, initial=start).astype(op.dtype.numpy)
            case ops.Load():
                values, inside = self.gather(op.map, self.memory[op.buffer.name])
                self.require(inside | op.guarded, op)
                return values
        raise InternalError(f"the interpreter has no meaning for {type(op).__name__}")

    def sizes(self, shape: Shape) -> tuple[int, ...]:
        return tuple(int(extent.evaluate(self.scalars)) for extent in shape)

    def over(self, shape: Shape, expr: Expr) -> Array:
        """`expr` at every element of `shape`, in a form that broadcasts to it."""
        axes = np.indices(self.sizes(shape), np.int64, sparse=True)
        value = expr.evaluate(self.scalars | {f"d{axis}": at for axis, at in enumerate(axes)})
        return np.asarray((value + 2**63) % 2**64 - 2**63 if isinstance(value, int) else value, np.int64)

    def locate(self, map: IndexMap, array: Array) -> tuple[tuple[Array, ...], Array]:
        """A fancy index into `array`, and where it is in range."""
        index = tuple(self.over(map.shape, entry) for entry in map.index)
        inside = np.ones(self.sizes(map.shape), bool)
        for entry, extent in zip(index, array.shape, strict=True):
            inside &= (entry >= 0) & (entry < extent)
        return index, inside

    def gather(self, map: IndexMap, array: Array) -> tuple[Array, Array]:
        """A copy of the mapped elements, with zero for those out of range."""
        if map == identity(map.shape) and self.sizes(map.shape) == array.shape:
            return array.copy(), np.array(True)
        index, inside = self.locate(map, array)
        zero = np.zeros((), array.dtype)
        if array.size == 0:
            return zero, inside
        clipped = tuple(np.clip(entry, 0, size - 1) for entry, size in zip(index, array.shape, strict=True))
        return np.where(inside, array[clipped], zero), inside

    def require(self, inside: Array, op: ops.Load | ops.Store) -> None:
        if not inside.all():
            raise InternalError(f"an unguarded access to `{op.buffer.name}` is out of range")
