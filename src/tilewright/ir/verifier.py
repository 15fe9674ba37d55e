"""Checks that a block is well formed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilewright.errors import InternalError
from tilewright.ir import dtypes, maps, ops
from tilewright.ir.index import Expr, Shape, axes_of
from tilewright.ir.location import format_location
from tilewright.ir.ops import Op, Value
from tilewright.ir.rewrite import unknowns_of


def verify(body: Iterable[Op], defined: Iterable[Op] = (), bound: Iterable[str] = ()) -> None:
    """`bound` has the names of the unknowns that are in scope."""
    known, names = set(defined), set(bound)
    for op in body:
        if isinstance(op, ops.Bind):
            names.add(op.variable.name)
        free = sorted(set(unknowns_of(op)) - names)
        general = [
            (known.issuperset(op.operands), "operands come first"),
            (not free, f"every unknown is bound, as {free} are not"),
        ]
        for holds, rule in [*general, *_rules(op)]:
            if not holds:
                error = InternalError(f"a {type(op).__name__} op breaks the rule that {rule}")
                error.where = format_location(op.location)
                raise error
        for block in op.blocks:
            verify(block, known, names | {tiling.name for tiling in ops.tilings_of(op)})
        known.add(op)


def _rules(op: Op) -> Iterator[tuple[bool, str]]:
    def closed(shape: Shape, *exprs: Expr) -> tuple[bool, str]:
        return axes_of(exprs) <= axes_of(maps.coordinates(shape)), "every axis is bound"

    def fits(shape: Shape, *values: Value) -> tuple[bool, str]:
        return all(value.shape in (shape, ()) for value in values), "operands have its shape or none"

    def alike(first: Value, *others: Value) -> tuple[bool, str]:
        return all(other.dtype is first.dtype for other in others), "operands have one dtype"

    match op:
        case ops.Apply(operator=operator) | ops.Reduce(combiner=operator):
            dtype = op.operands[0].dtype
            yield dtype.compute is dtype and dtype.kind in operator.kinds, "the operator takes the dtype"
            yield alike(*op.operands)
            if isinstance(op, ops.Apply):
                yield fits(op.shape, *op.operands)
            else:
                yield op.order is ops.Order.OPEN or len(op.axes) == 1, "an ordered reduction has one axis"
        case ops.Select():
            yield op.condition.dtype is dtypes.bool_, "the condition is boolean"
            yield from (alike(op.yes, op.no), fits(op.shape, *op.operands))
        case ops.Asserted():
            yield op.holds.dtype is dtypes.bool_, "the condition is boolean"
            yield fits(op.shape, *op.operands)
        case ops.Choose():
            yield from (
                alike(op.yes, op.no),
                fits(op.shape, *op.operands),
                closed(op.shape, op.condition.slack),
            )
        case ops.Iota():
            yield closed(op.shape, op.expr)
        case ops.Cast(source=Value(dtype=source), to=to):
            direct = (
                source.compute is to or to.compute is source or (source.compute, to.compute) == (source, to)
            )
            yield direct and dtypes.bool_ not in (source, to), "a cast takes one step between numbers"
        case ops.Bitcast():
            yield op.source.dtype.itemsize == op.to.itemsize, "a bitcast keeps the size"
        case ops.Matmul(a=a, b=b):
            yield alike(a, b)
            yield a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2], "the operands' shapes fit"
        case ops.Scan():
            yield op.dtype.compute is op.dtype and op.dtype.kind in op.combiner.kinds, "it takes the dtype"
        case ops.Sort():
            yield op.source.dtype in (dtypes.uint32, dtypes.uint64), "keys are unsigned words"
        case ops.Bind() | ops.Print():
            yield fits((), *op.operands)
        case ops.Reindex() | ops.Load() | ops.Store() | ops.Scatter():
            rank = len(op.source.shape if isinstance(op, ops.Reindex) else op.buffer.shape)
            yield len(op.map.index) == rank, "an index has an entry for each axis"
            yield closed(op.map.shape, *op.map.index)
            if isinstance(op, ops.Gather | ops.Scatter):
                yield all(index.dtype is dtypes.int64 for index in op.indices), "indices are int64"
                yield fits(op.map.shape, *op.indices)
            if isinstance(op, ops.Store):
                yield not op.guarded or op.buffer.base is not None, "only a store to an overlay is guarded"
            if isinstance(op, ops.Store | ops.Scatter):
                yield op.value.dtype is op.buffer.dtype, "a stored value has the buffer's dtype"
                yield fits(op.map.shape, op.value)
