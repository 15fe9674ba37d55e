"""A check that depends on data fails on every back end, and costs a GPU no launch and no wait."""

import numpy as np
import pytest
from support.arrays import normal
from support.backends import Backend
from support.emulated_gpu import DRIVER
from support.failures import failing

import tilewright as tw


def test_a_class_that_is_out_of_range(run):
    logits = normal(3, 4)
    assert np.isfinite(run(tw.ops.cross_entropy, logits, np.array([0, -100, 3])))
    with failing(run, "index 7 is out of range", r"size 4 of `logits`.*take_along_axis"):
        run(tw.ops.cross_entropy, logits, np.array([0, 7, 3]))


def asserting(x, limit):
    assert x[0] < limit, "too large"
    return x * 2


def raising(x, limit):
    y = x * 2
    for i in tw.grid(x.shape[0]):
        if x[i] >= limit:
            raise ValueError("too large")
    return y


def asserting_last(x, limit):
    for i in range(len(x)):
        x[i] *= 1
    assert tw.max(x) < limit, "too large"


@pytest.mark.parametrize("function", [asserting, raising, asserting_last])
def test_assert_and_raise_under_a_run_time_condition(run, function):
    x = np.full(40, 3, np.float32)
    run(function, x, 4.0)
    pattern = rf"Error: too large.*test_assertions.py.*in {function.__name__}"
    with failing(run, pattern, pattern):
        run(function, x, 3.0)


def test_a_name_that_was_never_assigned(run):
    def last_positive(x):
        for i in range(len(x)):
            if x[i] > 0:
                found = x[i]
        return found

    assert run(last_positive, np.arange(20.0)) == 19
    with failing(run, "`found` is read before", "`found` is read before"):
        run(last_positive, -np.ones(20))


def test_a_check_before_a_grid_with_no_tiles(run):
    def fill(out, sizes):
        assert sizes[1] == 0, "not zero"
        for row in tw.grid(sizes[0]):
            out[row] = 1

    with failing(run, "not zero", "not zero"):
        run(fill, np.zeros(4), np.array([0, 1]))


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x, at: xp.concat([x[at - 1], x, x[at - 1]]),
        lambda xp, x, at: xp.concat([x[at[:1] - 1], x[at - 1], x[xp.arange(3) + (at[0] - 1)]]),
        lambda xp, x, at: xp.roll(x[at - 1], 3),
        lambda xp, x, at: xp.sum(x[xp.broadcast_to(at, (3001, 13)).reshape(-1) - 1]),
    ],
)
def test_elements_that_are_computed_and_discarded_do_not_count(run, function):
    """Beyond its end an index tensor reads as zero, and one less than that is out of range."""
    x, at = np.arange(13, dtype=np.float32), np.arange(13) % 7 + 1
    np.testing.assert_array_equal(run(lambda x, at: function(tw, x, at), x, at), function(np, x, at))


def test_fill_value_allows_any_index(run):
    found = run(lambda x, at: tw.take(x, at, fill_value=9), np.arange(4.0), np.array([1, 4, -1]))
    assert found.tolist() == [1, 9, 9]


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x, n: x[[0, -1]],
        lambda xp, x, n: x[[[-4], [1]], [-1, 0]],
        lambda xp, x, n: x[:, [n, np.int32(-3)]],
        lambda xp, x, n: xp.take(x, [-1, -2], axis=1),
        lambda xp, x, n: xp.take(x, -1, axis=0),
    ],
)
def test_numbers_in_a_list_count_from_the_end(run, function):
    x, kernel = normal(4, 3), lambda x, n: function(tw, x, n)
    for n in (-1, 2):
        np.testing.assert_array_equal(run(kernel, x, n), function(np, x, n))


def test_a_scatter_counts_from_the_end_but_only_once(run):
    def mark(x, at: tw.Const):
        x[[0, at]] = 1

    run(mark, x := np.zeros(4), -1)
    assert x.tolist() == [1, 0, 0, 1]
    with failing(run, "out of range", "out of range"):
        run(mark, x, -5)


def test_checks_need_no_launch_and_no_wait(monkeypatch):
    def step(table, tokens, cache, position):
        cache[position[0]] = table[tokens] * 2

    run = Backend("emulated-cuda", monkeypatch)
    monkeypatch.setattr(DRIVER, "is_capturing", True)
    launches = len(DRIVER.launches)
    run(step, normal(9, 64), np.array([3, 8]), np.zeros((4, 2, 64), np.float32), np.array([1]))
    assert len(DRIVER.launches) == launches + 1
