"""Index arithmetic: integer polynomials over sizes, loop axes, `//`, `%`, `min` and `max`.

An expression is always in normal form, so `==` is structural. Constructors simplify with what the ranges
of the variables prove. Division is Python's, and dividing by zero gives zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

Interval = tuple[float, float]
# Beyond these, proofs about an expression take too long, and its text is too long to print.
MAX_NESTING, MAX_OPERATIONS = 24, 400
# A product of more symbols than this is not multiplied out one symbol at a time.
MAX_FACTORS = 6
# A proof is given up after this many claims. Each division, minimum or maximum in a sum doubles their number.
MAX_CLAIMS = 500
# `Expr.recombined` looks only this deep into nested divisions, as each level doubles the work.
MAX_RECOMBINED_NESTING = 4


class Atom(str):
    """A factor of a term. Its text is its identity, so hashing and sorting run at native speed."""

    # A proof eliminates atoms from the deepest on. The bounds of an atom name only shallower atoms.
    depth: int
    interval: Interval

    @cached_property
    def expr(self) -> Expr:
        return Expr({(self,): 1})


class Symbol(Atom):
    """An integer that is fixed for a whole call: a size, a stride or an argument."""

    name: str

    def __new__(cls, name: str, low: float = -math.inf, high: float = math.inf) -> Self:
        self = super().__new__(cls, f"{name}[{low}:{high}]")
        self.name, self.interval, self.depth = name, (low, high), 0
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, *self.interval)


class Axis(Atom):
    """A position that runs over `range(extent)`."""

    name: str
    extent: Expr

    def __new__(cls, name: str, extent: Expr) -> Self:
        self = super().__new__(cls, f"{name}<{extent.key}>")
        self.name, self.extent = name, extent
        self.interval, self.depth = (0, max(extent.high - 1, 0)), extent.depth + 1
        return self


class InnerAxis(Axis):
    """An axis that one tile runs over whole, such as that of a reduction."""


class Unknown(Atom):
    """An integer that only the running program knows: a loop's counter, or the variable of a `Bind`.

    It is constant within its scope, and lies from `low` to `limit` inclusive. `is_data` says that it comes
    from a tensor, and so may be any number in that range.
    """

    name: str
    limit: Expr | None
    is_data: bool

    def __new__(
        cls, name: str, low: float = -math.inf, limit: Expr | None = None, is_data: bool = False
    ) -> Self:
        self = super().__new__(
            cls, f"{name}{{{low}:{'' if limit is None else limit.key}}}{'?' if is_data else ''}"
        )
        self.name, self.limit, self.is_data = name, limit, is_data
        self.interval = (low, math.inf if limit is None else max(limit.high, low))
        self.depth = 1 if limit is None else limit.depth + 1
        return self


class Binary(Atom):
    """An operation that is not polynomial: `operator` is "//", "%", "min" or "max"."""

    operator: str
    left: Expr
    right: Expr

    def __new__(cls, operator: str, left: Expr, right: Expr) -> Self:
        self = super().__new__(cls, f"({left.key} {operator} {right.key})")
        self.operator, self.left, self.right = operator, left, right
        self.depth = max(left.depth, right.depth) + 1
        self.interval = _binary_interval(operator, left, right)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Binary, (self.operator, self.left, self.right)


Monomial = tuple[Atom, ...]


class Expr:
    """A sum of integer multiples of products of atoms. Immutable."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = {monomial: factor for monomial, factor in sorted(terms.items()) if factor}
        self._hash = hash(tuple(self.terms.items()))

    @cached_property
    def key(self) -> str:
        return "+".join("*".join((str(factor), *atoms)) for atoms, factor in self.terms.items()) or "0"

    @cached_property
    def constant(self) -> int | None:
        return None if any(self.terms) else self.terms.get((), 0)

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        """Every atom, those inside `Binary` ones included, in a fixed order."""
        found: dict[Atom, None] = {}
        for monomial in self.terms:
            for atom in monomial:
                if isinstance(atom, Binary):
                    found |= dict.fromkeys(atom.left.atoms + atom.right.atoms)
                found[atom] = None
        return tuple(found)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(atom for atom in self.atoms if isinstance(atom, Axis))

    @cached_property
    def unknowns(self) -> tuple[Unknown, ...]:
        return tuple(atom for atom in self.atoms if isinstance(atom, Unknown))

    @property
    def is_fixed(self) -> bool:
        """Whether it depends on the arguments' sizes alone, and so has one value for a whole call."""
        return not self.axes and not self.unknowns

    @property
    def symbols(self) -> list[Symbol]:
        return [atom for atom in self.atoms if isinstance(atom, Symbol)]

    @cached_property
    def all_symbols(self) -> frozenset[Symbol]:
        """Its symbols, and also those in the bounds of its axes and unknowns."""
        bounds = (*(axis.extent for axis in self.axes), *(unknown.limit for unknown in self.unknowns))
        return frozenset(self.symbols).union(*(bound.all_symbols for bound in bounds if bound is not None))

    @property
    def divisions(self) -> list[Binary]:
        return [atom for atom in self.atoms if isinstance(atom, Binary) and atom.operator in ("//", "%")]

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is just one."""
        match list(self.terms.items()):
            case [((atom,), 1)]:
                return atom
        return None

    @cached_property
    def depth(self) -> int:
        return max((atom.depth for atom in self.atoms), default=0)

    @cached_property
    def complexity(self) -> tuple[int, int]:
        """The nesting depth of its `//`, `%`, `min` and `max`, and the number of those in its text."""
        nesting = operations = 0
        for atom in (atom for monomial in self.terms for atom in monomial):
            if isinstance(atom, Binary):
                left, right = atom.left.complexity, atom.right.complexity
                nesting = max(nesting, 1 + left[0], 1 + right[0])
                operations += 1 + left[1] + right[1]
        return nesting, operations

    @property
    def is_unwieldy(self) -> bool:
        """Whether it is so large that a dialect should bind it to a name, and go on with that name."""
        return self.complexity[0] > MAX_NESTING or self.complexity[1] > MAX_OPERATIONS

    @cached_property
    def interval(self) -> Interval:
        low: float = 0
        high: float = 0
        for monomial, factor in self.terms.items():
            term: Interval = (factor, factor)
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in term for b in atom.interval]
                term = (min(corners), max(corners))
            low, high = low + term[0], high + term[1]
        return low, high

    @property
    def low(self) -> float:
        return self.interval[0]

    @property
    def high(self) -> float:
        """The static bound, or infinity."""
        return self.interval[1]

    @property
    def common_factor(self) -> int:
        """The largest number known to divide this one; 0 for zero, which every number divides."""
        return math.gcd(
            *(factor * math.prod(map(_known_factor, atoms)) for atoms, factor in self.terms.items())
        )

    def linear_in(self, atom: Atom) -> tuple[Expr, Expr] | None:
        """`(slope, rest)`, both free of `atom`, such that this is `slope * atom + rest`."""
        slope, rest = long_division(self, atom.expr)
        return None if atom in slope.atoms or atom in rest.atoms else (slope, rest)

    def slope(self, atom: Atom) -> Expr | None:
        """How far this moves with each step of `atom`, if that is the same everywhere."""
        linear = self.linear_in(atom)
        return linear[0] if linear else None

    def substitute(self, values: Mapping[Any, Expr]) -> Expr:
        """Replace symbols, axes and unknowns, all at once, and simplify. Unknowns go by their names."""
        if self.constant is not None:
            return self
        replaced = {atom: _substitute_atom(atom, values) for monomial in self.terms for atom in monomial}
        if all(new is atom.expr for atom, new in replaced.items()):
            return self
        return _expand(self, replaced).recombined()

    def recombined(self) -> Expr:
        """Undo a split into quotient and remainder, as in `i // n * n + i % n`."""
        best = self
        remainders = [atom for atom in self.divisions if atom.operator == "%" and atom.right.low > 0]
        for chosen in [remainders, *([atom] for atom in remainders)] if remainders else []:
            undone = _expand(best, {a: a.left - a.left // a.right * a.right for a in chosen})
            if len(undone.divisions) < len(best.divisions):
                best = undone
        # Axes that were merged one after another leave digits such as `i % (m * n) // n`.
        if remainders and len(best.terms) > 1 and 1 < best.complexity[0] <= MAX_RECOMBINED_NESTING:
            undone = _in_quotients(best)
            return undone if set(undone.divisions) < set(best.divisions) else best
        return best

    def evaluate(self, values: Mapping[str, Any], fit: Callable[[Any], Any] = lambda exact: exact) -> Any:
        """The value, given an integer or an array for each variable's name. `fit` may wrap each step."""
        result = 0
        for monomial, factor in self.terms.items():
            term = fit(factor)
            for atom in monomial:
                term = fit(term * _evaluate_atom(atom, values, fit))
            result = fit(result + term)
        return result

    def __add__(self, other: Expr | int) -> Expr:
        return total((self, as_expr(other)))

    def __mul__(self, other: Expr | int) -> Expr:
        terms: dict[Monomial, int] = {}
        for right, right_factor in as_expr(other).terms.items():
            for left, left_factor in self.terms.items():
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return Expr(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -other

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __floordiv__(self, other: Expr | int) -> Expr:
        return _divmod(self, as_expr(other))[0]

    def __mod__(self, other: Expr | int) -> Expr:
        return _divmod(self, as_expr(other))[1]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self.terms == other.terms
        return other is not None and self.constant == other

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)  # its hash differs in another process

    def __ge__(self, other: Expr | int) -> Condition:
        return Condition(self - other)

    def __le__(self, other: Expr | int) -> Condition:
        return Condition(other - self)

    def __gt__(self, other: Expr | int) -> Condition:
        return Condition(self - other - 1)

    def __lt__(self, other: Expr | int) -> Condition:
        return Condition(other - self - 1)

    def equals(self, other: Expr | int) -> Condition:
        """The condition that the two are equal at run time.

        `==` asks whether they are the same expression.
        """
        return (self >= other) & (self <= other)

    def __bool__(self) -> bool:
        raise TypeError("an index expression has no truth value; compare it with 0")

    def __repr__(self) -> str:
        return self.format(_format_atom)

    def format(self, format_atom: Any) -> str:
        """Text that is valid in Python and in C, given the text of each atom."""
        text = ""
        for monomial, factor in sorted(self.terms.items(), key=lambda term: (term[1] < 0, not term[0])):
            factors = [format_atom(atom) for atom in monomial]
            if abs(factor) != 1 or not factors:
                factors.insert(0, str(abs(factor)))
            sign = (" - " if text else "-") if factor < 0 else (" + " if text else "")
            text += sign + " * ".join(factors)
        return text or "0"


@dataclass(frozen=True)
class Condition:
    """`slack >= 0`. Comparing expressions gives one, and `~`, `&` and `|` combine them."""

    slack: Expr

    @property
    def is_proved(self) -> bool:
        return nonnegative(self.slack)

    @property
    def outcome(self) -> bool | None:
        """Whether it holds, if that or its opposite can be proved."""
        return True if self.is_proved else False if (~self).is_proved else None

    def substitute(self, values: Mapping[Any, Expr]) -> Condition:
        return Condition(self.slack.substitute(values))

    def __invert__(self) -> Condition:
        return Condition(-self.slack - 1)

    def __and__(self, other: Condition) -> Condition:
        return Condition(minimum(self.slack, other.slack))

    def __or__(self, other: Condition) -> Condition:
        return Condition(maximum(self.slack, other.slack))

    def __bool__(self) -> bool:
        raise TypeError("a condition may be known only at run time; ask for its `outcome`")

    def __repr__(self) -> str:
        return f"{self.slack} >= 0"


Shape = tuple[Expr, ...]
Index = tuple[Expr, ...]


def as_expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else _constant(value)


@lru_cache(maxsize=1024)
def _constant(value: int) -> Expr:
    return Expr({(): value})


ZERO, ONE = as_expr(0), as_expr(1)
ALWAYS, NEVER = Condition(ZERO), Condition(as_expr(-1))


def position(name: str, extent: Expr, kind: type[Axis] = Axis) -> Expr:
    """A position along an axis. It is the constant 0 if the axis has one element."""
    return ZERO if extent == 1 else kind(name, extent).expr


def axes_of(exprs: Iterable[Expr]) -> frozenset[Axis]:
    return frozenset().union(*(expr.axes for expr in exprs))


def counter(name: str, count: Expr) -> Unknown:
    return Unknown(name, 0, count - 1)


def total(exprs: Iterable[Expr]) -> Expr:
    terms: dict[Monomial, int] = {}
    for expr in exprs:
        for monomial, factor in expr.terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
    return Expr(terms)


def product(exprs: Iterable[Expr]) -> Expr:
    result = ONE
    for expr in exprs:
        result = expr if result is ONE else result * expr
    return result


def ceil_divide(a: Expr, b: Expr | int) -> Expr:
    return (a + b - 1) // b


def minimum(a: Expr, b: Expr) -> Expr:
    for less, more in ((a, b), (b, a)):
        # Keep a constant bound that `less.high` would not show, since registers and scratch are sized by
        # `high`.
        if nonnegative(more - less) and not 0 < (more.constant or 0) < less.high:
            return less
    return Binary("min", a, b).expr


def maximum(a: Expr, b: Expr) -> Expr:
    return b if nonnegative(b - a) else a if nonnegative(a - b) else Binary("max", a, b).expr


def exact_quotient(a: Expr, b: Expr) -> Expr | None:
    """`a / b`, if the polynomials divide."""
    quotient, rest = long_division(a, b)
    return quotient if rest == 0 else None


def dense_strides(shape: Sequence[Expr]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def offset(index: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return total(entry * stride for entry, stride in zip(index, strides, strict=True)).recombined()


def unravel(flat: Expr, shape: Sequence[Expr]) -> Index:
    """The row-major index of element number `flat`."""
    index = []
    for extent in reversed(shape[1:]):
        flat, entry = _divmod(flat, extent)
        index.append(entry)
    return (flat, *reversed(index)) if shape else ()


@lru_cache(maxsize=1 << 14)
def nonnegative(expr: Expr) -> bool:
    """Whether `expr >= 0` can be proved."""
    return _proof(expr)[0]


@lru_cache(maxsize=1 << 14)
def _proof(expr: Expr) -> tuple[bool, int]:
    """Also gives the number of claims that it took. Cached ones count, so no answer depends on the cache."""
    if expr.low >= 0 or expr.high < 0:
        return expr.low >= 0, 1
    atom = max((atom for monomial in expr.terms for atom in monomial), key=lambda atom: atom.depth)
    if isinstance(atom, Symbol):
        # Shift each symbol so that its lower bound is 0. That reveals the sign of terms such as `a * b - a`.
        expr = _with_products_named(expr) if max(map(len, expr.terms)) > MAX_FACTORS else expr
        known = [symbol for symbol in expr.symbols if math.isfinite(symbol.interval[0])]
        shifted = {
            symbol: Symbol(symbol.name, 0, symbol.interval[1] - symbol.interval[0]).expr
            + int(symbol.interval[0])
            for symbol in known
        }
        return _expand(expr, shifted).low >= 0, 1
    slope, rest = long_division(expr, atom.expr)
    rising = nonnegative(slope)
    if not rising and not nonnegative(-slope):
        return False, 1
    spent = 1
    for claims in _sufficient_claims(atom, slope, rest, rising):
        for claim in claims:
            if spent > MAX_CLAIMS:
                return False, spent
            holds, count = _proof(claim)
            spent += count
            if not holds:
                break
        else:
            return True, spent
    return False, spent


def _with_products_named(expr: Expr) -> Expr:
    """Puts one symbol for each set of sizes that always occur together, such as leading axes."""
    together: dict[tuple[int, ...], list[Symbol]] = {}
    for symbol in expr.symbols:
        if symbol.interval[0] >= 0:
            together.setdefault(tuple(monomial.count(symbol) for monomial in expr.terms), []).append(symbol)
    values: dict[Symbol, Expr] = {}
    for first, *others in together.values():
        whole = product(symbol.expr for symbol in (first, *others))
        values |= {first: Symbol(first.name, *whole.interval).expr} | dict.fromkeys(others, ONE)
    return _expand(expr, values)


def nonzero(expr: Expr) -> bool:
    """Whether it can be proved to be positive, or to be negative."""
    return nonnegative(expr - 1) or nonnegative(-expr - 1)


def in_range(expr: Expr, extent: Expr) -> bool:
    return nonnegative(expr) and nonnegative(extent - 1 - expr)


def _sufficient_claims(atom: Atom, slope: Expr, rest: Expr, rising: bool) -> Iterator[list[Expr]]:
    """Sets of expressions that, if all are nonnegative, make `slope * atom + rest` so."""
    if isinstance(atom, Axis | Unknown):
        if (end := end_of(atom, upper=not rising)) is not None:
            yield [slope * end + rest]
        return
    assert isinstance(atom, Binary)
    left, right = atom.left, atom.right
    if atom.operator in ("min", "max"):
        sides = [slope * left + rest, slope * right + rest]
        yield from [sides] if rising == (atom.operator == "min") else ([side] for side in sides)
    elif atom.operator == "//" and nonnegative(right - 1):
        yield [slope * (left - (right - 1) * int(rising)) + right * rest + right - 1]
    elif nonnegative(right - 1) and not rising:
        yield [slope * (right - 1) + rest]
        yield [left, slope * left + rest]
    bound = atom.interval[0 if rising else 1]
    if math.isfinite(bound):
        yield [slope * int(bound) + rest]


def end_of(atom: Axis | Unknown, *, upper: bool) -> Expr | None:
    """The largest or the smallest value of the atom, if it has one."""
    if upper:
        return atom.extent - 1 if isinstance(atom, Axis) else atom.limit
    return as_expr(int(atom.interval[0])) if math.isfinite(atom.interval[0]) else None


def _binary_interval(operator: str, left: Expr, right: Expr) -> Interval:
    if operator in ("min", "max"):
        pick = min if operator == "min" else max
        return pick(left.low, right.low), pick(left.high, right.high)
    if right.low < 1:
        return -math.inf, math.inf
    if operator == "%":
        return 0, min(right.high - 1, left.high if left.low >= 0 else math.inf)
    corners = [
        a if math.isinf(a) else -(a < 0) if math.isinf(b) else a // b
        for a in left.interval
        for b in right.interval
    ]
    return min(corners), max(corners)


def _known_factor(atom: Atom) -> int:
    if isinstance(atom, Binary) and atom.operator != "//":
        return math.gcd(atom.left.common_factor, atom.right.common_factor)
    return 1


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def long_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """`(q, r)` with `a == q * b + r`, where the leading term of `b` divides no term of `r`."""
    if b == 0:
        return ZERO, a
    lead, lead_factor = max(b.terms.items(), key=lambda term: (len(term[0]), term[0]))
    quotient = ZERO
    while True:
        step = {
            rest: factor // lead_factor
            for monomial, factor in a.terms.items()
            if factor % lead_factor == 0 and (rest := _without(monomial, lead)) is not None
        }
        if not step:
            return quotient, a
        part = Expr(step)
        quotient, a = quotient + part, a - part * b


@lru_cache(maxsize=1 << 14)
def _divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    if b == 0:
        return ZERO, ZERO
    if a.constant is not None and b.constant is not None:
        return as_expr(a.constant // b.constant), as_expr(a.constant % b.constant)
    if not nonnegative(b - 1):
        return Binary("//", a, b).expr, Binary("%", a, b).expr
    whole, rest = long_division(a, b)
    if b.constant is not None:
        carry = rest.terms.get((), 0) // b.constant
        whole, rest = whole + carry, rest - b * carry
    for carry in (0, -1):
        if in_range(rest - b * carry, b):
            return whole + carry, rest - b * carry
    for factor in _shared_factors(rest, b):
        high, low = long_division(rest, factor)
        if (carry := low.terms.get((), 0) // (factor.constant or 1)) and factor.constant:
            high, low = high + carry, low - factor * carry
        if in_range(low, factor):
            quotient, remainder = _divmod(high, long_division(b, factor)[0])
            return whole + quotient, remainder * factor + low
    quotient, remainder = Binary("//", rest, b).expr, Binary("%", rest, b).expr
    if isinstance(inner := rest.atom, Binary) and nonnegative(inner.right - 1):
        if inner.operator == "//":
            quotient = inner.left // (inner.right * b)
        elif inner.operator == "%" and exact_quotient(inner.right, b) is not None:
            remainder = inner.left % b
    return whole + quotient, remainder


def _shared_factors(a: Expr, b: Expr) -> Iterator[Expr]:
    """What each term of `a` has in common with a one-term `b`."""
    if len(b.terms) != 1:
        return
    [(divisor, divisor_factor)] = b.terms.items()
    for monomial, factor in a.terms.items():
        shared = tuple(atom for atom in dict.fromkeys(monomial) if atom in divisor and atom.interval[0] > 0)
        common = Expr({shared: math.gcd(factor, divisor_factor)})
        if monomial and common != 1:
            yield common


@lru_cache(maxsize=1 << 12)
def _in_quotients(expr: Expr) -> Expr:
    """The same value with no remainder and no nested quotient, so that the digits of one number cancel."""
    values = {}
    for atom in (atom for monomial in expr.terms for atom in monomial):
        if atom in expr.divisions and isinstance(atom, Binary) and atom.right.low > 0:
            left = _in_quotients(atom.left)
            quotient = _unnested(left // atom.right)
            values[atom] = quotient if atom.operator == "//" else left - quotient * atom.right
    return _expand(expr, values)


def _unnested(expr: Expr) -> Expr:
    """Rewrites `(k + i // m) // n` as `(k * m + i) // (m * n)`."""
    values = {}
    for outer in filter(_is_quotient, expr.divisions):
        for inner in filter(_is_quotient, outer.left.divisions):
            if outer.left.terms.get((inner,)) == 1:
                whole = (outer.left - inner.expr) * inner.right + inner.left
                values[outer] = whole // (inner.right * outer.right)
    return _expand(expr, values)


def _is_quotient(atom: Binary) -> bool:
    return atom.operator == "//" and atom.right.low > 0


def _expand(expr: Expr, values: Mapping[Any, Expr]) -> Expr:
    """Replace atoms where they are factors of a term, and not inside other atoms."""
    return total(
        product(
            [*(values.get(atom, atom.expr) for atom in monomial), *([] if factor == 1 else [as_expr(factor)])]
        )
        for monomial, factor in expr.terms.items()
    )


def _substitute_atom(atom: Atom, values: Mapping[Any, Expr]) -> Expr:
    if atom in values:
        return values[atom]
    if isinstance(atom, Axis):
        extent = atom.extent.substitute(values)
        return atom.expr if extent is atom.extent else position(atom.name, extent, type(atom))
    if isinstance(atom, Unknown) and atom.name in values:
        return values[atom.name]
    if isinstance(atom, Unknown) and atom.limit is not None:
        limit = atom.limit.substitute(values)
        if limit is not atom.limit:
            return Unknown(atom.name, atom.interval[0], limit, atom.is_data).expr
    if isinstance(atom, Binary):
        left, right = atom.left.substitute(values), atom.right.substitute(values)
        if left is not atom.left or right is not atom.right:
            return _BUILD[atom.operator](left, right)
    return atom.expr


_BUILD = {"//": Expr.__floordiv__, "%": Expr.__mod__, "min": minimum, "max": maximum}


def _evaluate_atom(atom: Atom, values: Mapping[str, Any], fit: Callable[[Any], Any]) -> Any:
    if isinstance(atom, Symbol | Axis | Unknown):
        return values[atom.name]
    assert isinstance(atom, Binary)
    left, right = atom.left.evaluate(values, fit), atom.right.evaluate(values, fit)
    if atom.operator in ("min", "max"):
        if isinstance(left, int) and isinstance(right, int):
            return (min if atom.operator == "min" else max)(left, right)
        return (np.minimum if atom.operator == "min" else np.maximum)(left, right)
    divisor = right + (right == 0)
    return fit(left // divisor if atom.operator == "//" else left % divisor) * (right != 0)


def _format_atom(atom: Atom) -> str:
    if isinstance(atom, Symbol | Axis | Unknown):
        return atom.name
    assert isinstance(atom, Binary)
    if atom.operator in ("min", "max"):
        return f"{atom.operator}({atom.left}, {atom.right})"
    left, right = (f"{e}" if e.atom or e.constant is not None else f"({e})" for e in (atom.left, atom.right))
    return f"({left} {atom.operator} {right})"
