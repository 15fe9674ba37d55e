"""Local rewrites that change no bit of any result, and removal of repeated and dead ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

from tilewright.ir import dtypes, maps, ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import Kind
from tilewright.ir.index import ZERO
from tilewright.ir.operators import identity_of
from tilewright.ir.ops import Buffer, Op, Value
from tilewright.ir.rewrite import attributes, rewrite


def simplify(body: tuple[Op, ...]) -> tuple[Op, ...]:
    return _live_ops(rewrite(body, _Simplifier().visit), set())


class _Simplifier:
    def __init__(self) -> None:
        self.known: dict[tuple[Any, ...], Value] = {}
        self.last_store: dict[Buffer, Op] = {}

    def visit(self, builder: Builder, op: Op) -> Op | None:
        if isinstance(op, Value):
            op = _rewritten(builder, op)
            if op.serial <= (builder.ops[-1].serial if builder.ops else -1):
                return op
            key = (builder, type(op), attributes(op), self._context(op))
            if key not in self.known:
                self.known[key] = builder.add(op)
            return self.known[key]
        if isinstance(op, ops.Store):
            copies_itself = (builder, ops.Load, (op.buffer, op.map, False), self.last_store.get(op.buffer))
            if ZERO in op.map.shape or self.known.get(copies_itself) is op.value:
                return None
            self.last_store[op.buffer] = op
        return builder.add(op)

    def _context(self, op: Value) -> Hashable:
        """What else must agree for two ops with equal attributes to be one."""
        if isinstance(op, ops.Load):
            return self.last_store.get(op.buffer)
        return repr(op.value) if isinstance(op, ops.Constant) else None  # 0.0 equals -0.0


def _rewritten(builder: Builder, op: Value) -> Value:
    """An op that is already in the block, or a new one that is not, with the same value."""
    if ZERO in op.shape and not isinstance(op, ops.Reindex):
        return ops.Reindex(builder.constant(0, op.dtype), maps.broadcast((), op.shape))
    match op:
        case ops.Reindex(source=source, map=view) if view == maps.identity(source.shape):
            return source
        case ops.Reindex(source=ops.Reindex(source=source, map=first), map=view):
            return _rewritten(builder, ops.Reindex(source, first.then(view)))
        case ops.Reduce(source=source) if ZERO in source.shape:
            return builder.broadcast(builder.constant(identity_of(op.combiner, op.dtype), op.dtype), op.shape)
        case ops.Cast(source=ops.Cast(source=source, to=wide), to=back) if _round_trips(source, wide, back):
            return source
        case ops.Cast(source=ops.Iota(expr=expr) as iota, to=to) if iota.dtype is dtypes.int64:
            # Few processors convert vectors of 64-bit integers.
            if to is not dtypes.int32 and expr.low >= -(2**31) and expr.high < 2**31:
                return ops.Cast(builder.add(ops.Iota(dtypes.int32, iota.shape, expr)), to)
        case ops.Bitcast(source=ops.Bitcast(source=source), to=to):
            return source if source.dtype is to else ops.Bitcast(source, to)
    return op


def _round_trips(source: Value, wide: dtypes.DType, back: dtypes.DType) -> bool:
    """Widening and then narrowing back changes nothing, except that float8 saturates an infinity."""
    widens = wide.kind is back.kind and wide.itemsize > back.itemsize
    return source.dtype is back and widens and (back.kind is Kind.INTEGER or back.itemsize > 1)


def _live_ops(body: tuple[Op, ...], used: set[Op]) -> tuple[Op, ...]:
    live: list[Op] = []
    for op in reversed(body):
        if isinstance(op, ops.Grid):
            op = dataclasses.replace(op, body=_live_ops(op.body, used))
            if not op.body:
                continue
        if op in used or not isinstance(op, Value):
            used.update(op.operands)
            live.append(op)
    return tuple(reversed(live))
