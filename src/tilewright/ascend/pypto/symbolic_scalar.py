"""Integers that are known only when a kernel runs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

from tilewright.ascend.pypto._errors import misuse
from tilewright.ascend.pypto._state import notes
from tilewright.errors import ShapeError
from tilewright.ir.index import ONE, ZERO, Expr, as_expr, maximum, minimum, outcome
from tilewright.language.integers import bound
from tilewright.staging.trace import is_staging


class NotConcrete(ShapeError):
    """As a `ShapeError`, it is final: staging does not unroll a loop to get the value."""


def is_scalar(value: Any) -> bool:
    return isinstance(value, SymbolicScalar | numbers.Integral)


def expr_of(value: Any, what: str = "this") -> Expr:
    if isinstance(value, SymbolicScalar):
        return value._expr
    if not isinstance(value, numbers.Integral):
        raise misuse(f"{what} must be an integer or a SymbolicScalar, not {value!r}")
    return as_expr(int(value))


def size_of(expr: Expr) -> Any:
    """An `int` if it is constant. A size of zero may be that of a dynamic axis, so it stays a scalar."""
    return expr.constant or SymbolicScalar(expr)


def truth_of(margin: Expr) -> SymbolicScalar:
    """1 where `margin >= 0`, and else 0."""
    holds = outcome(margin)
    truth = SymbolicScalar(minimum(maximum(margin + 1, ZERO), ONE) if holds is None else holds)
    truth._comparison = margin if holds is None else None
    return truth


def _binary(function: Callable[[Expr, Expr], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: SymbolicScalar, other: Any) -> Any:
        if not is_scalar(other):
            return NotImplemented
        result = function(expr_of(other), self._expr) if reflected else function(self._expr, expr_of(other))
        return SymbolicScalar(result)

    return method


def _comparison(margin: Callable[[Expr], Expr]) -> Callable[..., Any]:
    def method(self: SymbolicScalar, other: Any) -> Any:
        return truth_of(margin(self._expr - expr_of(other))) if is_scalar(other) else NotImplemented

    return method


class SymbolicScalar:
    def __init__(self, value: Any = 0, named_value: Any = None) -> None:
        """A name alone makes a symbol that nothing binds, which reads as zero."""
        value = (named_value or 0) if isinstance(value, str) else value
        self._expr: Expr = value if isinstance(value, Expr) else expr_of(value, "a SymbolicScalar's value")
        if self._expr.is_unwieldy and is_staging():
            self._expr = bound(self._expr, self._expr.low if self._expr.low > -(2**63) else -math.inf)
        self._comparison: Expr | None = None
        # Of a loop's index: margins that are not negative in its first iteration, and in its last.
        self._ends: tuple[Expr, Expr] | None = None

    @property
    def _margin(self) -> Expr:
        """Not negative where it is true."""
        return maximum(self._expr, -self._expr) - 1 if self._comparison is None else self._comparison

    __add__ = __radd__ = _binary(Expr.__add__)
    __mul__ = __rmul__ = _binary(Expr.__mul__)
    __sub__, __rsub__ = _binary(Expr.__sub__), _binary(Expr.__sub__, reflected=True)
    __floordiv__ = __truediv__ = _binary(Expr.__floordiv__)
    __rfloordiv__ = __rtruediv__ = _binary(Expr.__floordiv__, reflected=True)
    __mod__, __rmod__ = _binary(Expr.__mod__), _binary(Expr.__mod__, reflected=True)
    __ge__, __gt__ = _comparison(lambda gap: gap), _comparison(lambda gap: gap - 1)
    __le__, __lt__ = _comparison(lambda gap: -gap), _comparison(lambda gap: -gap - 1)
    __eq__ = _comparison(lambda gap: minimum(gap, -gap))
    __ne__ = _comparison(lambda gap: maximum(gap, -gap) - 1)
    __hash__ = object.__hash__

    def __neg__(self) -> SymbolicScalar:
        return SymbolicScalar(-self._expr)

    def __abs__(self) -> SymbolicScalar:
        return self.max(-self)

    def __pos__(self) -> SymbolicScalar:
        return self

    def __invert__(self) -> SymbolicScalar:
        return truth_of(-self._margin - 1)

    def __and__(self, other: SymInt) -> SymbolicScalar:
        return truth_of(minimum(self._margin, cond(other)._margin))

    def __or__(self, other: SymInt) -> SymbolicScalar:
        return truth_of(maximum(self._margin, cond(other)._margin))

    __rand__, __ror__ = __and__, __or__

    def min(self, other: SymInt) -> SymbolicScalar:
        return SymbolicScalar(minimum(self._expr, expr_of(other)))

    def max(self, other: SymInt) -> SymbolicScalar:
        return SymbolicScalar(maximum(self._expr, expr_of(other)))

    def as_variable(self) -> None:
        pass

    def simplify(self) -> SymbolicScalar:
        return self

    def is_concrete(self) -> bool:
        return self._expr.constant is not None

    is_immediate = is_concrete

    def is_symbol(self) -> bool:
        return self._expr.atom is not None and not self.is_expression()

    def is_expression(self) -> bool:
        return not self.is_concrete() and not hasattr(self._expr.atom, "name")

    def concrete(self) -> int:
        if self._expr.constant is None:
            raise NotConcrete(
                "a SymbolicScalar has no value while its kernel is compiled",
                "loop over it with `pypto.loop`, and branch on it with `if`",
            )
        return self._expr.constant

    __int__ = __index__ = concrete

    def __bool__(self) -> bool:
        rehearsal = notes().rehearsal if is_staging() else None
        return bool(self.concrete() if rehearsal is None or self.is_concrete() else rehearsal.answer())

    def __repr__(self) -> str:
        return f"SymbolicScalar({self._expr})"

    def __str__(self) -> str:
        return str(self._expr)

    def __format__(self, spec: str) -> str:
        return format(self.concrete(), spec) if self.is_concrete() else str(self)


class NamedSize(SymbolicScalar):
    """In an annotation, a dynamic axis; in the body, the size of the first axis that it annotates."""

    def __init__(self, name: str) -> None:
        self.name, self._comparison, self._ends = name, None, None

    @property
    def _expr(self) -> Expr:  # type: ignore[override]
        if not is_staging() or self.name not in notes().named_sizes:
            raise misuse(f"{self!r} has a value only in a kernel that has it in an annotation")
        return notes().named_sizes[self.name]

    def __repr__(self) -> str:
        return f"dynamic({self.name!r})"


SymInt: TypeAlias = int | SymbolicScalar


def cond(scalar: SymInt) -> SymbolicScalar:
    return scalar if isinstance(scalar, SymbolicScalar) else SymbolicScalar(scalar)


def min(a: SymInt, b: SymInt) -> SymbolicScalar:
    return cond(a).min(b)


def max(a: SymInt, b: SymInt) -> SymbolicScalar:
    return cond(a).max(b)


def ceildiv(a: SymInt, b: SymInt) -> Any:
    return (a + b - 1) // b
