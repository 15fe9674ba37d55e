"""Index expressions, and all that is claimed of them, against their values at the points of a small space."""

import operator

import hypothesis
import numpy as np
from hypothesis import strategies as st

from fuzzing.choices import ONE_EXAMPLE, Choices
from tilewright.analysis.disjointness import disjoint
from tilewright.ir import bounds, index
from tilewright.ir.index import Axis, Symbol, Unknown, as_expr

OPERATIONS = {
    "+": (operator.add, np.add),
    "*": (operator.mul, np.multiply),
    "-": (operator.sub, np.subtract),
    "//": (operator.floordiv, np.floor_divide),  # NumPy too gives zero for a division by zero
    "%": (operator.mod, np.remainder),
    "min": (index.minimum, np.minimum),
    "max": (index.maximum, np.maximum),
}
MAX_POINTS = 3000


class Space:
    """Variables whose ranges depend on earlier ones, and a column of values for each."""

    def __init__(self, choices):
        self.choices, self.columns, self.leaves, self.story = choices, {}, [], []
        sizes = np.meshgrid([1, 2, 3, 7, 16], [1, 3, 4, 8], [0, 1, 5], [-9, -1, 0, 2])
        for symbol, column in zip(
            [Symbol("n", 1), Symbol("m", 1, 8), Symbol("z", 0), Symbol("s")], sizes, strict=True
        ):
            self._add(symbol, column.ravel())
        for name in "ijk":
            self._add_variable(name)

    def _add(self, atom, column):
        self.columns[atom.name] = column
        self.leaves.append(atom)

    def _add_variable(self, name):
        pick = self.choices.pick
        size, tile, last = pick(*self.leaves[:3]).expr, pick(4, 2, 3, 8), self.leaves[-1].expr
        ragged = index.minimum(as_expr(tile), size - last * tile)
        extent = pick(
            as_expr(tile), size, index.ceil_divide(size, tile), ragged, size * tile, self.draw(2)[1]
        )
        low = pick(0, 0, 0, 1, -3)
        atom = Unknown(name, low, extent - 1) if low or self.choices.chance(25) else Axis(name, extent)
        counts = self.values(extent) - low
        if not 0 < counts.max() <= 200:
            return
        self.story.append(f"{low} <= {name} < {extent}")
        rows = np.repeat(np.arange(counts.size), counts.clip(0))
        column = low + np.arange(rows.size) - np.searchsorted(rows, rows)
        kept = np.random.default_rng(0).permutation(rows.size)[:MAX_POINTS]
        self.columns = {other: values[rows[kept]] for other, values in self.columns.items()}
        self._add(atom, column[kept])

    def values(self, expr, **changed):
        return np.broadcast_to(expr.evaluate(self.columns | changed), self.columns["n"].shape)

    def draw(self, depth):
        """Its text as it was written, the simplified expression, and its values by plain arithmetic."""
        pick = self.choices.pick
        if not depth or self.choices.chance(15):
            leaf = pick(
                *(atom.expr for atom in self.leaves + self.leaves[4:] * 2),
                *map(as_expr, (1, 2, 3, 4, 8, -3, 0)),
            )
            return str(leaf), leaf, self.values(leaf)
        name = pick("+", "+", "*", "*", "//", "%", *OPERATIONS)
        left, right = (
            self.draw(depth - 1),
            self.draw(self.choices.below(depth) if name in "+-minmax" else pick(0, 0, 1)),
        )
        with np.errstate(all="ignore"):
            expr, values = (OPERATIONS[name][side](left[side + 1], right[side + 1]) for side in (0, 1))
        hypothesis.assume(np.abs(values).max() < 2**24)
        return f"({left[0]} {name} {right[0]})", expr, values


def _check_one(space, expr, values):
    low, high = int(values.min()), int(values.max())
    assert (space.values(expr) == values).all(), "value"
    assert (space.values(expr.recombined()) == values).all(), "recombined"
    assert expr.low <= low and high <= expr.high, "interval"
    assert not (values % expr.common_factor if expr.common_factor else values).any(), "common factor"
    assert not index.nonnegative(expr - low - 1) and not index.nonnegative(high - 1 - expr), "proof"
    for bound, side in ((bounds.upper_bound(expr), 1), (bounds.lower_bound(expr), -1)):
        assert bound is None or (bound.is_fixed and (side * (space.values(bound) - values) >= 0).all()), (
            "bound"
        )
    for atom in expr.axes:
        if linear := expr.linear_in(atom):
            assert (space.values(linear[0] * atom.expr + linear[1]) == values).all(), "slope"


def _check_pair(space, a, a_values, b, b_values):
    gap = a_values - b_values
    assert not index.nonnegative(a - b - int(gap.min()) - 1), "proof of a difference"
    assert not index.nonnegative(b - a + int(gap.max()) - 1), "proof of a difference"
    quotient, rest = map(space.values, index.long_division(a, b))
    assert (quotient * b_values + rest == a_values).all(), "long division"
    assert not disjoint((a,), (b,), ()) or gap.all(), "disjoint"


def _check_substitution(space, expr):
    """As lowering does it: the last axis is given a value that is within its extent."""
    if isinstance(atom := space.leaves[-1], Axis):
        place = space.choices.pick(atom.extent - 1 - atom.expr, atom.expr // 4 * 4, atom.expr % 2, as_expr(0))
        expected = space.values(expr, **{atom.name: space.values(place)})
        assert (space.values(expr.substitute({atom: place})) == expected).all(), f"substitution of {place}"


def fuzz(count, seed):
    """Checks several expressions in each of `count` spaces. Returns how many of them were distinct."""
    seen = set()

    @st.composite
    def checked(draw):
        space, before = Space(Choices(draw)), None
        hypothesis.note(", ".join(space.story))
        for _ in range(20 * space.choices.chance(99)):  # none in the simplest example
            text, expr, values = space.draw(space.choices.pick(2, 3, 3, 4))
            hypothesis.note(f"{text} is simplified to {expr}")
            _check_one(space, expr, values)
            _check_substitution(space, expr)
            if before:
                _check_pair(space, expr, values, *before)
            before = expr, values
            seen.add((*space.story, text))

    for number in range(count):
        hypothesis.seed(f"{seed} {number}")(ONE_EXAMPLE(hypothesis.given(_=checked())(lambda _: None)))()
    return len(seen)
