"""Slices, reshapes and joins, and writing through them. NumPy runs the same function for the answer."""

import inspect

import numpy as np
import pytest
from support.arrays import assert_same, bfloat16, normal

import tilewright as tw


def slices(xp, x):
    return (
        x[1:],
        x[-2, ..., None],
        x[:, ::-1, 1::3],
        x[:100, 5:2],
        x[None, ::-2, -100:3, 7],
        x[2, 3, 4, ...],
        x[:, 4:0:-3],
    )


def reshapes(xp, x):
    moved = xp.permute_dims(x, (2, 0, 1))
    return (
        xp.reshape(moved, (-1, 10)),
        x.reshape(2, -1, 8),
        x.mT,
        x.T,
        xp.moveaxis(x, 0, -1),
        xp.reshape(x[:, 1:], -1),
    )


def joins(xp, x):
    parts = xp.unstack(x, axis=1)
    uneven = xp.concat([x[..., :3], -x, x[..., :0], x[..., 5:] * 2], axis=-1)
    return (
        uneven,
        xp.concat([x, x[:1]]),
        xp.stack(parts[::-1], axis=-1),
        xp.concat([x, x[0]], axis=None),
        xp.max(uneven, axis=-1),
    )


def rearrangements(xp, x):
    row = xp.squeeze(xp.expand_dims(x[0], axis=1), axis=1)
    rolled = xp.roll(x, (1, -25), axis=(0, 2))
    return (
        xp.flip(x),
        rolled,
        xp.roll(row, 7),
        xp.repeat(x, 3, axis=1),
        xp.tile(row, (2, 1, 2)),
        xp.tril(x),
        xp.triu(x, k=3),
    )


def creation(xp, x):
    made = (
        xp.arange(3, 40, 4),
        xp.arange(x.shape[0], 0, -1),
        xp.eye(4, 6, k=1, dtype=x.dtype),
        xp.full((2, 3), 7),
    )
    floats = (
        xp.linspace(0, 2, 5, dtype=x.dtype),
        xp.arange(0, 2, 0.25, dtype=x.dtype),
        xp.asarray([[1, 2.5]], dtype=x.dtype),
    )
    return (
        *made,
        *floats,
        xp.ones_like(x),
        xp.zeros(x.shape[:2], dtype=xp.bool),
        xp.broadcast_to(x[0, 0], (2, 20)),
    )


def views_see_later_writes(xp, x):
    view, snapshot, copy = x[0], x[0].astype(x.dtype), xp.asarray(x[0], copy=True)
    x[...] = x + 1
    view[1] = 5
    return view * 1, snapshot, copy


def right_side_is_evaluated_first(xp, x):
    x[:4, :4, 0] = x[:4, :4, 0].mT
    x[1:] = x[:-1]
    x[...] = x[..., ::-1] - xp.max(x, axis=0)
    return ()


def writes_through_reshapes(xp, x):
    x.reshape(-1, 2)[::3, 1] = 0
    x.mT[0, 1:] += 2
    x[..., :10], x[..., 10:] = x[..., 10:] * 1, x[..., :10] * 1
    return (xp.min(x, axis=-1),)


def local_tensors_are_views_too(xp, x):
    y = x * 2
    row, before = y[1], y + 0
    y[:, 1:3] = 7
    y[..., ::-2] = x[..., :10]
    y += 1
    z = xp.empty_like(x)
    z.reshape(-1, 4)[:, :2], z.reshape(-1, 4)[:, 2:] = 1, x.reshape(-1, 4)[:, :2]
    return y, row, before, z, z * 2


def many_partial_writes(xp, x):
    y = xp.zeros_like(x)
    for column in range(20):
        y[..., column] = x[..., 19 - column] * column
    return (y,)


def reinterpreted_bits(xp, x):
    x.view(xp.int32)[0] &= 0x7FFF0000
    x.view(xp.uint8)[1, :, 3::4] = 64
    return (
        x.view(xp.int32),
        x.view(xp.uint8),
        x.view(xp.int16)[..., 1::2],
        (x + 0).view(xp.int64),
        x.view(xp.int16).view(xp.float32),
    )


PROGRAMS = [
    slices,
    reshapes,
    joins,
    rearrangements,
    creation,
    views_see_later_writes,
    right_side_is_evaluated_first,
    writes_through_reshapes,
    local_tensors_are_views_too,
    many_partial_writes,
    reinterpreted_bits,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_as_in_numpy(run, program):
    ours, theirs = normal(4, 5, 20), normal(4, 5, 20)
    for got, want in zip(run(program, tw, ours), program(np, theirs), strict=True):
        assert_same(got, np.asarray(want))
    assert_same(ours, theirs)


def test_every_axis_can_be_given_by_position():
    signatures = {name: inspect.signature(f) for name, f in vars(tw).items() if inspect.isfunction(f)}
    kinds = {name: s.parameters["axis"].kind for name, s in signatures.items() if "axis" in s.parameters}
    assert {"concat", "sum"} < kinds.keys()
    assert [name for name, kind in kinds.items() if kind is not inspect.Parameter.POSITIONAL_OR_KEYWORD] == []
    x = normal(2, 3)
    assert_same(tw.jit(lambda x: tw.stack([x, -x], -1))(x), np.stack([x, -x], -1))


def test_a_large_transpose_in_place(run):
    def transpose(x):
        x[...] = x.mT

    x = normal(400, 400)
    run(transpose, x)
    assert_same(x, normal(400, 400).T)


def test_a_row_too_long_for_the_chip_is_reversed_in_place(run_compiled):
    def reverse(x):
        x[...] = x[:, ::-1]

    shape = (3, 20_000) if run_compiled.name == "emulated-cuda" else (40, 100_000)
    x = normal(*shape)
    run_compiled(reverse, x)
    assert_same(x, normal(*shape)[:, ::-1])


def test_assignment_converts_and_broadcasts(run):
    def fill(out, row, value):
        out[0] = row
        out[1] = value
        out[2] = row[None, :1]

    out, row = np.zeros((3, 9), bfloat16), normal(9)
    run(fill, out, row, 1.001)
    assert_same(out, np.stack([row, np.full(9, 1.001), np.full(9, row[0])]).astype(bfloat16))


def test_run_time_integers_as_indices_and_sizes(run):
    def window(x, start, count):
        return x[start : start + count] * 1, x[:, start] * 1, tw.arange(count)

    x = normal(10, 12)
    for start, count in [(2, 3), (5, 1), (0, 4), (8, 5), (-3, 2), (3, 0), (4, -2), (1, 6)]:
        wanted = x[start : start + count], x[:, start], np.arange(count)
        for got, want in zip(run(window, x, start, count), wanted, strict=True):
            assert_same(got, want)
    with pytest.raises(tw.ShapeError, match="index 12 is out of range"):
        run(window, x, 12, 1)


def test_a_slice_that_happens_to_have_one_row_broadcasts(run):
    def subtract_odd_rows(x):
        return x - x[1::2]

    for rows in (3, 2):
        x = normal(rows, 8)
        assert_same(run(subtract_odd_rows, x), x - x[1])
    with pytest.raises(tw.ShapeError, match="cannot broadcast"):
        run(subtract_odd_rows, normal(4, 8))


def test_one_function_serves_shapes_that_broadcast_differently(run):
    def add(a, b):
        return a + b

    for first, second in [
        ((1, 8), (1, 8)),
        ((5, 8), (1, 8)),
        ((5, 8), (5, 8)),
        ((1, 8), (3, 8)),
        ((5, 1), (5, 8)),
    ]:
        a, b = normal(*first), normal(*second, seed=1)
        assert_same(run(add, a, b), a + b)


def test_a_wrong_call_of_a_method_names_the_tensors_class():
    with pytest.raises(tw.StagingError, match=r"Tensor\.astype\(\) got an unexpected keyword"):
        tw.jit(lambda x: x.astype(tw.int8, casting="safe"))(np.ones(3))
