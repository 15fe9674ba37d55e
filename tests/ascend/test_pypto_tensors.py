"""PyPTO's valid shapes, subscripts, cells and loops, with exact results."""

import pytest
import torch
from support.pypto_kernels import UNTOUCHED, Fixed, Rows, assert_same, jit, results
from torch.nn import functional as F

from tilewright.ascend import pypto as p

X = torch.arange(48.0).view(6, 8)
PART = X[1:4, 2:7]


def part(x):
    return p.view(x, [4, 8], [1, 2], valid_shape=[3, 5])


def after(change):
    """What a copy of the input holds once `change` has had it."""

    def changed(x):
        copy = p.clone(x)
        change(copy, x)
        return copy

    return changed


def stored(key, value):
    return after(lambda copy, x: copy.__setitem__(key, value(x)))


def patched(key, value):
    copy = X.clone()
    copy[key] = value
    return copy


# A function, the shape of its result, and the valid part.
VALID = {
    "overhang": (lambda x: p.view(x, [4, 1000], [4, 3]), [4, 1000], X[4:, 3:]),
    "widened": (lambda x: part(x).view([4, 6], [0, 0], valid_shape=[4, 6]), [4, 6], X[1:5, 2:]),
    "view of a view": (lambda x: part(x).view([4, 4], [1, 3]), [4, 4], PART[1:, 3:]),
    "clamped": (lambda x: x.view([2, 2], [0, 0], valid_shape=[p.cond(9), 1]), [2, 2], X[:2, :1]),
    "binary": (lambda x: x[:4] + part(x) * x[:1], [4, 8], X[:3, :5] + PART * X[:1, :5]),
    "reduction": (lambda x: p.amin(part(x), 1), [4], PART.amin(1)),
    "left K": (
        lambda x: p.fillpad(part(x), value=1) @ p.ones(8, 1),
        [4, 1],
        torch.tensor([[63.0], [103], [143], [8]]),
    ),
    "product": (lambda x: p.matmul(part(x), part(x), p.DT_FP32, b_trans=True), [4, 4], PART @ PART.T),
    "transposed": (lambda x: part(x).transpose(0, 1).unsqueeze(1), [8, 1, 4], PART.T[:, None]),
    "topk": (lambda x: p.topk(part(x), 2)[0], [4, 2], PART.topk(2)[0]),
    "full": (lambda x: p.full([3, 3], 0, p.DT_FP32, valid_shape=[1, 2]), [3, 3], torch.zeros(1, 2)),
    "compacted": (lambda x: part(x).reshape([32], valid_shape=[15]), [32], PART.flatten()),
    "restored": (
        lambda x: part(x).reshape([32], valid_shape=[15]).reshape([4, 8], valid_shape=[3, 5]),
        [4, 8],
        PART,
    ),
    "in position": (
        lambda x: part(x).reshape([-1, 2, 4], valid_shape=[3, 1, 4]),
        [4, 2, 4],
        PART[:, None, :4],
    ),
    "unclamped stop": (lambda x: x[-2:9, ..., :-3], [5, 5], X[4:, :5]),
    "mixed": (lambda x: x[-1, 6:10], [4], X[5, 6:]),
    "ignored stop": (
        stored((slice(2, 3), slice(1, None)), part),
        [6, 8],
        patched((slice(2, 5), slice(1, 6)), PART),
    ),
    "mixed store": (
        stored((slice(1, None), 7), lambda x: x[0, :2]),
        [6, 8],
        patched((slice(1, 3), 7), X[0, :2]),
    ),
    "dots assemble": (stored(..., part), [6, 8], patched((slice(3), slice(5)), PART)),
    "colons move": (stored((slice(None), slice(None)), part), [4, 8], PART),
    "in order": (
        after(lambda copy, x: p.assemble([(x[4:], [0, 0]), (x[3:4], [1, 0])], copy)),
        [6, 8],
        X[[4, 3, 2, 3, 4, 5]],
    ),
    "view is a value": (after(lambda copy, x: copy[:2].move(x[4:])), [6, 8], X),
    "alias": (
        after(lambda copy, x: copy.reshape([48], inplace=True).assemble(x[5], [8])),
        [6, 8],
        X[[0, 5, 2, 3, 4, 5]],
    ),
}


def test_valid_shapes_and_subscripts(both_ways):
    outs = results(lambda x: [function(x) for function, _, _ in VALID.values()], X)
    for out, (name, (_, shape, valid)) in zip(outs, VALID.items(), strict=True):
        expected = torch.full(shape, float(UNTOUCHED))
        expected[tuple(map(slice, valid.shape))] = valid
        assert torch.equal(out, expected), name


def test_stores_are_clipped(both_ways):
    @jit
    def store(x: Fixed, at: Fixed, out: Rows):
        p.assemble(x[:3, :3] + 1, [at[0], at[1]], out)

    for row, column in [(1, 1), (3, 2), (-1, -2), (-3, 0), (4, 0), (2**62, 0), (-(2**63), 1)]:
        memory, expected = torch.zeros(12, 4), torch.zeros(12, 12)
        store(X, torch.tensor([row, column]), memory[4:8])
        if abs(row) < 5:
            expected[4 + row : 7 + row, 4 + column : 7 + column] = X[:3, :3] + 1
        assert_same(memory, F.pad(expected[4:8, 4:8], [0, 0, 4, 4]))


def test_cells(both_ways):
    def double(tensor):
        tensor[:] = tensor * 2

    @jit
    def kernel(x: Fixed, out: Fixed):
        same, earlier = p.cast(x[:], p.DT_FP32), x[:1]
        double(same)
        x += 1
        out[0:], out[1:] = earlier, x[:1]
        out[1, :] += same[0]

    x, out = X.clone(), torch.zeros(2, 8)
    kernel(x, out)
    assert_same(x, X * 2)
    assert_same(out, torch.stack([X[0], X[0] * 4 + 1]))


def test_a_valid_shape_is_carried(both_ways):
    @jit
    def kernel(x: Rows, moved: Fixed, rebound: Fixed):
        cell, name = p.tensor([4, 8], p.DT_FP32), p.tensor([4, 8], p.DT_FP32)
        for at in p.loop(0, x.shape[0], 4):
            cell[:] = name = x[at : at + 4]
        moved[:] = p.sum(cell, 0, True)
        rebound[:] = name

    for rows in (6, 4, 1):
        moved, rebound, last = torch.zeros(1, 8), torch.zeros(4, 8), X[(rows - 1) // 4 * 4 : rows]
        kernel(X[:rows], moved, rebound)
        assert_same(moved, last.sum(0, True))
        assert_same(rebound, F.pad(last, [0, 0, 0, 4 - len(last)]))


def test_two_parameters_are_one_memory(both_ways):
    @jit
    def kernel(x: Rows, y: Fixed):
        for row in p.loop(1, x.shape[0]):
            y[row * 8 :] = x[row - 1] + x[row]

    x = X.clone()
    kernel(x, x.view(-1))
    assert_same(x, X.cumsum(0))


def test_in_place_reshapes_of_parameters(both_ways):
    @jit
    def kernel(x: Rows, out: Rows, flat: Fixed):
        rows = x.shape[0]
        for row in p.loop(rows):
            x, out = (p.reshape(t, [rows * 2, 4], inplace=True) for t in (x, out))
            out[2 * row :] = x[2 * row + 1 : 2 * row + 2]
        flat[:] = p.view(x, [4, 4], [0, 0], valid_shape=[2, 3])

    out, flat = torch.zeros(6, 8), torch.full([16], -1.0)
    kernel(X, out, flat)
    assert_same(out, F.pad(X[:, 4:], [0, 4]))
    assert_same(flat, [0, 1, 2, -1, 4, 5, 6] + [-1] * 9)


def test_scalars_and_branches(both_ways):
    @jit
    def kernel(x: Fixed, out: Fixed):
        a, b, flag = x[0], x[1], p.SymbolicScalar(False)
        if p.cond(a > b):
            choice = 10
        elif a + 7:
            choice = 20
        else:
            choice = 30
        for _ in p.loop(a < b, misspelt=True):
            flag = p.SymbolicScalar("free") + 1
        found = [a / b, a % b, (a < b) * 5, ~(a == b), min(a, b), p.max(0, a), p.ceildiv(a, b), choice, flag]
        for place, value in enumerate([*found, x[x[2] : x[2] + 1][0], (x * 2)[1], 1 if a > 0 else 2]):
            out[place] = value

    out = torch.zeros(12, dtype=torch.int32)
    for x, expected in [
        ([7, 2, 1], [3, 1, 0, 1, 2, 7, 4, 10, 0, 2, 4, 1]),
        ([-7, 2, 0], [-4, 1, 5, 1, -7, 0, -3, 30, 1, -7, 4, 2]),
        ([3, 3, 9], [1, 0, 0, 0, 3, 3, 1, 20, 0, 0, 6, 1]),
    ]:
        kernel(torch.tensor(x, dtype=torch.int32), out)
        assert out.tolist() == expected


@pytest.mark.parametrize(
    ("bounds", "groups"),
    [
        ([0, 7, 1], [[0, 4, 1, 0], [4, 2, 0, 0], [6, 1, 0, 1]]),
        ([3, 12, 2], [[3, 8, 1, 0], [11, 2, 0, 1]]),
        ([1, 3, 1], [[1, 2, 1, 1]]),
        ([5, 2, 1], []),
    ],
)
def test_loop_unroll(bounds, groups, interpreted):
    @jit
    def kernel(bounds: Fixed, out: Fixed, step):
        count = 0
        for index, factor in p.loop_unroll(bounds[0], bounds[1], step, unroll_list=[2, 4, 2]):
            assert type(factor) is int
            for column in p.loop(1):
                for n, value in enumerate([index, factor, p.is_loop_begin(index), p.is_loop_end(index)]):
                    out[count, column + n] = value
            count = count + 1

    out = torch.zeros(4, 4, dtype=torch.int32)
    kernel(torch.tensor(bounds), out, bounds[2])
    assert out.tolist() == groups + [[0] * 4] * (4 - len(groups))


def test_a_dynamic_last_axis_never_recompiles():
    both = p.Tensor([p.DYNAMIC, p.DYNAMIC])

    @jit
    def kernel(x: both, out: both):
        local = p.tensor([x.shape[0], 1], p.DT_FP32)
        for row in p.loop(0, x.shape[0], 4):
            tile = p.view(x, [4, 1 << 17], [row, 0])
            local[row:] = tile.var(1, 0, True) + tile.amax(1, True) + tile.rms_norm().topk(1)[0]
        for row in p.loop(x.shape[0]):
            out[row:] = p.softmax(x[row : row + 1, : 1 << 17], 1) + local[row : row + 1]

    for shape in [(5, 9), (1, 1), (2, 100_000), (3000, 2)]:
        x, out = torch.rand(shape) + 1, torch.zeros(shape)
        kernel(x, out)
        added = x.var(1, correction=0) + x.amax(1) + F.rms_norm(x, shape[1:], eps=1e-6).amax(1)
        torch.testing.assert_close(out, x.softmax(1) + added[:, None])
    assert kernel._compilations == 1


def test_a_cache_is_not_copied():
    @jit
    def kernel(cache: Rows, index: Fixed, rows: Fixed, same_cache: Rows):
        taken = p.index_select(p.view(cache, [1 << 20, 8], [0, 0]), 0, index[0])
        same_cache[:] = p.scatter_update(cache, -2, index, taken + rows)

    cache, index = X.clone(), torch.tensor([[4, 1]])
    ir = kernel.lower(cache, index, X[:2], cache).ir
    assert "gather arg0_cache" in ir
    assert "load arg0_cache" not in ir
    kernel(cache, index, X[:2], cache)
    assert_same(cache, X.index_add(0, index[0], X[:2]))


def test_aliases_outlive_a_loop_of_one_iteration():
    @jit
    def kernel(x: Rows, out: Rows):
        for _ in p.loop(1):
            halves, stored = (p.reshape(t, [x.shape[0] * 2, 4], inplace=True) for t in (x, out))
        x[0:] = x[0:1] + 100
        for row in p.loop(halves.shape[0]):
            stored[row:] = halves[row : row + 1] * 2

    out = torch.zeros_like(X)
    kernel(X.clone(), out)
    assert_same(out, patched(0, X[0] + 100) * 2)


def test_containers_that_nothing_reads_later_are_not_carried():
    @jit
    def kernel(x: Rows, counts: Fixed, out: Rows):
        for batch in p.loop(2):
            for _ in p.loop(counts[batch]):
                for row, factor in p.loop_unroll(counts[batch], unroll_list=[2]):
                    offsets, rows = [row, 0], [x[row + n : row + n + 1] * 2 for n in range(factor)]
                    p.assemble(p.concat(rows), offsets, out)

    out = torch.zeros_like(X)
    kernel(X, torch.tensor([5, 1]), out)
    assert_same(out, patched(5, 0) * 2)
    assert "local" not in kernel.lower(X, torch.tensor([5, 1]), out).ir


@pytest.mark.parametrize("counts", [[3, 2], [1, 4], [2, 0]])
def test_a_chosen_container_is_first_read_and_changed_in_a_later_loop(counts, interpreted):
    def totals(counts, loop):
        state = {"sums": [1, counts[0]]} if counts[0] > 1 else {"sums": [5, 7]}
        for step in loop(counts[0]):
            last = [step, 1]
        if counts[1] > 2:
            state = {"sums": [2, 3]}
        for outer in loop(counts[0]):
            for inner in loop(counts[1]):
                if inner > 0:
                    state["sums"][0] += outer + last[0]
                else:
                    last[1] *= 3
        return *state["sums"], *last

    @jit
    def kernel(counts: Fixed, out: Fixed):
        for n, total in enumerate(totals(counts, p.loop)):
            out[n] = total

    out = torch.zeros(4, dtype=torch.int32)
    kernel(torch.tensor(counts), out)
    assert tuple(out.tolist()) == totals(counts, range)


def test_a_dynamic_axis_is_not_broadcast():
    @jit
    def kernel(x: Rows, y: Rows, out: Rows):
        out[:] = x + y

    out = torch.zeros_like(X)
    kernel(X, X + 1, out)
    with pytest.raises(p.error.PyptoRtError, match="size of a dynamic axis"):
        kernel(X, X[:1], out)
    assert_same(out, X * 2 + 1)
    assert kernel._compilations == 1
