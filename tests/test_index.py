"""Index arithmetic against brute force."""

import itertools
import operator
import random

import pytest

from tilewright.ir.index import Axis, Symbol, as_expr, maximum, minimum, nonnegative, offset, unravel

N, M = Symbol("n", 1).expr, Symbol("m", 1).expr
I, J, K = Axis("i", N).expr, Axis("j", as_expr(4)).expr, Axis("k", M).expr  # noqa: E741
OPERATIONS = [
    *[(operator.add, operator.add), (operator.mul, operator.mul)] * 2,
    (operator.sub, operator.sub),
    (operator.floordiv, lambda a, b: a // b if b else 0),
    (operator.mod, lambda a, b: a % b if b else 0),
    (minimum, min),
    (maximum, max),
]
POINTS = [
    {"n": n, "m": m, "i": i, "j": j, "k": k}
    for n, m in itertools.product((1, 2, 7), (1, 3, 4))
    for i, j, k in itertools.product(range(n), range(4), range(m))
]


def random_expression(rng, depth):
    """An expression, and its value at each point as Python computes it."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([N, M, I, J, K, *(as_expr(c) for c in (-3, 1, 2, 4, 8))])
        return leaf, [leaf.evaluate(point) for point in POINTS]
    symbolic, plain = rng.choice(OPERATIONS)
    (a, left), (b, right) = random_expression(rng, depth - 1), random_expression(rng, rng.randrange(depth))
    return symbolic(a, b), list(map(plain, left, right))


@pytest.mark.parametrize("seed", range(4))
def test_values_ranges_and_proofs_agree_with_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(150):
        expr, values = random_expression(rng, 4)
        assert [expr.recombined().evaluate(point) for point in POINTS] == values, expr
        assert expr.low <= min(values) and max(values) <= expr.high, expr
        assert all(value % (expr.common_factor or 1) == 0 for value in values), expr
        assert not nonnegative(expr - min(values) - 1), expr
        assert not nonnegative(max(values) - 1 - expr), expr


def test_a_reshape_and_its_inverse_cancel():
    shape, strides = (N, as_expr(4), M), (M * 4, M, as_expr(1))
    assert unravel(offset((I, J, K), strides), shape) == (I, J, K)
    flat = Axis("flat", N * M * 4).expr
    assert offset(unravel(flat, shape), strides) == flat


def test_a_ragged_tile_is_bounded_and_never_empty():
    tile = Axis("tile", (N + 31) // 32).expr
    size = minimum(as_expr(32), N - tile * 32)
    assert size.high == 32
    assert minimum(as_expr(64), size + tile * 32 - N + 9).high <= 64
    assert nonnegative(size - 1)
    assert nonnegative(N - 1 - (tile * 32 + Axis("row", size).expr))
