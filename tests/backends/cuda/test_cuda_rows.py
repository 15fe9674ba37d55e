"""Rows on CUDA: unaligned, wider than registers, summed by columns, and under every knob."""

import dataclasses
import re

import numpy as np
import pytest
from support import arrays
from support.arrays import assert_close, assert_same, bfloat16, normal, wide
from support.backends import GPU, Backend
from support.cuda_code import accesses, compiled, tune
from support.emulated_gpu import DRIVER

import tilewright as tw
from tilewright import ops
from tilewright.backends.cuda import schedule


@pytest.fixture(params=["emulated-cuda", *GPU])
def run(request, monkeypatch):
    return Backend(request.param, monkeypatch)


@pytest.mark.parametrize(
    "dtypes", [(np.int8, np.int8), (np.int16, np.int16), (np.int8, np.float32), (np.int16, np.float32)]
)
def test_rows_at_every_offset_leave_their_neighbours_alone(run, dtypes):
    def converted(x, out):
        out[...] = x

    x = np.random.default_rng(0).integers(-99, 99, (17, 1101)).astype(dtypes[0])[:, 2:-2]
    surround = np.full((17, 1103), 127, dtypes[1])
    run(converted, x, surround[:, 3:-3])
    assert_same(surround, np.pad(x.astype(dtypes[1]), ((0, 0), (3, 3)), constant_values=127))


def test_an_unaligned_row_has_the_bits_of_an_aligned_one_also_in_place(run):
    def rows(offset):
        storage = normal(2, 9, 1043, dtype=bfloat16) if offset else np.empty((2, 9, 1040), bfloat16)
        x, residual = storage[..., offset : offset + 1037]
        x[...], residual[...] = normal(2, 9, 1037, dtype=bfloat16)
        run(ops.fused_add_rmsnorm, x, residual, normal(1037, dtype=bfloat16))
        return x, residual

    for shifted, aligned in zip(rows(3), rows(0), strict=True):
        assert_same(shifted, aligned)


def test_an_odd_width_is_read_with_16_byte_accesses_and_mostly_written_so():
    x = np.empty((64, 4099), bfloat16)
    ptx, log = compiled(ops.rmsnorm, x, x[0].copy())
    assert {kind for kind in accesses(ptx) if kind.startswith("ld")} == {"ld.global.v4.u32"}
    assert "st.global.v4.u32" in ptx and "0 bytes stack frame" in log


@pytest.mark.parametrize(("width", "kilobytes"), [(33_000, None), (33_003, None), (33_003, 40)])
def test_a_long_row_has_the_same_bits_from_shared_memory(run, monkeypatch, width, kilobytes):
    x = normal(2, width, dtype=bfloat16)
    tune(monkeypatch, row_cache_kilobytes=kilobytes)
    assert "tw_start_row<" in ops.softmax.lower(x, target="cuda:sm_90").source
    cached = run(ops.softmax, x)
    assert_close(cached, arrays.softmax(x))
    if kilobytes:
        tune(monkeypatch, row_cache_kilobytes=0)
        assert_same(cached, run(lambda x: ops.softmax(x), x))


def test_a_long_row_that_is_overwritten_and_gathered_from(run):
    def relative(x, g, rows):
        total = tw.sum(x[:, 7:] * g[:, 7:], axis=-1, keepdims=True)
        g[:, 7:] = (g[:, 7:] - total) * x[:, 7:] + x[rows, 7:]

    x, g, rows = normal(2, 33_007), normal(2, 33_007)[::-1].copy(), np.array([1, 0])
    want = wide(g)
    want[:, 7:] = (g - (want * x)[:, 7:].sum(-1, keepdims=True))[:, 7:] * x[:, 7:] + x[rows, 7:]
    run(relative, x, g, rows)
    np.testing.assert_allclose(g, want, rtol=1e-4, atol=1e-3)


def test_a_row_of_128k_is_copied_to_shared_memory_once_and_does_not_spill():
    ptx, log = compiled(ops.softmax, np.broadcast_to(np.empty((1, 1), bfloat16), (256, 1 << 17)).copy())
    assert accesses(ptx) == {"ld.global.v4.u32", "st.global.v4.u32"} and "cp.async.cg" in ptx
    assert "ld.shared.v4" in ptx and "0 bytes stack frame" in log
    # One instruction for a maximum, and not three.
    assert "max.NaN.f32" in ptx and "setp.nan" not in ptx


def test_newer_cards_move_32_bytes_at_a_time():
    x = np.empty((64, 4096), bfloat16)
    new, old = (compiled(ops.rmsnorm, x, x[0].copy(), architecture=n) for n in (100, 90))
    widest = r"{}\.global\.(v8\.[bu]32|v4\.[bu]64)"
    assert all(re.search(widest.format(action), new[0]) for action in ("ld", "st"))
    assert not re.search(widest.format("(ld|st)"), old[0]) and "0 bytes stack frame" in new[1]


@pytest.mark.parametrize("width", [8, 1048, 2051])
def test_vectors_of_32_bytes_at_any_alignment(monkeypatch, width):
    def several(x, weight):
        return ops.rmsnorm(x, weight), tw.sum(x * weight, axis=0), x[:, ::-1].astype(tw.float8_e4m3fn)

    x, weight = normal(5, width, dtype=bfloat16), normal(width)
    expected = Backend("interpreter", monkeypatch)(several, x, weight)
    assert "#define TW_LANES 16" in tw.jit(several).lower(x, weight, target="cuda:sm_100").source
    for got, want in zip(
        Backend("emulated-cuda", monkeypatch, 100)(several, x, weight), expected, strict=True
    ):
        assert_close(got, wide(want), ulps=8)


@pytest.mark.parametrize(
    ("settings", "blocks", "threads"),
    [
        ({"vectors_per_thread": 1, "block_threads": 512}, 5, 512),
        ({"vectors_per_thread": 8, "block_threads": 32}, 9, 32),
    ],
)
def test_knobs_set_the_shape_of_a_launch(monkeypatch, settings, blocks, threads):
    tune(monkeypatch, **settings)
    x, weight = normal(18, 1000, dtype=bfloat16), normal(1000, dtype=bfloat16)
    assert_close(Backend("emulated-cuda", monkeypatch)(ops.rmsnorm, x, weight), arrays.rmsnorm(x, weight))
    assert (DRIVER.launches[-1].blocks, DRIVER.launches[-1].threads) == (blocks, threads)


def test_a_weights_gradient_is_summed_in_the_registers_of_the_row_kernel(run, monkeypatch):
    def gradients(g, x):
        normed = x * tw.rsqrt(tw.mean(x * x, axis=-1, keepdims=True))
        return g - normed * tw.mean(g * normed, axis=-1, keepdims=True), tw.sum(g * normed, axis=0)

    large = np.empty((4096, 4096), np.float32)
    ptx, log = compiled(tw.jit(gradients), large, large)
    assert (
        ptx.count(".entry") == 2
        and log.count("0 bytes stack frame") == 2
        and "ld.shared.v4" not in ptx.split(".entry")[1]
    )

    g, x = normal(2, 70, 1030)
    apart, limits = run(gradients, g, x), schedule.Schedule.target_info
    few = {"busy_tiles": 2, "min_summed_elements": 0}
    monkeypatch.setattr(
        schedule.Schedule, "target_info", lambda self: dataclasses.replace(limits(self), **few)
    )
    assert "chunk in tiles" in tw.jit(gradients).lower(g, x, target="cuda:sm_90").ir
    for got, want in zip(run(lambda g, x: gradients(g, x), g, x), apart, strict=True):
        assert_same(got, want)
