"""The operator library, and the values that other libraries have got wrong."""

import math

import numpy as np
import pytest
import torch
from support import arrays
from support.arrays import FLOATS, assert_close, assert_same, bfloat16, normal, wide
from torch.nn import functional

import tilewright as tw
from tilewright import ops
from tilewright.ops import _modules


def everything(x, weight, bias):
    activations = [ops.gelu(x, approximate) for approximate in ("none", "tanh", "sigmoid")]
    return ops.rmsnorm(x, weight), ops.layernorm(x, weight, bias), ops.softmax(x), *activations


def expected(x, weight, bias):
    t = torch.from_numpy(wide(x))
    activations = functional.gelu(t), functional.gelu(t, approximate="tanh"), t * torch.sigmoid(1.702 * t)
    return (
        arrays.rmsnorm(x, weight),
        arrays.layernorm(x, weight, bias),
        arrays.softmax(x),
        *(a.numpy() for a in activations),
    )


def check_everything(run, shape, dtype):
    x, weight, bias = (
        normal(*sizes, dtype=dtype, seed=n) for n, sizes in enumerate([shape, shape[-1:], shape[-1:]])
    )
    for got, want in zip(run(everything, x, weight, bias), expected(x, weight, bias), strict=True):
        assert got.dtype == dtype
        assert_close(got, want)


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_dtype(run_everywhere, dtype):
    check_everything(run_everywhere, (2, 3, 111), dtype)


# Less than a vector; part of a warp; one warp; several; a whole block; too long for registers or a chunk.
@pytest.mark.parametrize(
    "shape",
    [(1,), (70, 3), (33, 17), (19, 128), (5, 500), (3, 1024), (2, 4100), (2, 16384), (1, 70_001)],
    ids=str,
)
def test_each_regime_of_width(run_compiled, shape):
    check_everything(run_compiled, shape, bfloat16)


@pytest.mark.parametrize(
    ("dtype", "width"), [(np.float16, 2), (bfloat16, 4096), (np.float32, 22), (np.float64, 512)]
)
def test_silu_and_mul(run, dtype, width):
    x = normal(3, 2, width, dtype=dtype)
    gate, up = torch.from_numpy(wide(x)).chunk(2, -1)
    assert_close(run(ops.silu_and_mul, x), (functional.silu(gate) * up).numpy())


@pytest.mark.parametrize(("dtype", "width"), [(bfloat16, 4096), (np.float32, 77), (np.float16, 70_000)])
def test_fused_add_rmsnorm(run, dtype, width):
    x, residual, weight = (
        normal(3, width, dtype=dtype),
        normal(3, width, dtype=dtype, seed=1),
        normal(width, dtype=dtype),
    )
    total = x + residual
    assert run(ops.fused_add_rmsnorm, x, residual, weight) is None
    assert_same(residual, total)
    assert_close(x, arrays.rmsnorm(total, weight))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_along_any_axis(run, axis):
    x = normal(300, 7, 20)
    assert_close(run(ops.softmax, x, axis), arrays.softmax(x, axis))


def test_options(run):
    x, weight, out = normal(4, 50), normal(50), np.empty((4, 50), np.float32)
    assert_close(
        run(ops.rmsnorm, x, weight, 0.5, weight_offset=1.0), arrays.rmsnorm(x, wide(weight) + 1, 0.5)
    )
    run(ops.layernorm, x, weight, None, eps=1, out=out)
    assert_close(out, arrays.layernorm(x, weight, 0, 1))
    run(ops.softmax, x, out=out)
    assert_close(out, arrays.softmax(x))


def test_squares_of_float16_do_not_overflow(run):
    assert set(run(ops.rmsnorm, np.full((1, 4096), 300, np.float16), np.ones(4096, np.float16)).flat) == {1}


def test_layernorm_does_not_cancel(run):
    x = np.tile(np.float32([9999, 10001]), 512)
    got = run(ops.layernorm, x, np.ones_like(x), np.zeros_like(x))
    np.testing.assert_allclose(got, np.tile([-1, 1], 512), atol=1e-4)


def test_padding_lanes_take_no_part(run):
    x = np.float32([1, 2, 3])
    np.testing.assert_allclose(run(ops.layernorm, x, x * 0 + 1, x * 0), [-1.22474, 0, 1.22474], atol=1e-5)


def test_rmsnorm_rounds_once_unless_asked(run):
    x, weight = np.array([3, 4], bfloat16), np.array([3, 3], bfloat16)
    assert wide(run(ops.rmsnorm, x, weight)).tolist() == [2.546875, 3.390625]
    assert wide(run(ops.rmsnorm, x, weight, cast_before_weight=True)).tolist() == [2.546875, 3.40625]


def test_softmax_of_masked_rows(run):
    x = np.full((2, 4097), -np.inf, np.float32)
    x[0, -1] = 0
    got = run(ops.softmax, x)
    assert got[0].tolist() == [0] * 4096 + [1] and np.isnan(got[1]).all()


def test_tanh_saturates(run):
    np.testing.assert_allclose(
        run(ops.gelu, np.float32([-20, 11, 20, 100]), "tanh"), [0, 11, 20, 100], atol=1e-30
    )
    assert run(lambda x: 50 * tw.tanh(x / 50), np.float32([5000, -10000])).tolist() == [50, -50]


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 8)], ids=str)
def test_empty_tensors_and_then_a_full_one(run, shape):
    x, weight = np.empty(shape, np.float32), np.ones(shape[-1], np.float32)
    assert [result.shape for result in run(everything, x, weight, weight)] == [shape] * 6
    check_everything(run, (*(size or 2 for size in shape[:-1]), 8), np.float32)


def test_a_weight_of_another_dtype(run):
    x = normal(3, 64, dtype=bfloat16)
    for weight in (normal(64, dtype=bfloat16), normal(64) * math.pi):
        got = run(ops.rmsnorm, x, weight)
        assert got.dtype == bfloat16
        assert_close(got, arrays.rmsnorm(x, weight))


def test_each_silu_keeps_its_own_rounding(interpreted):
    x = np.linspace(-20, 20, 256, dtype=np.float32)[:, None]
    denominator = tw.jit(lambda x: 1 + tw.exp(-x))(x)
    quotient, product = x / denominator, x * (1 / denominator)
    assert (quotient != product).any()
    one = np.ones_like(x)
    np.testing.assert_array_equal(tw.ops.silu_and_mul(np.hstack([x, one])), quotient)
    np.testing.assert_array_equal(tw.ops.linear(x, one[:1], None, "silu"), quotient)
    np.testing.assert_array_equal(_modules.activated(x, "silu"), product)
