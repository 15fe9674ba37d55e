"""The conditions that are simplified by ranges, against Python's own on every value in those ranges."""

import itertools

import pytest

from tilewright.ir.index import Unknown, as_expr
from tilewright.staging import conditions

RANGES = [(-3, -1), (-2, 2), (0, 3), (2, 2), (4, 5)]
CASES = {
    "equal": (conditions.equal, lambda a, b: a == b),
    "unequal": (conditions.unequal, lambda a, b: a != b),
    "within": (lambda a, b: conditions.within(a, b, 3), lambda a, b: b <= a <= 3),
    "multiple": (lambda a, b: conditions.is_multiple(a + b, 3), lambda a, b: (a + b) % 3 == 0),
    "all": (lambda a, b: conditions.all_of(a > 0, b < 2, a >= b), lambda a, b: a > 0 and b < 2 and a >= b),
    "any": (lambda a, b: conditions.any_of(a > 2, b < 0, a < b), lambda a, b: a > 2 or b < 0 or a < b),
}


@pytest.mark.parametrize(("staged", "python"), CASES.values(), ids=CASES)
def test_conditions_and_their_bits(staged, python):
    for (a_low, a_high), (b_low, b_high) in itertools.product(RANGES, RANGES):
        condition = staged(
            Unknown("a", a_low, as_expr(a_high)).expr, Unknown("b", b_low, as_expr(b_high)).expr
        )
        for a, b in itertools.product(range(a_low, a_high + 1), range(b_low, b_high + 1)):
            assert conditions.bit_of(condition).evaluate({"a": a, "b": b}) == python(a, b)
            assert (conditions.can_hold if python(a, b) else conditions.can_fail)(condition)
