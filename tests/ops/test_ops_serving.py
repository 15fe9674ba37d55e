"""The operators that serving stacks fuse, and cross entropy."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import arrays
from support.arrays import assert_close, assert_same, bfloat16, normal, wide
from torch.nn import functional

import tilewright as tw
from tilewright import ops


def test_gelu_and_mul(run):
    x = normal(2, 3, 46, dtype=bfloat16)
    gate, up = torch.from_numpy(wide(x)).chunk(2, -1)
    results = run(lambda x: (ops.gelu_and_mul(x), ops.gelu_and_mul(x, "tanh")), x)
    for got, approximate in zip(results, ("none", "tanh"), strict=True):
        assert got.dtype == bfloat16
        assert_close(got, (functional.gelu(gate, approximate=approximate) * up).numpy())


@pytest.mark.parametrize("heads_have_an_axis", [False, True])
def test_qk_norm_writes_into_a_packed_qkv(run, heads_have_an_axis):
    qkv = normal(5, 8, 24, dtype=bfloat16)
    q_weight, k_weight, before = normal(24, seed=1), normal(24, seed=2), qkv.copy()
    q, k = (qkv[:, :4], qkv[:, 4:6]) if heads_have_an_axis else np.split(qkv.reshape(5, -1), [96, 144], 1)[:2]
    assert run(ops.qk_norm, q, k, q_weight, k_weight, 1e-3, weight_offset=1.0) is None
    assert_close(qkv[:, :4], arrays.rmsnorm(before[:, :4], q_weight + 1, 1e-3))
    assert_close(qkv[:, 4:6], arrays.rmsnorm(before[:, 4:6], k_weight + 1, 1e-3))
    assert_same(qkv[:, 6:], before[:, 6:])


@pytest.mark.parametrize(
    ("dtype", "largest", "group_size"), [(ml_dtypes.float8_e4m3fn, 448, None), (np.int8, 127, 32)]
)
def test_rmsnorm_quant(run, dtype, largest, group_size):
    x, weight = normal(2, 3, 96, dtype=np.float16), normal(96)
    x[1, 1] = 0
    values, scales = run(ops.rmsnorm_quant, x, weight, dtype=dtype, group_size=group_size)
    want = arrays.rmsnorm(x, weight).reshape(2, 3, -1, group_size or 96)
    assert (values.dtype, values.shape, scales.dtype) == (dtype, x.shape, np.float32)
    np.testing.assert_allclose(scales, np.maximum(abs(want).max(-1) / largest, 2.0**-126), rtol=1e-6)
    exact = (want / scales[..., None]).reshape(x.shape)
    assert_same(values, (np.rint(exact) if dtype == np.int8 else exact).astype(dtype))


def test_a_given_scale_saturates(run):
    x, weight = np.array([[1, -1, 1, -1]], np.float32), np.array([1.25, 1.75, 100, 100], np.float32)
    values, scales = run(ops.rmsnorm_quant, x, weight, 0.0, dtype=tw.int8, scale=np.float32([0.5]))
    assert (values.tolist(), scales.tolist()) == ([[2, -4, 127, -128]], [[0.5]])


def every_loss(logits, target):
    return [
        ops.cross_entropy(logits, target, ignore_index=7, reduction=reduction, label_smoothing=smoothing)
        for reduction, smoothing in [("none", 0.0), ("mean", 0.0), ("sum", 0.1)]
    ]


def test_cross_entropy(run):
    logits, target = normal(2, 3, 301) * 5 + 1e4, np.array([[0, 7, 300], [7, 5, 11]])
    rows, classes = torch.from_numpy(wide(logits)).mT, torch.from_numpy(target)
    cases = [("none", 0.0), ("mean", 0.0), ("sum", 0.1)]
    for got, (reduction, smoothing) in zip(run(every_loss, logits, target), cases, strict=True):
        options = {"ignore_index": 7, "reduction": reduction, "label_smoothing": smoothing}
        assert_close(got, functional.cross_entropy(rows, classes, **options).numpy())


def test_cross_entropy_at_the_edges(both_ways):
    kernel = tw.jit(ops.cross_entropy.__wrapped__)
    logits = np.array([[0, 0, -np.inf], [np.nan, 1, 2]], np.float32)
    assert kernel(logits, np.array([1, -100])) == pytest.approx(np.log(2))
    assert kernel(logits, np.array([2, -100])) == np.inf
    assert np.isnan(kernel(logits, np.array([-100, -100])))
    for outside in (3, -1):
        with pytest.raises(tw.Error, match="out of range"):
            kernel(logits, np.array([outside, 0]))


def test_empty_arguments(interpreted):
    logits, target = np.zeros((0, 5), np.float32), np.zeros(0, np.int32)
    assert ops.cross_entropy(logits, target, reduction="sum") == 0
    for x in (logits, logits.T):
        values, scales = ops.rmsnorm_quant(x, normal(x.shape[1]))
        assert (values.shape, scales.shape) == (x.shape, (len(x), 1))


X, W, TARGET = normal(2, 6), normal(6), np.array([0, 1])


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: ops.gelu_and_mul(X[:, :5]), "`x`"),
        (lambda: ops.gelu_and_mul(X, "fast"), "`approximate`"),
        (lambda: ops.qk_norm(X[:1], X[1:], W, W[:4]), "`k_weight`"),
        (lambda: ops.qk_norm(X[:1], X[1:], W[None], W), "`q_weight`"),
        (lambda: ops.rmsnorm_quant(X, W, dtype=tw.float16), "`dtype`"),
        (lambda: ops.rmsnorm_quant(X, W, group_size=4), "`group_size`"),
        (lambda: ops.rmsnorm_quant(X, W, group_size=3, scale=1.0), "`scale`"),
        (lambda: ops.rmsnorm_quant(X, W, scale=W), "`scale`"),
        (lambda: ops.cross_entropy(X, TARGET[:1]), "`target`"),
        (lambda: ops.cross_entropy(X, W[:2]), "`target`"),
        (lambda: ops.cross_entropy(X, TARGET, reduction="max"), "`reduction`"),
        (lambda: ops.cross_entropy(X, TARGET, label_smoothing=1.5), "`label_smoothing`"),
    ],
)
def test_bad_arguments_are_named(call, named):
    before = X.copy()
    with pytest.raises(tw.Error, match=named):
        call()
    assert_same(X, before)
