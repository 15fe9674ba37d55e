"""Hopper's schedules for matmuls: warpgroups, bulk copies by a producer warp, and persistent blocks."""

import ml_dtypes
import numpy as np
import pytest
from support import tile_kernels
from support.arrays import bfloat16, normal
from support.backends import GPU, Backend
from support.cuda_code import compiled, tune
from support.emulated_gpu import DRIVER
from support.matrices import among_nans, close, wide
from support.tile_kernels import blocked, matmul

import tilewright as tw
from tilewright import ops
from tilewright.backends.cuda import CudaTarget

ALL = {"warpgroups": 1, "bulk_copies": 1, "persistent": 1}
SQUARE = np.empty((1024, 1024), bfloat16)


@pytest.fixture(params=["emulated-cuda", *GPU])
def run(request, monkeypatch):
    return Backend(request.param, monkeypatch)


def explained(function, *arguments, architecture=90):
    return " ".join(str(tw.jit(function).lower(*arguments, target=f"cuda:sm_{architecture}")).split())


@pytest.mark.parametrize(
    ("knobs", "tile", "orders", "dtype"),
    [
        ({"warpgroups": 1}, (128, 80, 48), "FC", np.float16),
        (ALL, (128, 32, 64), "CC", bfloat16),
        (ALL, (64, 48, 32), "FF", bfloat16),
        ({"bulk_copies": 1}, (32, 32, 24), "CC", np.float32),
    ],
)
def test_ragged_tiles(run, monkeypatch, knobs, tile, orders, dtype):
    tune(monkeypatch, **knobs)
    shapes = [(136, 200), (200, 88)]
    a, b = (
        among_nans(normal(*shape, dtype=dtype), order) for shape, order in zip(shapes, orders, strict=True)
    )
    text = explained(blocked, a, b, *tile)
    assert ("wgmma" in text, "producer warp" in text) == ("warpgroups" in knobs, "bulk_copies" in knobs)
    close(run(blocked, a, b, *tile), wide(a) @ wide(b))


def test_float8_of_both_kinds_keeps_its_sums_accurate(run, monkeypatch):
    tune(monkeypatch, **ALL)
    a, b = normal(70, 1024, dtype=ml_dtypes.float8_e4m3fn), normal(1024, 32, dtype=ml_dtypes.float8_e5m2)
    a[0], a[0, :128], b[:, 0] = 2**-6, 64, 1
    got, want = run(blocked, a, b, 64, 32, 256), wide(a) @ wide(b)
    assert got[0, 0] == want[0, 0]
    close(got[1:], want[1:], 1e-3)


def test_causal_attention_does_not_multiply_what_lies_beyond_its_keys(run, monkeypatch):
    """A box holds the later values too, and the last of them is infinite."""
    tune(monkeypatch, **ALL)
    q, k, v = (normal(1, 2, n, 80, dtype=bfloat16, seed=seed) for seed, n in enumerate((150, 153, 153)))
    weights = np.exp(wide(q) @ wide(k).mT / 80**0.5) * np.tri(150, 153, 3)
    want = weights @ wide(v) / weights.sum(-1, keepdims=True)
    v[:, :, -1] = np.inf
    assert "wgmma, bulk copies" in explained(lambda *x: ops.attention(*x, causal=True), q, k, v)
    close(run(ops.attention, q, k, v, causal=True)[:, :, :128], want[:, :, :128], 8e-3)


def paged(a, pages, table, stop):
    out = tw.empty((table.shape[0], 64, 32), dtype=tw.float32)
    for n in tw.grid(table.shape[0]):
        total = tw.zeros((64, 32))
        for number in tw.tiles(table.shape[1]):
            if table[n, number] == stop:
                break
            total += matmul(a, pages[table[n, number] // 2])
        out[n] = total
    return out


def test_the_producer_follows_tables_and_early_exits(run, monkeypatch):
    tune(monkeypatch, **ALL, stages=2)
    a, pages = normal(64, 16, dtype=bfloat16), normal(4, 16, 32, dtype=bfloat16)
    table = np.array([[0, 2, 4, 6, 2], [9, 0, 0, 0, 0], [6, 6, 9, 0, 0]] * 2, np.int32)
    assert "producer warp" in explained(paged, a, pages, table, 9)
    want = [wide(a) @ wide(pages[row[np.cumsum(row == 9) == 0] // 2]).sum(0) for row in table]
    close(run(paged, a, pages, table, 9), np.stack(want))
    if run.name == "emulated-cuda":
        assert (DRIVER.launches[-1].blocks, DRIVER.launches[-1].threads) == (4, 160)


def until_large(a, b):
    out = tw.empty((a.shape[0], 64), dtype=tw.float32)
    for rows in tw.grid(a.shape[0], tile=64):
        total = tw.zeros((rows.size, 64))
        for k in tw.tiles(a.shape[1], tile=64):
            total += matmul(a[rows, k], b[k, :64])
            if tw.max(total) > 9:
                break
        out[rows] = total
    return out


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ((until_large, SQUARE, SQUARE), "depends on what it computes"),
        ((blocked, SQUARE[:, 1:], SQUARE[1:], 64, 64, 64), "not an aligned box"),
        ((blocked, SQUARE[::-1], SQUARE, 64, 64, 64), "not an aligned box"),
    ],
)
def test_explain_says_why_there_is_no_producer(monkeypatch, call, reason):
    tune(monkeypatch, **ALL)
    assert reason in explained(*call).partition("no bulk copies, as")[2]


def test_the_instructions_of_a_plain_tile_loop(monkeypatch):
    tune(monkeypatch, **ALL)
    ptx, log = compiled(tw.jit(blocked), SQUARE, SQUARE, 128, 256, 64)
    for instruction in ("m64n256k16", "cp.async.bulk.tensor.2d", "mbarrier.try_wait", "setmaxnreg"):
        assert instruction in ptx
    # The assembler says so if it has to wait between matmuls, or ignores `setmaxnreg`.
    assert "Used 168 registers" in log and "0 bytes spill stores" in log and "(C75" not in log


def test_other_architectures_take_what_they_have(monkeypatch):
    tune(monkeypatch, **ALL)
    older, newer = (explained(blocked, SQUARE, SQUARE, 128, 128, 64, architecture=sm) for sm in (80, 100))
    assert "mma.sync, operands copied" in older and "mma.sync, bulk copies" in newer


@pytest.mark.parametrize("architecture", [100, 120])
def test_later_architectures_hand_registers_over_too(monkeypatch, architecture):
    tune(monkeypatch, **ALL, product_warps=8)
    ptx, log = compiled(tw.jit(blocked), SQUARE, SQUARE, 128, 128, 32, architecture=architecture)
    assert "setmaxnreg" in ptx and "(C75" not in log


def test_they_are_offered_to_tuning_and_are_no_defaults():
    lowered = tw.jit(blocked).lower(SQUARE, SQUARE, 128, 128, 64, target="cuda:sm_90")
    assert "wgmma" not in lowered.source and "cp.async.bulk" not in lowered.source
    assert ALL in CudaTarget(90).alternatives(lowered._staged)
    assert not any(ALL.keys() & tuning for tuning in CudaTarget(80).alternatives(lowered._staged))


def test_an_operand_of_several_matmuls_is_copied_once(monkeypatch):
    tune(monkeypatch, **ALL)
    q, k, v = np.empty((3, 2, 999, 64), bfloat16)
    source = tw.jit(tile_kernels.linear_attention).lower(q, k, v, target="cuda:sm_90").source
    assert source.count("_ring.receive();") == 3


def test_tiles_go_in_an_order_that_suits_their_operands_or_their_lengths():
    assert "in bands of rows" in explained(blocked, SQUARE, SQUARE, 128, 128, 64)
    q = SQUARE.reshape(1, 4, 4096, 64)
    assert "last first" in explained(lambda q: ops.attention(q, q, q, causal=True), q)


def test_bands_give_each_tile_to_one_block(run):
    a, b = normal(170, 16, dtype=bfloat16), normal(16, 48, dtype=bfloat16)
    close(run(blocked, a, b, 16, 16, 16), wide(a) @ wide(b))
