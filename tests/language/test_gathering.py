import ml_dtypes
import numpy as np
import pytest
from support.failures import failing

import tilewright as tw

RANDOM = np.random.default_rng(0)
KEYS = {
    "rows": lambda i, j: i,
    "columns": lambda i, j: (..., j),
    "middle": lambda i, j: (slice(1, None), i),
    "adjacent": lambda i, j: (slice(None), i[:, None], j),
    "apart": lambda i, j: (i[:, None], slice(None, None, -1), j),
    "an int apart": lambda i, j: (2, slice(None), j),
    "new axes": lambda i, j: (None, i, None, 3),
    "a list": lambda i, j: (slice(None), [4, 0, 2]),
}


def cube():
    x = RANDOM.standard_normal((6, 7, 21)).astype(np.float32)
    return x, np.array([5, 0, 3], np.int32), RANDOM.permutation(21)[:18]


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_tensors_index_as_in_numpy(run, key):
    def exchange(x, i, j):
        before = x[key(i, j)]
        x[key(i, j)] = before * 2
        return before

    x, i, j = cube()
    want = x.copy()
    before = exchange(want, i, j)
    np.testing.assert_array_equal(run(exchange, x, i, j), before, strict=True)
    np.testing.assert_array_equal(x, want)


def test_gathers_from_computed_values_and_views(run):
    def pick(x, i, j):
        flat = tw.permute_dims(x, (2, 0, 1)).reshape(-1)
        return tw.concat([(x - tw.max(x, axis=0))[i, 0], x[i + 0, 1]]), flat[j * 40], x.view(tw.int32)[i]

    x, i, j = cube()
    joined, flat, bits = run(pick, x, i, j)
    np.testing.assert_array_equal(joined, np.concatenate([(x - x.max(0))[i, 0], x[i, 1]]))
    np.testing.assert_array_equal(flat, x.transpose(2, 0, 1).reshape(-1)[j * 40])
    np.testing.assert_array_equal(bits, x.view(np.int32)[i])


def test_a_gather_fuses_with_its_users():
    def embed(table, tokens):
        rows = table[tokens]
        return rows * tw.rsqrt(tw.mean(rows * rows, axis=-1, keepdims=True))

    table, tokens = np.ones((50, 256), np.float32), np.zeros((4, 9), np.int64)
    assert tw.jit(embed).lower(table, tokens, target="cuda:sm_90").launches == 1


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_a_sum_of_gathered_rows_reads_along_them(target):
    mixture = tw.jit(lambda rows, chosen, shares: tw.sum(rows[chosen] * shares[..., None], axis=1))
    given = np.ones((50, 256), np.float32), np.zeros((30, 8), np.int64), np.ones((30, 8), np.float32)
    [reduction] = [
        line for line in mixture.lower(*given, target=target).ir.splitlines() if "reduce add" in line
    ]
    assert reduction.endswith("sequential")


def test_fill_value_stands_in_for_what_is_out_of_range(run):
    def taken(x, i, j):
        return tw.take(x[1:4], i, axis=0, fill_value=-1), tw.take_along_axis(x, j, fill_value=tw.nan)

    x, j = np.arange(60, dtype=np.float32).reshape(6, 10), np.array([[9, 10, -1, 0]])
    rows, along = run(taken, x, np.array([2, 3, -1, 2**62, -(2**63)]), j)
    np.testing.assert_array_equal(rows, [x[3], *[np.full(10, -1)] * 4])
    np.testing.assert_array_equal(along, [[row[9], np.nan, np.nan, row[0]] for row in x])


@pytest.mark.parametrize("bad", [4, -1, 2**62, -(2**63)])
def test_an_index_out_of_range_touches_nothing(run, bad):
    def read(x, index):
        return x[1:5][index]

    def write(x, index):
        x[1:5][index] = -1

    x, index = np.arange(18, dtype=np.float32).reshape(6, 3), np.array([1, bad])
    want = x.copy()
    for function in (read, write):
        where = r"size 4 of `x`.*x\[1:5\]\[index\]"
        with failing(run, f"index {bad} .* {where}", where):
            run(function, x, index)
    x[2] = want[2]  # a GPU may have written the row that is in range
    np.testing.assert_array_equal(x, want)


def test_a_scatter_reads_its_operands_first(run):
    def permute(x, order):
        tw.scatter(x, order, x)
        order[order] = tw.arange(order.shape[0])

    x, order = np.arange(5000, dtype=np.float32), RANDOM.permutation(5000)
    inverse = np.argsort(order)
    run(permute, x, order)
    np.testing.assert_array_equal(x, inverse)
    np.testing.assert_array_equal(order, inverse)


def test_the_last_of_repeated_indices_wins_on_the_cpu():
    @tw.jit
    def write(x, index, values):
        x[index] = values

    index, values = RANDOM.integers(0, 9, 40000), RANDOM.standard_normal((40000, 40))
    x, want = np.zeros((9, 40)), np.zeros((9, 40))
    write(x, index, values)
    want[index] = values
    np.testing.assert_array_equal(x, want)


@pytest.mark.parametrize(
    "dtype", [np.int32, np.int64, np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
)
def test_atomic_add_counts_every_repeat(run, dtype):
    def count(counts, bins):
        return tw.atomic_add(counts, bins, 1)

    counts, bins = np.zeros(7, dtype), RANDOM.integers(0, 7, 700)
    tickets = run(count, counts, bins)
    np.testing.assert_array_equal(counts, np.bincount(bins))
    for number in range(7):
        np.testing.assert_array_equal(
            np.sort(tickets[bins == number].astype(int)), range(int(counts[number]))
        )


def test_atomic_add_of_rows_into_a_new_tensor(run):
    def segment_sums(x, segments):
        sums = tw.zeros((5, x.shape[1]), dtype=x.dtype)
        tw.atomic_add(sums, segments, x)
        tw.atomic_add(sums, (0, 1), tw.sum(x))
        return sums

    x, segments = RANDOM.integers(0, 9, (300, 37)).astype(np.float32), RANDOM.integers(0, 5, 300)
    want = np.zeros((5, 37), np.float32)
    np.add.at(want, segments, x)
    want[0, 1] += x.sum()
    np.testing.assert_array_equal(run(segment_sums, x, segments), want)


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (lambda x: x[x[0]], tw.DTypeError, "integer dtype"),
        (lambda x: x[x > 0], tw.StagingError, "tw.where"),
        (lambda x: tw.atomic_add(x.astype(tw.int8), 0, 1), tw.DTypeError, "atomically"),
        (lambda x: tw.scatter(x, [0, 1], x[:, :2]), tw.ShapeError, "cannot assign"),
    ],
)
def test_refusals(function, error, text):
    with pytest.raises(error, match=text):
        tw.jit(function)(np.ones((2, 3), np.float32))


def test_a_gather_from_a_snapshot_reads_its_source_unless_that_changes(run):
    def pick(x, index, overwrite):
        part = tw.asarray(x[1:, ::-1], copy=True)
        if overwrite:
            x[...] = 0
        return part[index]

    x, index = np.arange(40, dtype=np.float32).reshape(5, 8), np.array([3, 0])
    want = x[1:, ::-1][index]
    assert tw.jit(pick).lower(x, index, False, target="cuda:sm_90").launches == 1
    for overwrite in (False, True):
        np.testing.assert_array_equal(run(pick, x, index, overwrite), want)


def test_a_failed_check_shows_a_key_with_braces():
    with pytest.raises(tw.ShapeError, match=r"index 5 .* size 3 of `rows\['a\{\}'\]`"):
        tw.jit(lambda rows, at: rows["a{}"][at])({"a{}": np.ones((3, 4), np.float32)}, np.array([5]))
