"""Python's numbers mean the same in a loop that is unrolled and in one that is not."""

import sys

import numpy as np
import pytest

import tilewright as tw

X = np.ones(2)


def halves(x, iterations):
    for i in range(iterations):
        x = x + 2**-i
    return x


def factorial(x, iterations):
    product = 1
    for i in range(iterations):
        product *= 4 * i + 3
        x = x + 1 / product
    return x * (product % 1000)


def powers(x, iterations):
    for i in range(iterations):
        x = x + (7**i // 3**i) % 5
    return x


def hashed(x, iterations):
    state = 1
    for _ in range(iterations):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**61
        x = x + state % 7
    return x


def inverted(x, iterations):
    for i in range(iterations):
        x = x + ~int(i > 3) + (i > 1) + (i > 2) + round(i / 2) + -i // 3
    return x


@pytest.mark.parametrize("function", [halves, factorial, powers, hashed, inverted])
@pytest.mark.parametrize("iterations", [16, 17, 40])
def test_a_loop_of_constant_length(interpreted, function, iterations):
    np.testing.assert_allclose(
        tw.jit(lambda x: function(x, iterations))(X), function(X, iterations), rtol=1e-12
    )


@pytest.mark.parametrize("function", [halves, hashed, inverted])
def test_a_loop_of_any_length(function):
    kernel = tw.jit(function)
    for iterations in (3, 17, 5000):
        np.testing.assert_allclose(kernel(X, iterations), function(X, iterations), rtol=1e-12)


def test_an_overflow_at_run_time_raises():
    kernel = tw.jit(factorial)
    np.testing.assert_allclose(kernel(X, 10), factorial(X, 10))
    with pytest.raises(tw.Error, match=r"(?s)does not fit in 64 bits.*product"):
        kernel(X, 40)


def test_arguments_whose_product_overflows():
    kernel = tw.jit(lambda x, a, b: x * (a * b // 2**40))
    for a, b in [(3, 2**41), (2**40, 2**40), (-(2**62), 6), (5, 2**42)]:
        assert kernel(X, a, b)[0] == a * b // 2**40


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda x, n: x * (7 // n), 0, "ZeroDivisionError"),
        (lambda x, n: x * (7 / (n * 1.0)), 0, "ZeroDivisionError"),
        (lambda x, n: x * (1 << n), -1, "negative shift"),
        (lambda x, n: x * (7 % int(x[0] * n)), 0, "ZeroDivisionError"),
    ],
)
def test_what_python_raises_is_raised(function, bad, message):
    kernel = tw.jit(function)
    assert kernel(X, 2)[0] == function(X, 2)[0]
    with pytest.raises(tw.Error, match=message):
        kernel(X, bad)
    assert kernel(X, 3)[0] == function(X, 3)[0]


def test_an_int_that_a_float_cannot_hold():
    kernel = tw.jit(lambda x, n: x * (n == n * 1.0))
    assert kernel(X, 2**53)[0] == 1
    with pytest.raises(tw.Error, match="meets a float"):
        kernel(X, 2**53 + 1)


@pytest.mark.parametrize("function", [lambda n, d: abs(n), lambda n, d: n // d, lambda n, d: n // -1])
def test_the_least_int_has_a_negative(function):
    kernel = tw.jit(function)
    assert [kernel(n, -1) for n in (-5, -(2**63), -7)] == [5, 2**63, 7]


def test_a_power_with_a_modulus(interpreted):
    assert tw.jit(lambda n: pow(n, 50, 7))(5) == 5**50 % 7


def test_a_branch_cannot_choose_an_int_beyond_64_bits():
    with pytest.raises(tw.StagingError, match="does not fit in 64 bits"):
        tw.jit(lambda x: 2**63 if x[0] > 0 else -1)(X)


def test_a_huge_int_as_a_limit_or_a_bit():
    def function(mask):
        bits = 0
        for i in range(70):
            if int(mask[0]) & (1 << i):
                bits += 1
        return bits, min(1 << 64, int(mask[0])), max(int(mask[0]), -(1 << 70))

    assert tw.jit(function)(np.array([21])) == (3, 21, 21)
    with pytest.raises(tw.Error, match="does not fit"):
        tw.jit(function)(np.array([-1]))


@pytest.mark.parametrize(
    ("bounds", "overflows"),
    [
        (lambda i, j, window: slice(i, i + window), True),
        (lambda i, j, window: slice(j, i + window), True),
        (lambda i, j, window: slice(max(i - window, 0), i + 1), False),
        (lambda i, j, window: slice(i, window + 1), False),
    ],
)
def test_a_window_without_a_limit_does_not_wrap(bounds, overflows):
    @tw.jit
    def sums(x, starts, window):
        out = tw.zeros_like(x)
        for i in range(x.shape[0]):
            out[i] = tw.sum(x[bounds(i, int(starts[i]), window)])
        return out

    x, starts = np.arange(70), np.arange(70) // 2
    for window in (3, sys.maxsize - 80, *[sys.maxsize] * (not overflows)):
        assert sums(x, starts, window).tolist() == [x[bounds(i, i // 2, window)].sum() for i in range(70)]
    if overflows:
        with pytest.raises(tw.Error, match="does not fit in 64 bits"):
            sums(x, starts, sys.maxsize)
