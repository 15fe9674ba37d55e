"""Past a limit, every dialect refuses and says what to change. Long programs within them are right."""

import functools
import itertools
import linecache

import numpy as np
import pytest
import torch
from support.arrays import assert_same
from support.asc_harness import global_tensor
from support.pypto_kernels import Fixed, Rows, jit

import tilewright as tw
from tilewright.analysis import cost
from tilewright.ascend import asc, pypto
from tilewright.backends import loop_nests
from tilewright.passes.fusion import grouping
from tilewright.runtime import call_limits as call_limits
from tilewright.runtime import variant
from tilewright.staging import program_limits

X = np.arange(32, dtype=np.float32).reshape(4, 8)
ERRORS = (tw.Error, pypto.error.PyptoError)


def in_tw(change):
    out = np.zeros_like(X)
    tw.jit(lambda x, out: out.__setitem__(..., change(x)))(X, out)
    return out[0, 1]


def in_pypto(change):
    @jit
    def kernel(x: Fixed, out: Fixed):
        out[:] = change(x)

    kernel(torch.from_numpy(X), out := torch.zeros(4, 8))
    return out[0, 1]


def in_asc(change):
    @asc.jit
    def kernel(x, out):
        global_tensor(out).set_value(0, change(global_tensor(x).get_value(1)))

    kernel[1](X, out := np.zeros(8, np.float32))
    return out[0]


dialects = pytest.mark.parametrize("dialect", [in_tw, in_pypto, in_asc])


def endless(x):
    for _ in itertools.count():
        try:
            x = x + 1.0
        except Exception:
            continue


def nested(depth, x):
    return nested(depth - 1, x) if depth else x + 1.0


@dialects
def test_unrolled_operations(dialect, monkeypatch):
    monkeypatch.setattr(program_limits, "MAX_OPS", 500)
    with pytest.raises(ERRORS, match=r"more than 500 operations[\s\S]*x = x \+ 1.0[\s\S]*loop over a range"):
        dialect(endless)


def test_what_a_loop_stages_again_counts_once(monkeypatch, interpreted):
    def loop(x):
        for _ in range(x.shape[0]):
            x = functools.reduce(lambda x, _: x + 1, "a" * 100, x)
        return x

    monkeypatch.setattr(program_limits, "MAX_OPS", 300)
    assert in_tw(loop) == 401


@dialects
def test_inlining_depth(dialect, interpreted):
    assert dialect(functools.partial(nested, program_limits.MAX_CALLS - 5)) == 2
    with pytest.raises(ERRORS, match=r"calls nest more than 100 deep[\s\S]*in nested[\s\S]*as a loop"):
        dialect(functools.partial(nested, program_limits.MAX_CALLS))
    with pytest.raises(ERRORS, match=r"calls nest too deeply[\s\S]*as a loop"):
        dialect(functools.partial(nested, -1))


def test_kernels_that_call_kernels(interpreted):
    @tw.jit
    def kernel(x, depth):
        return kernel(x, depth[1:]) if depth else x + 1

    assert_same(kernel(X, "a" * (program_limits.MAX_CALLS - 1)), X + 1)


def test_recursion_that_ends_only_at_run_time():
    @tw.jit
    def halve(x):
        return halve(x / 2) if x[0, 1] > 1 else x

    with pytest.raises(tw.StagingError, match="recursion must end while compiling"):
        halve(X)


def with_exits(count):
    lines = [f"    if x[0, 1] == {case}: return\n" for case in range(count)]
    lines, file = ["def cases(x):\n", *lines, "    x[0] = 0\n"], f"<{count} exits>"
    linecache.cache[file] = (0, None, lines, file)
    exec(compile("".join(lines), file, "exec"), namespace := {"__name__": __name__})
    return tw.jit(namespace["cases"])


def test_nested_branches():
    assert with_exits(program_limits.MAX_REGIONS).lower(X.copy()).launches
    with pytest.raises(tw.StagingError, match=r"nest more than 128 deep[\s\S]*in a tensor"):
        with_exits(program_limits.MAX_REGIONS + 1)(X)


def test_rank(run):
    x = np.arange(24.0).reshape(2, *[1] * 14, 3, *[1] * 15, 4)
    flip = tuple(range(call_limits.MAX_AXES))[::-1]
    assert_same(
        run(lambda x: tw.permute_dims(x - tw.max(x, axis=15, keepdims=True), flip), x),
        (x - x.max(15, keepdims=True)).T,
    )
    with pytest.raises(tw.ArgumentError, match=r"`x` has 33 axes, and the limit is 32[\s\S]*reshape"):
        run(lambda x: x + 1, x[None])
    with pytest.raises(tw.ShapeError, match=r"33 axes, and the limit is 32[\s\S]*x\[None\] \+ 1"):
        run(lambda x: x[None] + 1, x)


def test_rank_in_pypto():
    with pytest.raises(ERRORS, match="33 axes, and the limit is 32"):
        in_pypto(lambda x: pypto.reshape(pypto.reshape(x, [1] * 31 + [4, 8]) + 1.0, [4, 8]))


def fill_a_table(x, count):
    table = tw.empty((count, 1024))
    for row in tw.grid(count):
        table[row] = x[0, 1] + row
    x[0, 0] = table[count - 1, 0]


def test_workspace_also_when_warm(run, monkeypatch):
    run(fill_a_table, x := X.copy(), 5)
    with pytest.raises(tw.ShapeError, match=r"needs 4,194,304 GiB of workspace[\s\S]*a tile at a time"):
        run(fill_a_table, x, 1 << 40)
    assert x[0, 0] == 5
    run(fill_a_table, x, 7)
    assert x[0, 0] == 7


def test_workspace_that_could_be_allocated(monkeypatch):
    for module in (call_limits, variant):
        monkeypatch.setattr(module, "MAX_WORKSPACE_BYTES", 1 << 20)

    @jit
    def kernel(x: Rows, out: Rows):
        table = pypto.tensor([x.shape[0], 8], pypto.DT_FP32)
        for row in pypto.loop(x.shape[0]):
            table[row : row + 1, :] = x[row : row + 1, :] + 1.0
        for row in pypto.loop(x.shape[0]):
            out[row : row + 1, :] = table[x.shape[0] - 1 - row : x.shape[0] - row, :]

    x, out = torch.ones(40_000, 8), torch.zeros(40_000, 8)
    kernel(x[:30_000], out[:30_000])
    with pytest.raises(ERRORS, match="of workspace"):
        kernel(x, out)
    assert out.sum() == 2 * 30_000 * 8


def hashed(number):
    for step in list(range(50)):
        number = (number * 3 + step) % 1000 + number // 2
    return number


def test_long_chains_of_run_time_numbers(both_ways):
    def decay(number):
        return functools.reduce(lambda number, _: number * 0.5 + 1, range(400), number)

    assert tw.jit(lambda a, b: (hashed(a), decay(b)))(7, 100.0) == (hashed(7), decay(100.0))


def test_a_long_chain_of_symbolic_scalars(interpreted):
    @jit
    def kernel(x: Rows, out: Fixed):
        out[:] = pypto.view(x, [1, 8], [hashed(x.shape[0]) % 4, 0])

    kernel(torch.from_numpy(X), out := torch.zeros(1, 8))
    assert out.tolist() == [X[hashed(4) % 4].tolist()]


def tangled(xp, x, out):
    """Stores that need one long chain, each other's rows, and rows from before they were overwritten."""
    value, first = x, out[:4] + 0
    for row in list(range(12)):
        value = (value * 3 + row - xp.max(value, axis=-1, keepdims=True)) % 97
        out[row + 1 : row + 5] = out[row : row + 4] + value + first
    return value


@pytest.mark.parametrize("in_tiles", [False, True])
def test_programs_beyond_what_is_fused_at_once(run_compiled, in_tiles, monkeypatch):
    monkeypatch.setattr(grouping, "MAX_MEMBERS", 5)
    monkeypatch.setattr(grouping, "FEW_MEMBERS", 2)
    monkeypatch.setattr(loop_nests, "MAX_STATEMENTS", 3)
    monkeypatch.setattr(cost, "MAX_REPEATED_OPS", 6)
    monkeypatch.setattr(cost, "MAX_SHARERS", 2)

    def kernel(x, out):
        for plane in tw.grid(2) if in_tiles else [0, 1]:
            tangled(tw, x + plane, out[plane])

    x, got, want = X.astype(np.int32), *np.arange(256, dtype=np.int32).reshape(1, 2, 16, 8).repeat(2, 0)
    run_compiled(kernel, x, got)
    for plane in (0, 1):
        tangled(np, x + plane, want[plane])
    assert_same(got, want)


def test_source_grows_with_the_program_and_not_with_its_square():
    def lines(count):
        def prefixes(x, outputs):
            for out in outputs:
                out[...] = x = x * 3 + 1

        return tw.jit(prefixes).lower(X, [X.copy() for _ in range(count)]).source.count("\n")

    assert lines(80) - lines(1) < 2.5 * (lines(40) - lines(1))
