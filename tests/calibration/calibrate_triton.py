"""Triton's kernels must give right numbers on the executor, with no fault."""

import itertools
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_allclose, assert_array_equal
from support.ptx import Fault
from triton.experimental.gluon.language import NVMMASharedLayout

from calibration import gluon_kernels, kernels, launching
from calibration.launching import Descriptor

FLOAT8 = [float8_e4m3fn, float8_e5m2]
# Of the operands and of the sums.
MATMUL_DTYPES = [
    *((dtype, np.float32) for dtype in (np.float16, bfloat16, np.float32, *FLOAT8)),
    (np.float16, np.float16),
    (np.int8, np.int32),
]
ORDERS = list(itertools.product([False, True], repeat=2))
both_architectures = pytest.mark.parametrize("architecture", [80, 90])


def integers(*shape, dtype, seed=0):
    """Every dtype holds these exactly, and their sums too."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def normal(*shape, dtype, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def wide(array):
    return array.astype(np.float64)


def check_matmul(
    run, architecture, dtypes, *, by, orders=(False, True), block=(64, 64, 64), doubled=False, **options
):
    """The edges are ragged, and K takes more steps than the pipeline has stages."""
    (bm, bn, bk), (dtype, sums) = block, dtypes
    m, n, k = bm + 16, bn + 16, 4 * bk + 16
    a, b, c = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype, seed=1), np.full((m, n), 99, sums)
    left, right = (x.T.copy() if transposed else x for x, transposed in zip((a, b), orders, strict=True))
    options |= {"BM": bm, "BN": bn, "BK": bk, "A_DOUBLED": doubled}
    options |= {"A_TRANSPOSED": orders[0], "B_TRANSPOSED": orders[1]}
    if by == "pointers":
        text = run(kernels.pointer_matmul, architecture, (2, 2), left, right, c, m, n, k, **options)
    else:
        left = Descriptor(left, (bk, bm) if orders[0] else (bm, bk))
        right = Descriptor(right, (bn, bk) if orders[1] else (bk, bn))
        out = Descriptor(c, (bm, bn))
        text = run(kernels.descriptor_matmul, architecture, (2, 2), left, right, out, k, **options)
    assert_array_equal(c, (1 + doubled) * wide(a) @ wide(b))
    return text


@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("dtypes", MATMUL_DTYPES)
def test_mma(run, dtypes, orders):
    architecture = 89 if dtypes[0] in FLOAT8 else 80
    assert "mma.sync" in check_matmul(
        run, architecture, dtypes, by="pointers", orders=orders, block=(32, 32, 32)
    )


@pytest.mark.parametrize("by", ["pointers", "descriptors"])
@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("dtypes", MATMUL_DTYPES)
def test_wgmma(run, dtypes, orders, by):
    assert "wgmma" in check_matmul(run, 90, dtypes, by=by, orders=orders, block=(64, 32, 32))


@pytest.mark.parametrize("by", ["pointers", "descriptors"])
@pytest.mark.parametrize("dtypes", MATMUL_DTYPES)
def test_wgmma_with_a_in_registers(run, dtypes, by):
    text = check_matmul(run, 90, dtypes, by=by, doubled=True)
    assert re.search(r"wgmma.mma_async\S+ \{[^}]*\}, \{", text)


@pytest.mark.parametrize("orders", [(False, True), (True, False)])
@pytest.mark.parametrize(("block", "warps"), [((64, 16, 16), 4), ((128, 256, 64), 8), ((128, 64, 128), 4)])
def test_wgmma_shapes(run, block, warps, orders):
    check_matmul(
        run, 90, (bfloat16, np.float32), by="descriptors", orders=orders, block=block, num_warps=warps
    )


@pytest.mark.parametrize("by", ["pointers", "descriptors"])
def test_a_cluster(run, by):
    text = check_matmul(run, 90, (np.float16, np.float32), by=by, block=(128, 128, 32), num_ctas=2)
    assert ".reqnctapercluster 2" in text


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize(
    ("dtype", "a_order", "b_order"),
    [
        *itertools.product([np.float16], ["K", "MN", "registers"], ["K", "MN"]),
        *itertools.product([np.float32, float8_e4m3fn, np.int8], ["K", "registers"], ["K"]),
    ],
)
def test_each_layout_of_wgmma(run, dtype, a_order, b_order, swizzle):
    k = 128 // np.dtype(dtype).itemsize
    a, b = integers(64, k, dtype=dtype), integers(k, 128, dtype=dtype, seed=1)
    c = np.zeros((64, 128), np.int32 if dtype is np.int8 else np.float32)
    layout = {"SWIZZLE": swizzle, "A_ORDER": a_order, "B_ORDER": b_order}
    run(gluon_kernels.laid_out_matmul, 90, (1,), a, b, c, N=128, K=k, **layout)
    assert_array_equal(c, wide(a) @ wide(b))


@pytest.mark.parametrize("consumers", [1, 2])
def test_a_warp_that_copies_and_warpgroups_that_multiply(run, consumers):
    m = 64 * consumers
    a, b = integers(m, 160, dtype=bfloat16), integers(160, 64, dtype=bfloat16)
    c = np.zeros((m, 64), np.float32)
    left = Descriptor(a, (m, 32), NVMMASharedLayout(64, 16))
    right = Descriptor(b, (32, 64), NVMMASharedLayout(128, 16))
    assert "setmaxnreg" in run(
        gluon_kernels.specialised_matmul, 90, (1,), left, right, c, 5, num_warps=4 * consumers
    )
    assert_array_equal(c, wide(a) @ wide(b))


@pytest.mark.parametrize("blocks", [2, 4])
def test_multicast(run, blocks):
    m, axes = 64 * blocks, range(blocks // 2)
    a, b = integers(m, 32, dtype=np.float16), integers(32, 64, dtype=np.float16)
    c = np.zeros((m, 64), np.float32)
    left = Descriptor(a, a.shape, NVMMASharedLayout(64, 16, cga_layout=[[1 << bit, 0] for bit in axes]))
    right = Descriptor(b, b.shape, NVMMASharedLayout(128, 16, cga_layout=[[0, 0] for _ in axes]))
    assert "multicast::cluster" in run(
        gluon_kernels.multicast_matmul, 90, (1,), left, right, c, num_ctas=blocks
    )
    assert_array_equal(c, wide(a) @ wide(b))


def test_asynchronous_stores(run):
    x, out = np.arange(32 * 32, dtype=np.int32).reshape(32, 32), np.zeros((32, 32), np.int32)
    assert "st.async" in run(gluon_kernels.transpose_across_blocks, 90, (1,), x, out, N=32, num_ctas=2)
    assert_array_equal(out, x.T)


@pytest.mark.parametrize("row_bytes", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
def test_tensor_copies_in_each_swizzle(run, dtype, row_bytes):
    columns = row_bytes // np.dtype(dtype).itemsize
    x, padded = integers(21, 2 * columns, dtype=dtype), np.full((32, 2 * columns), 99, dtype)
    want = padded.copy()
    rows, across = np.ogrid[:21, : 2 * columns]
    want[:21] = x + (rows % 16 + 2 * (across % columns)).astype(dtype)
    source, target = (Descriptor(array, (16, columns)) for array in (x, padded[:21]))
    run(kernels.descriptor_copy, 90, (2, 2), source, target, ROWS=16, COLUMNS=columns)
    assert_array_equal(padded, want)


@pytest.mark.parametrize("fill", [0, np.nan])
@pytest.mark.parametrize("corner", [(0, 0, 0), (2, 7, 16), (-1, -3, -8)])
def test_a_box_beyond_the_edges(run, corner, fill):
    x, out = normal(3, 9, 24, dtype=np.float32)[..., :21], np.ones((2, 8, 32), np.float32)
    source = Descriptor(x, out.shape, pads_with_nan=fill != 0)
    run(kernels.descriptor_box, 90, (1,), source, out, *corner, A=2, B=8, C=32)
    box = tuple(slice(32 + start, 32 + start + size) for start, size in zip(corner, out.shape, strict=True))
    assert_array_equal(out, np.pad(x, 32, constant_values=fill)[box])


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int32])
def test_a_reducing_tensor_copy(run, dtype):
    x, out = integers(48, 32, dtype=dtype), np.ones((16, 32), dtype)
    source, target = Descriptor(x, out.shape), Descriptor(out, out.shape)
    run(kernels.descriptor_sum, 90, (3,), source, target, ROWS=16, COLUMNS=32)
    assert_array_equal(wide(out), 1 + wide(x).reshape(3, 16, 32).sum(0))


@pytest.mark.parametrize(("architecture", "by"), [(80, "pointers"), (90, "pointers"), (90, "descriptors")])
@pytest.mark.parametrize(("dtype", "rows", "features"), [(np.float16, 64, 64), (bfloat16, 128, 32)])
def test_attention(run, architecture, by, dtype, rows, features):
    q, k, v, out = (normal(256, features, dtype=dtype, seed=seed) for seed in range(4))
    arguments, kernel = (q, k, v, out), kernels.pointer_attention
    if by == "descriptors":
        kernel, heights = kernels.descriptor_attention, (rows, 32, 32, rows)
        arguments = [Descriptor(x, (height, features)) for x, height in zip(arguments, heights, strict=True)]
    run(kernel, architecture, (256 // rows,), *arguments, BM=rows, BN=32, D=features, num_warps=rows // 16)
    weights = np.tril(np.exp2(wide(q) @ wide(k).T))
    assert_allclose(
        wide(out),
        weights / weights.sum(1, keepdims=True) @ wide(v),
        atol=4e-3 if dtype is np.float16 else 3e-2,
    )


@both_architectures
@pytest.mark.parametrize(("dtype", "width", "tolerance"), [(np.float32, 1000, 1e-5), (np.float16, 77, 1e-3)])
def test_softmax(run, architecture, dtype, width, tolerance):
    x, out = normal(3, width, dtype=dtype), np.zeros((3, width), dtype)
    run(kernels.softmax, architecture, (3,), x, out, width, BLOCK=1024)
    assert_allclose(wide(out), np.exp(wide(x)) / np.exp(wide(x)).sum(1, keepdims=True), rtol=tolerance)


@both_architectures
def test_layer_norm(run, architecture):
    x, out = normal(2, 2048, dtype=bfloat16), np.zeros((2, 2048), bfloat16)
    run(kernels.layer_norm, architecture, (2,), x, out, BLOCK=2048, num_warps=8)
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    assert_allclose(wide(out), centred / centred.std(1, keepdims=True), rtol=2**-8, atol=1e-6)


@both_architectures
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_reductions(run, architecture, dtype, axis):
    x = (100 * normal(16, 256, dtype=np.float32)).round().astype(dtype)
    sums, peaks, places = (np.zeros(x.shape[1 - axis], kind) for kind in (dtype, dtype, np.int32))
    run(kernels.reductions, architecture, (1,), x, sums, peaks, places, ROWS=16, COLUMNS=256, AXIS=axis)
    assert_array_equal([sums, peaks, places], [x.sum(axis), x.max(axis), x.argmin(axis)])


@both_architectures
@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, False), (1, True)])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_scans(run, architecture, dtype, axis, reverse):
    x, out = integers(8, 512, dtype=dtype), np.zeros((8, 512), dtype)
    run(kernels.scan, architecture, (1,), x, out, ROWS=8, COLUMNS=512, AXIS=axis, REVERSE=reverse)
    assert_array_equal(out, np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis))


@both_architectures
def test_sort(run, architecture):
    x, out = normal(512, dtype=np.float32), np.zeros(512, np.float32)
    run(kernels.sort, architecture, (1,), x, out, BLOCK=512)
    assert_array_equal(out, np.sort(x))


@both_architectures
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
def test_transpose(run, architecture, dtype):
    x, out = (30 * normal(32, 64, dtype=np.float32)).astype(dtype), np.zeros((64, 32), dtype)
    run(kernels.transpose, architecture, (1,), x, out, ROWS=32, COLUMNS=64)
    assert_array_equal(out, x.T)


@pytest.mark.parametrize("narrow", [np.float16, bfloat16, *FLOAT8, np.int8])
def test_conversions(run, narrow):
    x, there, back = 20 * normal(512, dtype=np.float32), np.zeros(512, narrow), np.zeros(512, np.float32)
    run(kernels.convert, 90, (1,), x, there, BLOCK=512)
    run(kernels.convert, 90, (1,), there, back, BLOCK=512)
    assert_array_equal([wide(there), back], [wide(x.astype(narrow))] * 2)


@both_architectures
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_atomics(run, architecture, dtype):
    x, bins, out = integers(512, dtype=dtype), integers(512, dtype=np.int32, seed=1) + 3, np.zeros(8, dtype)
    run(kernels.scatter_add, architecture, (2,), x, bins, out, BLOCK=256)
    assert_array_equal(out, np.bincount(bins, x, 8))


@pytest.mark.parametrize(
    ("pattern", "replacement", "kind"),
    [
        (r"wgmma.fence.sync.aligned;", "", "missing fence"),
        (r"fence.proxy.async.shared::cta;", "", "missing fence"),
        (r"wgmma.wait_group.sync.aligned 1;", "wgmma.wait_group.sync.aligned 2;", "race"),
        (r"wgmma.wait_group.sync.aligned 0;", "", "in flight"),
        (r"mbarrier.try_wait\S+ complete.*", "mov.pred complete, 1;", "race"),
        (r"(expect_tx.*), 16384;", r"\1, 16400;", "deadlock"),
        (r"cp.async.bulk.wait_group.*", "", "in flight"),
    ],
)
def test_a_fault_planted_in_tritons_matmul_is_found(pattern, replacement, kind):
    def plant(text):
        changed, count = re.subn(pattern, replacement, text)
        assert count
        return changed

    arrays = (
        integers(64, 512, dtype=np.float16),
        integers(512, 64, dtype=np.float16),
        np.zeros((64, 64), np.float32),
    )
    arguments = [*(Descriptor(array, (64, 64)) for array in arrays), 512]
    settings = dict.fromkeys(["BM", "BN", "BK"], 64) | dict.fromkeys(
        ["A_TRANSPOSED", "B_TRANSPOSED", "A_DOUBLED"], False
    )
    compiled = launching.compile_kernel(kernels.descriptor_matmul, 90, arguments, settings)
    with pytest.raises(Fault, match=f"^{kind}"):
        launching.launch(compiled, (1,), arguments, edit=plant)
