"""Runs a block, at any stage of compilation, on NumPy arrays."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tilewright.errors import InternalError
from tilewright.ir import ops
from tilewright.ir.bounds import capacity
from tilewright.ir.dtypes import Kind
from tilewright.ir.index import Expr, Shape
from tilewright.ir.maps import IndexMap, identity
from tilewright.ir.numerics import cast_array, format_number
from tilewright.ir.operators import Array, identity_of
from tilewright.ir.ops import Op, Value


def interpret(body: Iterable[Op], memory: Mapping[str, Array], scalars: Mapping[str, Any]) -> None:
    """`memory` has an array for each argument and result; `scalars` has each symbol and parameter."""
    body = tuple(body)
    machine = _Machine(dict(memory), dict(scalars))
    machine.allocate(body, ops.Space.WORKSPACE)
    with np.errstate(all="ignore"):
        machine.run(body)


def _wrapped(value: Any) -> Any:
    """As 64 bits hold it. Arrays wrap by themselves."""
    return (value + 2**63) % 2**64 - 2**63 if isinstance(value, int) else value


class _LoopEnded(Exception):
    pass


class _Machine:
    def __init__(self, memory: dict[str, Array], scalars: dict[str, Any]) -> None:
        self.memory = memory
        self.scalars = scalars
        self.values: dict[Value, Array] = {}
        self.in_grid = False

    def allocate(self, body: tuple[Op, ...], space: ops.Space) -> None:
        """Fresh memory is all ones, which is NaN in every float dtype, so that reading it shows."""
        for buffer in ops.buffers(body):
            if buffer.space is space:
                array = np.empty(self.sizes(tuple(map(capacity, buffer.shape))), buffer.dtype.numpy)
                array.reshape(-1).view(np.uint8)[:] = 1 if buffer.dtype.kind is Kind.BOOL else 0xFF
                self.memory[buffer.name] = array

    def array(self, buffer: ops.Buffer) -> Array:
        used: Any = (*map(slice, self.sizes(buffer.shape)), ...)
        return self.memory[buffer.name][used]  # type: ignore[no-any-return]

    def run(self, body: tuple[Op, ...]) -> None:
        for op in body:
            operands = [self.values[operand] for operand in op.operands]
            if isinstance(op, Value):
                result = np.asarray(self.evaluate(op, *operands), op.dtype.numpy)
                self.values[op] = np.broadcast_to(result, self.sizes(op.shape))
            else:
                self.execute(op, *operands)

    def execute(self, op: Op, *operands: Array) -> None:
        match op:
            case ops.Store():
                target = self.array(op.buffer)
                index, inside = self.locate(op.map, target)
                self.require(inside, op)
                target[None][(np.zeros(inside.shape, np.intp), *index)] = operands[0]
            case ops.Grid():
                self.run_grid(op)
            case ops.Loop():
                with contextlib.suppress(_LoopEnded):
                    for number in range(self.integer(op.tiling.count)):
                        self.scalars[op.tiling.name] = number
                        self.run(op.body)
            case ops.Break():
                raise _LoopEnded
            case ops.If():
                self.run(op.body if self.integer(op.margin) >= 0 else op.otherwise)
            case ops.Bind(variable=variable):
                value = int(operands[0].astype(np.int64))
                value = value if variable.limit is None else min(value, self.integer(variable.limit))
                self.scalars[variable.name] = int(max(value, variable.interval[0]))
            case ops.Check() if self.integer(op.margin) < 0:
                raise op.error(map(self.integer, op.values))
            case ops.Print():
                shown = [format_number(x, value.dtype) for x, value in zip(operands, op.values, strict=True)]
                print(*itertools.chain(*zip(op.texts, [*shown, ""], strict=True)), sep="", end="", flush=True)

    def run_grid(self, grid: ops.Grid) -> None:
        nested, self.in_grid = self.in_grid, True
        # Backwards, so that a grid that depends on the order shows; but what it prints comes in order.
        step = 1 if any(isinstance(op, ops.Print) for op in ops.walk(grid.body)) else -1
        for tile in itertools.product(*(range(self.integer(t.count))[::step] for t in grid.tilings)):
            self.scalars.update(zip((tiling.name for tiling in grid.tilings), tile, strict=True))
            if not nested:
                self.allocate(grid.body, ops.Space.SCRATCH)
            self.run(grid.body)
        self.in_grid = nested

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
            case ops.Matmul():
                exact = np.float64 if op.dtype.kind is Kind.FLOAT else np.int64
                a, b, *addend = (operand.astype(exact) for operand in operands)
                return sum(addend, start=a @ b).astype(op.dtype.numpy)
            case ops.Scan():
                wide = np.float64 if op.dtype.kind is Kind.FLOAT else op.dtype.numpy
                fold = op.combiner.evaluate
                return fold.accumulate(operands[0], op.axis, wide).astype(op.dtype.numpy)
            case ops.Sort():
                order = np.argsort(operands[0], op.axis, kind="stable")
                return order.take(np.arange(self.integer(op.count)), op.axis)
            case ops.Scatter():
                return self.scatter(op, *operands)
            case ops.Gather():
                valid = self.fill_slots(op, operands)
                values = self.gather(op.map, self.array(op.buffer))[0]
                return np.where(valid, values, np.zeros_like(values))
            case ops.Load():
                values, inside = self.gather(op.map, self.array(op.buffer))
                self.require(inside | op.guarded, op)
                return values
        raise InternalError(f"the interpreter has no meaning for {type(op).__name__}")

    def fill_slots(self, op: ops.Gather | ops.Scatter, indices: Iterable[Array]) -> Array:
        """Returns where all of them are in range."""
        valid = np.array(True)
        for slot, index, extent in zip(ops.slots_of(op), indices, self.sizes(op.extents), strict=True):
            self.scalars[slot.name] = index
            valid = valid & (index >= 0) & (index < extent)
        return valid

    def scatter(self, op: ops.Scatter, value: Array, *indices: Array) -> Array:
        valid, target = self.fill_slots(op, indices), self.array(op.buffer)
        index, inside = self.locate(op.map, target)
        inside &= valid
        places = tuple(np.broadcast_to(entry, inside.shape)[inside] for entry in (np.array(0), *index))
        values = np.broadcast_to(value, inside.shape)[inside]
        previous = np.zeros(inside.shape, target.dtype)
        if not op.adds:
            target[None][places] = values
            return previous
        before, compute = np.zeros_like(values), op.dtype.compute
        for number, place in enumerate(zip(*places, strict=True)):
            before[number] = target[None][place]
            old, more = (cast_array(x[number : number + 1], compute) for x in (before, values))
            target[None][place] = cast_array(old + more, op.dtype)[0]
        previous[inside] = before
        return previous

    def integer(self, expr: Expr) -> int:
        return int(expr.evaluate(self.scalars, _wrapped))

    def sizes(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.integer, shape))

    def over(self, shape: Shape, expr: Expr) -> Array:
        """`expr` at every element of `shape`, in a form that broadcasts to it."""
        axes = np.indices(self.sizes(shape), np.int64, sparse=True)
        value = expr.evaluate(self.scalars | {f"d{axis}": at for axis, at in enumerate(axes)}, _wrapped)
        return np.asarray(value, np.int64)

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
