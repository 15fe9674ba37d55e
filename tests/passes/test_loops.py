"""Which sequential loops run in parallel, and the host program around those that do not."""

import numpy as np
import pytest
from support.arrays import normal

import tilewright as tw
from tilewright.ir import ops
from tilewright.passes import pipeline


def structure(function, *args, target="cpu"):
    """The host program's loops, and for each kernel the number of axes in its grid."""

    def describe(block):
        for op in block:
            if isinstance(op, ops.Grid):
                yield len(op.tilings)
            elif isinstance(op, ops.Loop):
                yield list(describe(op.body))
            else:
                for inner in op.blocks:
                    yield from describe(inner)

    return list(describe(tw.jit(function).lower(*args, target=target)._program.body))


def by_rows(x, y):
    for i in range(x.shape[0]):
        y[i] = x[i] * 2 + y[i]


def by_blocks(x, y):
    for i in range((x.shape[0] + 6) // 7):
        y[i * 7 : (i + 1) * 7] = x[i * 7 : (i + 1) * 7] + i


def backwards(x, y):
    for i in range(x.shape[0] - 1, -1, -1):
        y[x.shape[0] - 1 - i] = x[i]


def through_a_reshape(x, y):
    flat = y.reshape(-1)
    for i in range(x.shape[0]):
        flat[i * 40 : i * 40 + 40] = x[i, ::-1]


def alternate_rows(x, y):
    for i in range(x.shape[0] // 2):
        y[2 * i] = y[2 * i + 1] + x[i]


def accumulator_set_in_the_first_iteration(x, y):
    total = xp(x).empty((2,), dtype=x.dtype)
    for i in range(x.shape[0]):
        for j in range(20):
            if j == 0:
                total[...] = x[i, :2]
            else:
                total[...] = total + x[i, 2 * j : 2 * j + 2]
            if j == 19:
                y[i, :2] = total


def scratch_filled_in_parts(x, y):
    row = xp(x).empty((40,), dtype=x.dtype)
    for i in range(x.shape[0]):
        for j in range(40):
            row[j] = x[i, 39 - j] * j
        y[i] = row - row[0]


def table_made_in_the_first_iteration(x, y):
    table = xp(x).empty((40,), dtype=x.dtype)
    for i in range(x.shape[0]):
        if i == 0:
            table[...] = x[i] + 1
        y[i] = x[i] * table


def recurrence(x, y):
    for i in range(1, x.shape[0]):
        y[i] = y[i - 1] * 0.5 + x[i]


def reads_the_next_row(x, y):
    for i in range(x.shape[0] - 1):
        y[i] = y[i + 1] + x[i]


def overlapping_windows(x, y):
    for i in range(x.shape[0] // 2 - 1):
        y[2 * i : 2 * i + 3] = x[i]


def scratch_that_is_only_partly_new(x, y):
    row = xp(x).zeros((40,), dtype=x.dtype)
    for i in range(x.shape[0]):
        row[:39] = x[i, :39]
        row[39] += 1
        y[i] = row


def scratch_that_is_sometimes_new(x, y):
    row = xp(x).zeros((40,), dtype=x.dtype)
    for i in range(x.shape[0]):
        if x[i, 0] > 0:
            row[...] = x[i]
        y[i] = row


def scratch_that_is_read_afterwards(x, y):
    row = xp(x).zeros((40,), dtype=x.dtype)
    for i in range(x.shape[0]):
        row[...] = x[i]
        y[i] = row
    y[0] = row


def rows_chosen_by_data(x, y):
    for i in range(x.shape[0]):
        y[xp(x).astype(abs(x[i, 0]), np.int32)] = x[i]


def ends_early(x, y):
    for i in range(x.shape[0]):
        if x[i, 0] > 2:
            break
        y[i] = x[i]


def xp(x):
    return tw if isinstance(x, tw.Tensor) else np


PARALLEL = [
    by_rows,
    by_blocks,
    backwards,
    through_a_reshape,
    alternate_rows,
    accumulator_set_in_the_first_iteration,
    scratch_filled_in_parts,
    table_made_in_the_first_iteration,
]
SERIAL = [
    recurrence,
    reads_the_next_row,
    overlapping_windows,
    scratch_that_is_only_partly_new,
    scratch_that_is_sometimes_new,
    scratch_that_is_read_afterwards,
    rows_chosen_by_data,
    ends_early,
]


@pytest.mark.parametrize("function", PARALLEL + SERIAL)
def test_a_loop_means_what_it_does_in_numpy(run_compiled, function):
    x, got, want = normal(150, 40), normal(150, 40, seed=1), normal(150, 40, seed=1)
    function(x, want)
    run_compiled(function, x, got)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("function", PARALLEL + SERIAL)
def test_only_independent_iterations_run_in_parallel(function):
    x, y = normal(1000, 40), normal(1000, 40, seed=1)
    lowered = tw.jit(function).lower(x, y)
    [loop, *_] = (
        op for op in ops.walk(lowered._program.body) if any(t.extent.symbols for t in ops.tilings_of(op))
    )
    assert isinstance(loop, ops.Grid if function in PARALLEL else ops.Loop)


@pytest.mark.parametrize("function", PARALLEL)
def test_every_pass_keeps_the_meaning(function, monkeypatch):
    """The interpreter runs a grid backwards and on spoiled scratch, so a wrong promotion shows."""
    from tilewright.backends.cpu.schedule import TARGET_INFO
    from tilewright.runtime import interpreted

    interpret, x = interpreted.interpret, normal(30, 40)
    want = np.zeros_like(x)
    function(x, want)
    program = tw.jit(function).lower(x, want)._program

    def after_each_pass(body, memory, scalars):
        for _, _, staged in pipeline.run_passes(body, program.assumptions, TARGET_INFO):
            copies = {name: array.copy() for name, array in memory.items()}
            interpret(staged, copies, scalars)
            results.append(copies["arg1_y"])

    results = []
    monkeypatch.setenv("TILEWRIGHT_INTERPRET", "1")
    monkeypatch.setattr(interpreted, "interpret", after_each_pass)
    tw.jit(function)(x, np.zeros_like(x))
    assert len(results) > 5
    for got in results:
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


def test_nested_loops_become_one_grid():
    def nested(x, y):
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                y[i, j] = x[i, j] / tw.sum(x[i, j])

    assert structure(nested, normal(2, 300, 16), normal(2, 300, 16)) == [2]


def power_iteration(a, v, steps):
    for _ in range(steps):
        v = a @ v
        v = v / xp(v).max(abs(v))
    return v


def test_a_serial_loop_runs_large_operations_in_parallel(run_compiled):
    host = structure(power_iteration, normal(2048, 2048), normal(2048, 16), 30)
    [[product, *_]] = (step for step in host if isinstance(step, list))
    assert product > 0
    a, v = normal(200, 200), normal(200, 100, seed=1)
    np.testing.assert_allclose(run_compiled(power_iteration, a, v, 3), power_iteration(a, v, 3), atol=1e-5)


def test_a_serial_loop_of_small_operations_is_one_kernel():
    assert structure(recurrence, normal(1000, 40), normal(1000, 40), target="cuda:sm_90") == [0]


def test_the_workspace_is_reused(run_compiled):
    def layers(x, w, count: tw.Const):
        for _ in range(count):
            x = xp(x).tanh(x @ w)
        return x

    def size(count):
        lowered = tw.jit(layers).lower(np.zeros((4096, 64), np.float32), w, count)
        assert lowered.launches == count
        return lowered._program.assumptions.value(lowered._generated.workspace_bytes)

    x, w = normal(70, 64), normal(64, 64, seed=1) / 8
    assert size(8) == size(4)
    np.testing.assert_allclose(run_compiled(layers, x, w, 5), layers(x, w, 5), atol=1e-5)


def test_an_unknown_number_of_huge_iterations_shares_out_each_one():
    def project(x, w, y, count):
        for i in range(count[0]):
            y[i] = x[i] @ w

    def host(width):
        x = np.zeros((4, 16, width), np.float32)
        return structure(project, x, np.zeros((width, width), np.float32), x.copy(), np.array([1]))

    assert host(64) == [1] and isinstance(host(2048)[0], list)
