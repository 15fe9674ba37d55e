"""Run-time integers as index expressions: conditions, branches, and cells of memory that hold them.

A condition is a *margin*, which holds where it is not negative.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from tilewright.ir import dtypes, ops
from tilewright.ir.index import ONE, ZERO, Binary, Expr, as_expr
from tilewright.ir.maps import IndexMap, identity
from tilewright.ir.ops import Space, Value
from tilewright.staging.trace import current

Integer = Expr | int
ALWAYS, NEVER = ZERO, -ONE


def least(*candidates: Integer) -> Expr:
    """Simplified by ranges alone, as proofs would take longer than they save."""
    result, *others = map(as_expr, candidates)
    for other in others:
        if (other - result).low < 0:
            result = other if (result - other).low >= 0 else Binary("min", result, other).expr
    return result


def most(*candidates: Integer) -> Expr:
    result, *others = map(as_expr, candidates)
    for other in others:
        if (result - other).low < 0:
            result = other if (other - result).low >= 0 else Binary("max", result, other).expr
    return result


def all_of(*margins: Integer) -> Expr:
    open_ones = [margin for margin in map(as_expr, margins) if margin.low < 0]
    return NEVER if any(margin.high < 0 for margin in open_ones) else least(*open_ones or [ALWAYS])


def any_of(*margins: Integer) -> Expr:
    open_ones = [margin for margin in map(as_expr, margins) if margin.high >= 0]
    return ALWAYS if any(margin.low >= 0 for margin in open_ones) else most(*open_ones or [NEVER])


def negated(margin: Expr) -> Expr:
    return -margin - 1


def equal(a: Integer, b: Integer) -> Expr:
    return all_of(as_expr(a) - b, as_expr(b) - a)


def unequal(a: Integer, b: Integer) -> Expr:
    return any_of(as_expr(a) - b - 1, as_expr(b) - a - 1)


def within(value: Integer, low: Integer, high: Integer) -> Expr:
    return all_of(as_expr(value) - low, as_expr(high) - value)


def is_multiple(value: Expr, unit: int) -> Expr:
    return -(value % unit)


def bit_of(margin: Expr) -> Expr:
    return least(most(margin + 1, 0), 1)


def choice(margin: Expr, yes: Integer, no: Integer) -> Expr:
    yes, no = as_expr(yes), as_expr(no)
    return bound(no + bit_of(margin) * (yes - no), min(yes.low, no.low), max(yes.high, no.high))


def rounded_up(value: Expr, unit: int) -> Expr:
    return (value + unit - 1) // unit * unit


def bound(expr: Integer, low: float = -math.inf, high: float = math.inf) -> Expr:
    """Clamped to a range, and given a name unless it is short."""
    expr = as_expr(expr)
    if expr.constant is not None or expr.low >= high or expr.high <= low:
        return as_expr(int(min(max(expr.low, low), high)))
    is_short = len(expr.terms) <= 3 and not any(isinstance(atom, Binary) for atom in expr.atoms)
    if is_short and low <= expr.low and expr.high <= high:
        return expr
    return read_integer(iota(expr), max(low, expr.low), min(high, expr.high))


def iota(expr: Expr, shape: tuple[Expr, ...] = (), dtype: dtypes.DType = dtypes.int64) -> Value:
    return current().builder.add(ops.Iota(dtype, shape, expr))


def read_integer(value: Value, low: float = -math.inf, high: float = math.inf) -> Expr:
    # A range that 64 bits may not hold says nothing, as the arithmetic wraps.
    if low <= -(2**63) or high >= 2**63:
        low, high = (low if low > -(2**63) and high == math.inf else -math.inf), math.inf
    return current().bind(value, low=low, limit=as_expr(int(high)) if math.isfinite(high) else None)


@contextlib.contextmanager
def when(margin: Expr) -> Iterator[None]:
    trace, home = current(), current().block
    if margin.low < 0:
        trace.branch(margin >= 0)
    yield
    trace.enter(home)


def cases(margin: Expr) -> Iterator[bool]:
    """Yields within each side of a branch that can be taken."""
    for holds, side in ((True, margin), (False, negated(margin))):
        if side.high >= 0:
            with when(side):
                yield holds


def iterations(count: Integer) -> contextlib.AbstractContextManager[Expr]:
    return contextlib.nullcontext(ZERO) if count == 1 else current().looping(as_expr(count))


def leave_loop() -> None:
    current().builder.add(ops.Break())


def scratch(name: str, dtype: dtypes.DType, *shape: Integer) -> ops.Buffer:
    return ops.local_buffer(current().fresh(name), dtype, tuple(map(as_expr, shape)), Space.SCRATCH)


class Cells:
    """Integers that a core keeps, from 0 to `high`. Their numbers must be in range."""

    def __init__(self, name: str, count: int = 1, high: int = 2**40, *, is_cleared: bool = True) -> None:
        self.high = high
        self._buffer = ops.overlay(scratch(name, dtypes.int64, count), dtypes.int64)
        if is_cleared:
            self.clear()

    def clear(self) -> None:
        builder, shape = current().builder, self._buffer.shape
        whole = IndexMap((), (ZERO,)) if shape == (ONE,) else identity(shape)
        builder.add(ops.Store(self._buffer, whole, iota(ZERO)))

    def __getitem__(self, number: Integer) -> Expr:
        load = ops.Load(self._buffer, IndexMap((), (as_expr(number),)))
        return read_integer(current().builder.add(load), 0, self.high)

    def __setitem__(self, number: Integer, value: Integer) -> None:
        current().builder.add(ops.Store(self._buffer, IndexMap((), (as_expr(number),)), iota(as_expr(value))))
