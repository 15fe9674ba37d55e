import ml_dtypes
import numpy as np
import pytest

import tilewright as tw

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_running_totals(run, axis):
    def totals(x, n, axis):
        sums = tw.cumulative_sum(n, axis=axis, include_initial=True)
        return tw.cumulative_sum(x * 2, axis=axis), sums, tw.cumulative_prod(n, axis=axis)

    x, n = RANDOM.random((5, 37, 70), np.float32), RANDOM.integers(-100, 100, (5, 37, 70)).astype(np.int8)
    floats, sums, products = run(totals, x, n, axis)
    np.testing.assert_allclose(floats, np.cumsum(2 * x, axis, np.float64), rtol=1e-6)
    np.testing.assert_array_equal(sums, np.cumulative_sum(n, axis=axis, include_initial=True), strict=True)
    np.testing.assert_array_equal(products, np.cumprod(n, axis), strict=True)


def test_long_running_totals_stay_accurate(run):
    def totals(x, narrow):
        return tw.cumulative_sum(x), tw.cumulative_sum(narrow)

    x = np.full(100_000, 0.1, np.float32)
    wide, narrow = run(totals, x, np.ones(1000, ml_dtypes.bfloat16))
    np.testing.assert_allclose(wide, np.cumsum(x, dtype=np.float64), rtol=1e-6)
    np.testing.assert_array_equal(narrow, np.arange(1, 1001).astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_argmax_is_the_first_extreme_or_nan(run, axis):
    def places(x, axis):
        return tw.argmax(x, axis=axis), tw.argmin(x, axis=axis, keepdims=True)

    x = RANDOM.integers(-3, 4, (9, 301)).astype(np.float32)
    x[2], x[3, [70, 200]] = -np.inf, np.nan
    largest, smallest = run(places, x, axis)
    np.testing.assert_array_equal(largest, np.argmax(x, axis), strict=True)
    np.testing.assert_array_equal(smallest, np.argmin(x, axis, keepdims=True), strict=True)


def test_argmax_finds_the_infinities_of_a_float8(run):
    x = np.array([[57344, np.inf, -57344, -np.inf], [1, 2, np.inf, 3]], ml_dtypes.float8_e5m2)
    largest, smallest = run(lambda x: (tw.argmax(x, 1), tw.argmin(x, 1)), x)
    assert (largest.tolist(), smallest.tolist()) == ([1, 2], [3, 0])


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8, np.uint32, np.int64, np.bool_])
def test_sort_is_stable_with_nan_last(run, dtype):
    def ordered(x):
        return tw.sort(x), tw.argsort(x), tw.argsort(x, axis=0, descending=True)

    x = RANDOM.integers(-9, 9, (7, 150)).astype(dtype)
    if x.dtype.kind == "f":
        x[0, :6] = np.nan, -np.inf, 0.0, -0.0, np.inf, -np.nan
    values, order, falling = run(ordered, x)
    np.testing.assert_array_equal(values, np.sort(x), strict=True)
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"), strict=True)
    np.testing.assert_array_equal(falling, 6 - np.argsort(x[::-1], axis=0, kind="stable")[::-1])


@pytest.mark.parametrize(("shape", "k"), [((33, 64), 8), ((2, 9000), 50), ((3, 5), 5), ((3, 5), 0)])
def test_topk(run, shape, k):
    def route(x, k):
        return tw.topk(x + 1, k), tw.topk(x, k, largest=False)[1]

    x = RANDOM.integers(0, 500, shape).astype(np.float32)
    (values, places), smallest = run(route, x, k)
    want = np.argsort(-x, kind="stable")[:, :k]
    np.testing.assert_array_equal(places, want, strict=True)
    np.testing.assert_array_equal(values, np.take_along_axis(x + 1, want, 1), strict=True)
    np.testing.assert_array_equal(smallest, np.argsort(x, kind="stable")[:, :k])


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: tw.topk(x, 4), "top 4"),
        (lambda x: tw.cumulative_sum(x), "needs an `axis`"),
        (lambda x: tw.argmax(x[:0], axis=0), "no elements"),
    ],
)
def test_refusals(function, text):
    with pytest.raises(tw.ShapeError, match=text):
        tw.jit(function)(np.ones((2, 3), np.float32))
