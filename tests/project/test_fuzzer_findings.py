"""The smallest form of each fault that the fuzzer has found."""

import sys

import numpy as np
import pytest
from fuzzing.back_end import BackEnd
from fuzzing.cases import array_text, case_text
from fuzzing.comparison import compare
from fuzzing.worker import PASSED, Worker
from support.arrays import assert_same
from support.guarded_memory import GuardedMemory

import tilewright as tw
from tilewright.ir.bounds import upper_bound
from tilewright.ir.index import Symbol, Unknown, counter
from tilewright.runtime import variant_cache


def guarded(array, side):
    placed = GuardedMemory(side).empty(array.shape, array.dtype)
    placed[...] = array
    return placed


@pytest.mark.parametrize("side", ["start", "end"])
def test_a_load_that_goes_ahead_of_its_join_stays_inside(run_compiled, side):
    def totals(x, y, out):
        for rows in tw.grid(x.shape[0], tile=16):
            joined = tw.concat([x[rows, 2:], y[rows, :2]], axis=1)
            out[rows] = tw.cumulative_sum(joined, axis=1, dtype=x.dtype)

    x = np.arange(18 * 16, dtype=np.int32).reshape(18, 16)
    run_compiled(totals, guarded(x, side), guarded(x, side), out := np.zeros_like(x))
    assert_same(out, np.roll(x, -2, 1).cumsum(1, np.int32))


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_the_sums_of_an_unsigned_product_are_unsigned(run, dtype):
    a = np.array([[np.iinfo(dtype).max, 1]], dtype)
    b = np.array([[65535 if dtype is np.uint16 else 1], [0]], dtype)
    exact = int(a[0, 0]) * int(b[0, 0])
    found = run(lambda a, b: [tw.matmul(a, b, out_dtype=to) for to in (tw.float64, tw.uint64)], a, b)
    assert [x.item() for x in found] == [float(exact), exact]


def test_lanes_that_are_off_take_no_subscript_outside_an_array():
    lines = [
        "for row in tw.grid(x.shape[0]):",
        "    x[row] += tw.concat([x[row, 2:], tw.cumulative_sum(x[row])[:2]])",
        "return []",
    ]
    text = case_text("tiles", "import tilewright as tw", [], "x", lines, [[array_text((2, 32), "float32")]])
    with Worker("-O0", sanitized=True) as worker:
        assert worker.run(text, "sanitized") == PASSED


def test_a_long_slice_is_sorted_on_a_gpu(monkeypatch):
    """Its number of merges is a sum of many minima, about which a proof would never end."""
    x = np.random.default_rng(0).permutation(20_000).astype(np.float32)
    kernel = tw.jit(lambda x, start: [tw.sort(x[start:])])
    assert "merges its runs" in str(kernel.lower(x, 3, target="cuda:sm_90"))
    assert_same(BackEnd("emulated-cuda", monkeypatch)(kernel, x, 3)[0], np.sort(x[3:]))


def test_a_product_of_extents_has_a_bound_whatever_the_sign_of_an_int():
    """As in `tw.sum(x[i::-1, at[i]:])`, where `i` counts from an int argument."""
    rows, first = Symbol("rows", 1).expr, Symbol("first").expr
    width = Unknown("width", 0, rows - 5, is_data=True).expr
    bound = upper_bound((counter("iteration", rows).expr + first + 1) * width)
    assert bound.evaluate({"rows": 8, "first": 2}) == 30
    assert bound.evaluate({"rows": 8, "first": -20}) == 0


def test_a_kernel_takes_the_sizes_that_only_its_bounds_have(run):
    def total(x, ends):
        return tw.sum(x[ends[0] : ends[1]], 0)

    x = np.ones((1000, 600), np.float32)
    assert_same(run(total, x, np.array([3, 900])), np.full(600, 897, np.float32))


@pytest.mark.parametrize("start", [0, 1])
def test_a_write_through_a_new_axis_that_is_sliced_to_nothing(run, start):
    def overwrite(x, out, at):
        local = x + 1
        out[...] = 5
        for target in (local, out):
            target[None][at[0] :] = 7
        return local, out + 1

    x, out = np.arange(4), np.zeros(4, np.int64)
    local, seen = run(overwrite, x, out, np.array([start]))
    assert_same(local, x + 1 if start else np.full(4, 7))
    assert (out == (5 if start else 7)).all() and (seen == out + 1).all()


def test_a_run_time_slice_of_an_empty_axis(run):
    def fill(x, at):
        x[:, at[0] : at[0] + 5] = 2
        return tw.sum(x[:, at[0] :], axis=1)

    assert_same(run(fill, np.zeros((3, 0)), np.array([1])), np.zeros(3))


def test_a_reduction_that_has_one_element_once_its_iteration_is_peeled(run):
    def shifted(x, out):
        total = tw.zeros(x.shape[1:], dtype=x.dtype)
        for i in range(x.shape[0]):
            if i == 0:
                total[...] = tw.sum(x[: i + 1], axis=0)
            out[i] = x[i] - total

    x = np.arange(40 * 3000, dtype=np.int32).reshape(40, 3000)
    run(shifted, x, out := np.zeros_like(x))
    assert_same(out, x - x[0])


def test_a_peeled_iteration_and_the_rest_each_read_their_own_integer(run):
    def shifted(x, out):
        first = tw.zeros(x.shape[1:], dtype=x.dtype)
        for i in range(x.shape[0]):
            if x[i, 0] % 2 == 0:
                out[i] += 1
            if i == 0:
                first[...] = x[i]
            out[i] += first

    x = np.arange(200 * 9, dtype=np.int32).reshape(200, 9)
    run(shifted, x, out := np.zeros_like(x))
    assert_same(out, x[0] + (x[:, :1] % 2 == 0))


def test_one_tensor_passed_twice_whose_sizes_were_learnt_apart(run, monkeypatch):
    def bump(x, y):
        x.reshape(-1, 2)[:, 1] += 1
        y.reshape(-1, 3)[:, 0] += 10

    monkeypatch.setattr(variant_cache, "STATIC_WIDTHS", 0)
    for size in (42, 66):
        run(bump, x := np.zeros(size, np.int32), x)
        assert x.tolist() == [10, 1, 0, 11, 0, 1] * (size // 6)


def test_a_check_in_a_tile_that_multiplies_small_integers():
    @tw.jit
    def chosen(a, b, picks, out):
        for i in tw.grid(len(picks)):
            out[i] = tw.matmul(a[picks[i]], b, out_dtype=tw.int32)

    a, b = np.ones((2, 32, 32), np.int8), np.eye(32, dtype=np.int8)
    chosen(a, b, np.array([1, 0]), out := np.zeros((2, 32, 32), np.int32))
    assert_same(out, a.astype(np.int32))
    with pytest.raises(tw.ShapeError, match="index"):
        chosen(a, b, np.array([1, 2]), out)


def test_a_method_runs_where_the_import_of_pytorch_is_blocked(monkeypatch):
    class Doubler:
        @tw.jit
        def run(self, x):
            return x * 2

    monkeypatch.setenv("TILEWRIGHT_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert Doubler().run(np.ones(2)).tolist() == [2, 2]


def test_a_scalar_chosen_at_run_time_scales_an_operand_that_tiles_compute(run_compiled):
    def scaled(a, b, x, at):
        scale = tw.sum(x, keepdims=True)
        scale[at[0] % 3 :] += 1
        return a @ (b * scale)

    a, b, x = np.ones((2, 4)), np.arange(12.0).reshape(4, 3), np.arange(3.0)
    for start, scale in ((0, 4), (2, 3)):
        assert_same(run_compiled(scaled, a, b, x, np.array([start])), a @ b * scale)


def test_a_tile_that_is_transposed_and_also_used_as_it_lies(run_compiled):
    def both(x, bias, turned):
        turned[...] = x + bias + bias
        return bias + x

    x, bias = np.arange(576, dtype=np.float32).reshape(24, 24), np.arange(24, dtype=np.float32)
    turned = np.zeros_like(x).T
    assert_same(run_compiled(both, x, bias, turned), x + bias)
    assert_same(turned, x + 2 * bias)


def test_second_copies_of_bytes_count_against_a_small_shared_memory(monkeypatch):
    def product(a, b, out):
        for e in tw.grid(len(out)):
            out[e] = tw.matmul(a[e, :32, :320], b[e, :320, :144], out_dtype=tw.int32)
        return []

    a, b = np.ones((2, 320, 32), np.int8).swapaxes(1, 2), np.ones((2, 320, 144), np.int8)
    BackEnd("emulated-cuda", monkeypatch, 86)(product, a, b, out := np.zeros((2, 32, 144), np.int32))
    assert (out == 320).all()


SQUARE, GROUPS = array_text((24, 24), "float32"), array_text((2, 9, 5, 6), "float32")
CASES = {
    "a library's operand that a later matmul needs a copy of": (
        "lowered",
        ["passes for a device", "tiny tiles"],
        ["early = b @ a + b[:1]", "square = a @ a", "a[...] = square @ a", "return [early, square]"],
        [SQUARE, SQUARE],
    ),
    "a group's value that is padded": (
        "lowered",
        ["small patterns"],
        [
            "sums = tw.broadcast_to(tw.sum(a[:, :, 1:], (1, 3), keepdims=True), a[:, :, 1:].shape)",
            "return [tw.concat([sums, a[:, :, :1]], 2) + tw.max(a, (1, 3), keepdims=True)]",
        ],
        [GROUPS, GROUPS],
    ),
    "a last part whose shared memory a guard bounds": (
        "lowered",
        ["little scratch", "passes for a device", "small patterns"],
        ["return [tw.matmul(b.mT, tw.maximum(a, 0))]"],
        [array_text((257, 5), "int64")] * 2,
    ),
    "a transposed tile where scratch spills": (
        "emulated-cuda",
        ["little scratch"],
        ["total = b + a", "b[...] = total + a", "return [total + a]"],
        [SQUARE, array_text((24, 24), "float32", "transposed")],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_program_under_small_limits(name, tmp_path):
    way, settings, lines, call = CASES[name]
    compare(case_text("tensors", "import tilewright as tw", settings, "a, b", lines, [call]), way, tmp_path)
