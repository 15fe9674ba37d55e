"""Reductions over any axes: their values, their accuracy and their order."""

import itertools

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, bfloat16, normal, wide

import tilewright as tw
from tilewright.runtime import variant_cache


def test_every_set_of_axes(run):
    x = normal(3, 6, 5, 20)
    choices = [None, -1, *(axes for count in range(4) for axes in itertools.combinations(range(4), count))]
    sums = run(lambda x: [tw.sum(x, axis=axes) for axes in choices], x)
    for axes, got in zip(choices, sums, strict=True):
        assert_close(got, wide(x).sum(axes), ulps=64)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [bfloat16, np.float64])
def test_statistics(run_everywhere, axis, dtype):
    def statistics(xp, x):
        exact = [
            getattr(xp, name)(x, axis=axis, keepdims=True) for name in ("max", "min", "mean", "var", "prod")
        ]
        return [*exact, xp.std(x, axis=axis, correction=1)]

    x = (1 + normal(19, 37) / 4).astype(dtype)
    for got, want in zip(run_everywhere(statistics, tw, x), statistics(np, wide(x)), strict=True):
        assert got.dtype == dtype
        assert_close(got, want)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int32, np.uint64])
def test_integers_and_booleans(run, dtype):
    def summary(xp, x):
        return [
            getattr(xp, name)(x, axis=axis)
            for name in ("sum", "max", "min", "any", "all", "count_nonzero")
            for axis in (0, 1)
        ]

    x = (normal(9, 700) * 60).astype(np.int64).astype(dtype)
    x[0], x[1, :], x[:, 3] = 0, 1, 0
    for got, want in zip(run(summary, tw, x), summary(np, x), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("place", [0, 512, 1024])
def test_nan_propagates(run_everywhere, place):
    x = np.ones(1025, np.float32)
    x[place] = np.nan
    top, bottom, relu, swapped = run_everywhere(
        lambda x: (tw.max(x), tw.min(x), tw.maximum(x, 0), tw.maximum(0, x)), x
    )
    assert np.isnan(top) and np.isnan(bottom)
    assert_same(relu, x)
    assert_same(swapped, x)


def test_no_elements(run):
    x = np.zeros((0, 5), np.float32)
    total, product, mean, rows = run(
        lambda x: (tw.sum(x, axis=0), tw.prod(x), tw.mean(x), tw.max(x, axis=1)), x
    )
    assert total.tolist() == [0] * 5 and product == 1 and np.isnan(mean) and rows.shape == (0,)
    with pytest.raises(tw.ShapeError, match="no maximum"):
        run(lambda x: tw.max(x, axis=0), x)


@pytest.mark.parametrize("shape", [(32768,), (32769,), (2, 100_000), (1000, 70), (20_000, 3)], ids=str)
def test_on_both_sides_of_the_split_into_chunks(run_compiled, shape):
    def centre(x, axis):
        return x - tw.max(x, axis=axis, keepdims=True), tw.sum(x, axis=axis)

    x, axis = normal(*shape) + 1, int(np.argmax(shape))
    centred, total = run_compiled(centre, x, axis)
    assert_same(centred, x - x.max(axis, keepdims=True))
    assert_close(total, wide(x).sum(axis))


@pytest.mark.parametrize(("shape", "axis"), [((1 << 25,), 0), ((1 << 21, 16), 0), ((1 << 12, 1 << 12), None)])
def test_long_sums_stay_accurate(shape, axis):
    """One running float32 total would be off by several per cent."""
    got = tw.jit(lambda x: tw.mean(x, axis=axis))(np.full(shape, 0.1, np.float32))
    np.testing.assert_allclose(got, 0.1, rtol=5e-6)


@pytest.mark.parametrize("width", [3, 77, 1024, 40_000])
def test_the_order_of_a_sum_depends_only_on_the_width(run_compiled, width, monkeypatch):
    def row_sums(x):
        return tw.sum(x * x, axis=-1)

    row = normal(width) * 100
    many = 5 if run_compiled.name == "emulated-cuda" else 150
    rows = np.tile(row, (many, 1))
    shifted = np.empty(rows.size + 1, np.float32)[1:].reshape(rows.shape)
    shifted[...] = rows
    sums = [run_compiled(row_sums, x) for x in (rows[:1], rows, shifted, np.asfortranarray(rows))]
    monkeypatch.setattr(variant_cache, "STATIC_WIDTHS", 0)
    sums.append(run_compiled(lambda x: row_sums(x), rows))
    assert len(set(np.concatenate(sums))) == 1


@pytest.mark.parametrize("width", [40, 600, 5000])
def test_a_column_sum_does_not_depend_on_how_columns_are_tiled(width):
    """Narrow and wide tiles fold their rows in different loops."""
    sums, x = tw.jit(lambda x: tw.sum(x, axis=0)), normal(2100, width)
    assert_close(sums(x), wide(x).sum(0))
    assert_same(sums(x)[:7], sums(x[:, :7]))
