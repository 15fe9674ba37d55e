"""Grids, tiles, and integers from tensors as offsets, indices and trip counts."""

import itertools

import numpy as np
import pytest
from support.backends import Backend
from support.failures import failing
from support.stagings import Stagings

import tilewright as tw

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def interpret(monkeypatch):
    return Backend("interpreter", monkeypatch)


def row_sums(x, out):
    for rows in tw.grid(x.shape[0], tile=8):
        total = tw.zeros((rows.size,), dtype=tw.float32)
        for cols in tw.tiles(x.shape[1], tile=20):
            total = total + tw.sum(x[rows, cols], axis=1)
        out[rows] = total


def test_ragged_tiles_need_no_mask(run):
    for rows in (19, 1, 16):
        x, out = normal(rows, 50), np.zeros(rows, np.float32)
        run(row_sums, x, out)
        close(out, x.sum(1))


def blocked_product(a, b):
    out = tw.empty((a.shape[0], b.shape[1]), dtype=a.dtype)
    for rows, cols in tw.grid(a.shape[0], b.shape[1], tile=(16, 24)):
        acc = tw.zeros((rows.size, cols.size))
        for depth in tw.tiles(a.shape[1], tile=10):
            acc += a[rows, depth] @ b[depth, cols]
        out[rows, cols] = acc
    return out


def test_blocked_product(run):
    a, b = normal(37, 45), normal(45, 50)
    close(run(blocked_product, a, b), a @ b)


def attention(q, k, v, causal):
    out = tw.empty_like(q)
    for head, rows in tw.grid(q.shape[0], q.shape[1], tile=(None, 16)):
        best, weight, acc = -tw.inf, 0, tw.zeros((rows.size, q.shape[2]))
        for cols in tw.tiles(rows.stop if causal else k.shape[1], tile=12):
            scores = q[head, rows] @ k[head, cols].mT
            if causal:
                scores = tw.where(rows.indices[:, None] >= cols.indices, scores, -tw.inf)
            new_best = tw.maximum(best, tw.max(scores, axis=1, keepdims=True))
            p, scale = tw.exp(scores - new_best), tw.exp(best - new_best)
            weight = weight * scale + tw.sum(p, axis=1, keepdims=True)
            acc = acc * scale + p @ v[head, cols]
            best = new_best
        out[head, rows] = acc / weight
    return out


def softmax(scores):
    p = np.exp(scores - scores.max(-1, keepdims=True))
    return p / p.sum(-1, keepdims=True)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention(run, causal):
    q, k, v = (normal(2, 37, 8) for _ in range(3))
    scores = np.where(np.tri(37, dtype=bool) | (not causal), q @ k.swapaxes(1, 2), -np.inf)
    close(run(attention, q, k, v, causal), softmax(scores) @ v)


def paged_sum(pages, table, lengths):
    out = tw.zeros((table.shape[0], pages.shape[2]))
    for b in tw.grid(table.shape[0]):
        for part in tw.tiles(lengths[b], tile=pages.shape[1]):
            out[b] += tw.sum(pages[table[b, part.start // pages.shape[1]], : part.size], axis=0)
    return out


def test_pages_and_lengths_come_from_tensors(run):
    pages, table = normal(7, 4, 8), RANDOM.integers(0, 7, (4, 3), np.int32)
    lengths = np.array([9, 0, 12, 3], np.int32)
    expected = [pages[row].reshape(-1, 8)[:length].sum(0) for row, length in zip(table, lengths, strict=True)]
    close(run(paged_sum, pages, table, lengths), expected)


def test_segments_come_from_offsets(run):
    def segments(x, y, offsets, out):
        for b in tw.grid(out.shape[0]):
            whole = tw.sum(x[offsets[b] : offsets[b + 1]] * y[offsets[b] : offsets[b + 1]], axis=0)
            for part in tw.tiles(slice(offsets[b], offsets[b + 1]), tile=4):
                whole += tw.sum(x[part] + tw.zeros((part.size, 1)), axis=0)
            out[b] = whole

    x, y, offsets, out = normal(20, 3), normal(20, 3), np.array([0, 9, 9, 20]), np.zeros((3, 3), np.float32)
    run(segments, x, y, offsets, out)
    close(out, [(x * y + x)[a:b].sum(0) for a, b in itertools.pairwise(offsets)])


EDGES = [0, 3, 8, 10, 11, -1, -4, -10, -12, 2**31, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_slices_clamp_as_in_numpy(run, step):
    def sums(x, bounds, out):
        for i, j in tw.grid(bounds.shape[0], bounds.shape[0]):
            part = x[bounds[i] : bounds[j] : step]
            out[i, j] = tw.sum(part * (tw.arange(part.shape[0]) + 1))

    x, out = np.arange(10) ** 2 + 1, np.zeros((len(EDGES),) * 2, np.int64)
    run(sums, x, np.array(EDGES), out)
    parts = [[x[a:b:step] for b in EDGES] for a in EDGES]
    assert out.tolist() == [[part @ np.arange(1, len(part) + 1) for part in row] for row in parts]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_stop_that_is_capped_by_hand_bounds_the_size(run, dtype):
    def count(x, blocks, ends):
        for b in tw.grid(blocks.shape[0]):
            start = blocks[b] * 4
            stop = min(start + 4, ends[b])
            x[start:stop] += tw.arange(start, stop)
            for i in range(20 + 10 * b, ends[b] + 20, 4):
                stop = min(i + 4, ends[b] + 20)
                x[i:stop] += tw.ones(stop - i)

    x, want = np.zeros(40, np.float32), np.zeros(40)
    run(count, x, np.array([1, 3], dtype), np.array([7, 19], dtype))
    want[4:7], want[12:16], want[20:27], want[30:39] = range(4, 7), range(12, 16), 1, 1
    np.testing.assert_equal(x, want)


def test_an_offset_that_overflows_wraps(run):
    def count(blocks):
        start = blocks[0] * 4
        return tw.sum(tw.arange(start, start + 4))

    assert run(count, np.array([2**62 + 1])) == 4 + 5 + 6 + 7


def test_slices_from_counters_clamp_and_wrap(interpret):
    def sums(x):
        out = tw.zeros((30, 5), dtype=x.dtype)
        for i in range(30):
            at = i - 15
            parts = x[at : at + 3], x[i * 2 : (i + 1) * 2], x[max(at, 0) : i], x[:at], x[at::-2]
            out[i] = tw.stack([tw.sum(part) for part in parts])
        return out

    x = np.arange(10) ** 2 + 1
    expected = [
        [p.sum() for p in (x[a : a + 3], x[i * 2 : i * 2 + 2], x[max(a, 0) : i], x[:a], x[a::-2])]
        for i, a in enumerate(range(-15, 15))
    ]
    assert interpret(sums, x).tolist() == expected


def move_rows(x, source, target, out):
    for i in tw.grid(source.shape[0]):
        out[target[i]] = x[source[i]] + 1


@pytest.mark.parametrize("bad", [-1, 4, 2**62, -(2**63)])
def test_an_index_out_of_range_touches_nothing(run, bad):
    x, memory = normal(4, 8), np.zeros((6, 8), np.float32)
    arguments = x, np.array([bad, 1, 2]), np.array([0, bad, 3]), memory[1:5]
    where = r"is out of range.*out\[target\[i\]\] = x"
    with failing(run, f"index {bad} {where}", where):
        run(move_rows, *arguments)
    assert not memory[[0, 5]].any()


def test_offsets_that_overflow_touch_nothing(interpret):
    def strided(x, step, count):
        total = 0
        for i in tw.tiles(4):
            total += tw.sum(x[i * step : i * step + 2])
        for i in reversed(range(count[0])):
            total += x[i * 4]
        return total

    assert interpret(strided, np.arange(8), 2**61, np.array([2])) == 5
    with pytest.raises(tw.ShapeError, match="does not fit in 64 bits"):
        interpret(strided, np.arange(8), 2**62, np.array([2]))
    with pytest.raises(tw.ShapeError, match="out of range"):
        interpret(strided, np.arange(8), 1, np.array([2**60]))


def test_a_window_that_is_cut_short(run):
    def windows(x, at, out):
        for i in tw.grid(at.shape[0]):
            out[i] = x[at[i] : at[i] + 4].reshape(2, 2).mT.reshape(-1) + x[at[i] : at[i] + 1]

    x, out = normal(10), np.zeros((2, 4), np.float32)
    run(windows, x, np.array([6, 1], np.int32), out)
    close(out, [x[[6, 8, 7, 9]] + x[6], x[[1, 3, 2, 4]] + x[1]])
    with failing(run, "sizes 4 and 2", r"sizes 4 and \? must be equal"):
        run(windows, x, np.array([8, 1], np.int32), out)


def test_a_window_has_a_static_bound():
    shapes = []

    def window(x, at):
        shapes.append(repr(x[at[0] : at[0] + 4]))
        return tw.sum(x[at[0] * 2 + 1 : at[0] * 2 + 4])

    tw.jit(window)(normal(100, 2), np.zeros(1, np.int32))
    assert "(up to 4, 2)" in shapes[-1]


def test_tiles_nest_and_ragged_ones_reshape(interpret):
    def nested(x, out):
        for block in tw.grid(slice(2, x.shape[0]), tile=7):
            for part in tw.tiles(block, tile=3):
                pairs = x[part].reshape(part.size, 2, -1)
                joined = tw.concat([pairs[:, 1], pairs[:, 0]], axis=1)
                out[part] = joined + (part.indices + part.stop - block.start)[:, None] + tw.mean(x[part][-1])

    x, out = normal(20, 6), np.zeros((20, 6), np.float32)
    interpret(nested, x, out)
    for row in range(2, 20):
        block = (row - 2) // 7 * 7 + 2
        stop = min((row - block) // 3 * 3 + block + 3, block + 7, 20)
        close(out[row], np.roll(x[row], 3) + row + stop - block + x[stop - 1].mean())


def test_functions_of_ragged_tiles(interpret):
    def each(x, out):
        for part in tw.tiles(x.shape[0], tile=4):
            t = x[part]
            out[part] = (
                tw.roll(t, 1) + tw.flip(t) * tw.argmax(t) + tw.sort(t) + tw.cumulative_sum(t) + tw.var(t)
            )

    x, out = normal(9), np.zeros(9, np.float32)
    interpret(each, x, out)
    parts = np.split(x, [4, 8])
    close(
        out,
        np.hstack([np.roll(t, 1) + t[::-1] * t.argmax() + np.sort(t) + t.cumsum() + t.var() for t in parts]),
    )


def test_lengths_are_not_compiled_in():
    stagings = Stagings()

    @tw.jit
    def kernel(x, out):
        row_sums(x, out[:, 0])
        stagings.info("staged")

    for rows in (19, 35, 21, 100):
        x, out = normal(rows, 50), np.zeros((rows, 1), np.float32)
        kernel(x, out)
        close(out[:, 0], x.sum(1))
    assert len(stagings) == 1


def test_atomic_additions_at_run_time_indices(run):
    def histogram(labels, counts):
        for i in tw.grid(labels.shape[0]):
            tw.atomic_add(counts[labels[i] % 2], labels[i] // 2, 1)

    labels, counts = RANDOM.integers(0, 6, 40), np.zeros((2, 3), np.int32)
    run(histogram, labels, counts)
    assert counts.T.ravel().tolist() == np.bincount(labels, minlength=6).tolist()


def test_tiles_are_written_through_views_of_other_dtypes(run):
    def copy_bytes(x, narrow, wide):
        for rows, cols in tw.grid(x.shape[0], x.shape[1], tile=(2, 4)):
            narrow.view(tw.int16)[rows, cols] = x[rows, cols]
            wide.view(tw.int16)[rows, cols] = x[rows, cols]

    x = RANDOM.integers(-9999, 9999, (5, 10), np.int16)
    narrow, wide = np.zeros((5, 20), np.uint8), np.zeros((5, 5), np.int32)
    run(copy_bytes, x, narrow, wide)
    assert x.tobytes() == narrow.tobytes() == wide.tobytes()


def test_print(interpret, capfd):
    def talk(x, scale):
        for part in tw.tiles(x.shape[0], tile=2):
            tw.print("rows", part, f"sum={tw.sum(x[part])}", (scale, part.size), sep="|")
        tw.print(x, end="!\n")

    interpret(talk, np.arange(6).reshape(3, 2), 0.5)
    assert (
        capfd.readouterr().out
        == "rows|0:2|sum=6|(0.5, 2)\nrows|2:3|sum=9|(0.5, 1)\n[[0, 1], [2, 3], [4, 5]]!\n"
    )


def carries(x):
    total = 0
    for i in tw.grid(x.shape[0]):
        total = total + x[i]


def adds_in_place(x):
    total = tw.zeros(3)
    for i in tw.grid(x.shape[0]):
        total += x[i]


def uses_a_tile_afterwards(x):
    for rows in tw.grid(x.shape[0], tile=4):
        x[rows] = 1
    x[rows] = 2


def breaks(x):
    for i in tw.grid(x.shape[0]):
        if x[i, 0] > 0:
            break


def appends(x):
    parts = []
    for i in tw.grid(x.shape[0]):
        parts.append(x[i])


def ignores_the_ragged_edge(x):
    for rows in tw.grid(x.shape[0], tile=4):
        x[rows] = tw.zeros((4, 3)) + x[rows]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (carries, r"(?s)`total`.*total = total \+ x\[i\].*tw.tiles.*atomic_add"),
        (adds_in_place, r"(?s)total \+= x\[i\].*atomic_add"),
        (uses_a_tile_afterwards, r"(?s)`rows` is assigned in a `tw.grid`"),
        (breaks, r"(?s)cannot leave a `tw.grid`.*break"),
        (appends, "adds to or removes from a list"),
        (ignores_the_ragged_edge, r"(?s)\(up to 4, 3\).*ragged"),
        (lambda x: [x[t] for t in tw.tiles(9, tile=4)], "`for` statement"),
        (lambda x: tw.grid(4, tile=0), "must be positive"),
        (lambda x: tw.grid(4, 4, tile=2), "2 extents and 1 tile sizes"),
        (lambda x: tw.tiles(x[0, 0], tile=2), "must be an integer"),
        (lambda x: tw.zeros(x[0, 0].astype(tw.int32)), r"min\("),
        (lambda x: x[: x[0, 0].astype(tw.int32)], "cannot return"),
        (lambda x: tw.print(f"{x[0, 0]:.2f}"), "format"),
    ],
)
def test_mistakes(interpret, mistake, words):
    with pytest.raises(tw.Error, match=words):
        interpret(mistake, normal(9, 3))
