"""Bad input: the error names the argument or shows the line, and nothing has been written."""

import math

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import ops

X, W = np.ones((4, 8), np.float32), np.ones(8, np.float32)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (
            lambda out: ops.rmsnorm(X, W[:7], out=out),
            tw.ShapeError,
            r"`weight` must have shape \(8,\), not \(7,\)",
        ),
        (lambda out: ops.rmsnorm(X, W[:1], out=out), tw.ShapeError, "`weight`"),
        (lambda out: ops.rmsnorm(X[:1], W, out=out), tw.ShapeError, r"`out` must have shape \(1, 8\)"),
        (lambda out: ops.layernorm(X, W, X, out=out), tw.ShapeError, "`bias`"),
        (lambda out: ops.rmsnorm(X.astype(np.int32), W, out=out), tw.DTypeError, "`x`.*int32"),
        (lambda out: ops.rmsnorm(X, W.astype(np.complex64), out=out), tw.DTypeError, "`weight`.*complex64"),
        (lambda out: ops.rmsnorm(X, W.tolist(), out=out), tw.ArgumentError, "`weight` must be a tensor"),
        (lambda out: ops.rmsnorm(X, object(), out=out), tw.ArgumentError, "`weight`.*object"),
        (
            lambda out: ops.rmsnorm(X, torch.ones(8, device="meta"), out=out),
            tw.ArgumentError,
            "`weight`.*meta",
        ),
        (lambda out: ops.rmsnorm(X, torch.ones(8).to_sparse(), out=out), tw.ArgumentError, "`weight`.*dense"),
        (lambda out: ops.rmsnorm(np.ma.array(X), W, out=out), tw.ArgumentError, "`x`.*masked"),
        (lambda out: ops.rmsnorm(X, W, 2**70, out=out), tw.ArgumentError, "`eps`.*64 bits"),
        (lambda out: ops.rmsnorm(X, out=out), tw.ArgumentError, "missing its argument `weight`"),
        (lambda out: ops.rmsnorm(X, W, epsilon=1, out=out), tw.ArgumentError, "no parameter `epsilon`"),
        (lambda out: ops.rmsnorm(X, W, 1e-6, out), tw.ArgumentError, "too many"),
        (lambda out: ops.softmax(X, 2, out=out), tw.ShapeError, "axis 2 is out of range"),
        (lambda out: ops.fused_add_rmsnorm(X.copy(), out, W[:3]), tw.ShapeError, "`weight`"),
        (lambda out: ops.fused_add_rmsnorm(out, X[:2], W), tw.ShapeError, "`residual`"),
        (lambda out: ops.softmax(X[:0], 7), tw.ShapeError, "axis 7 is out of range"),
        (lambda out: ops.rmsnorm(X, W, None, out=out), tw.ArgumentError, "`eps` must be a number"),
        (lambda out: ops.rmsnorm(X, W, W, out=out), tw.ArgumentError, "`eps` must be a number"),
        (lambda out: ops.rope(X, X[:3], X), tw.ShapeError, "cannot broadcast `cos`"),
        (lambda out: ops.linear(X, X, None, lambda h: None), tw.ArgumentError, "`activation` must return"),
        (lambda out: tw.jit(max), tw.ArgumentError, "wrap it"),
        (lambda out: ops.gelu(X, "fast"), tw.ArgumentError, "`approximate`"),
        (lambda out: ops.silu_and_mul(X[:, :7]), tw.ShapeError, "`x` must have an even size"),
        (lambda out: ops.softmax.lower(X, target="tpu"), tw.ArgumentError, "no target 'tpu'"),
        (lambda out: tw.exp(X), tw.StagingError, "pass it as an argument"),
        (lambda out: tw.zeros(3), tw.StagingError, "only inside a jitted function"),
    ],
)
def test_bad_arguments_after_a_good_call(call, kind, words):
    out = np.zeros_like(X)
    ops.rmsnorm(X, W, out=out.copy())
    with pytest.raises(kind, match=words):
        call(out)
    assert not out.any()


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda x, f: x if x > 0 else -x, tw.ShapeError, "tw.where"),
        (lambda x, f: x * math.exp(x[0, 0]), tw.StagingError, "Python number"),
        (lambda x, f: x * math.sqrt(f), tw.StagingError, "tw.Const"),
        (lambda x, f: np.exp(x), tw.StagingError, "`tw` function"),
        (lambda x, f: np.sum(x), tw.StagingError, "tw.sum"),
        (lambda x, f: torch.exp(x), tw.StagingError, "PyTorch cannot"),
        (lambda x, f: x * W, tw.StagingError, "pass it as an argument"),
        (lambda x, f: x.float(), tw.StagingError, "no `.float`"),
        (lambda x, f: x + undefined, tw.StagingError, "undefined"),  # noqa: F821
        (lambda x, f: x[x > 0], tw.StagingError, "can index"),
        (
            lambda x, f: x / tw.sum(x, axis=1),
            tw.ShapeError,
            r"(?s)`x` \(a float32 tensor of shape \(4, 8\)\).*keepdims",
        ),
        (lambda x, f: x.reshape(5, -1), tw.ShapeError, "cannot reshape"),
        (lambda x, f: x == [0, 1], tw.StagingError, "a tensor or a number"),
        (lambda x, f: x[x.shape[0] > 1], tw.StagingError, "can index"),
        (lambda x, f: x[4], tw.ShapeError, "out of range"),
        (lambda x, f: tw.concat([x, x[:2]], axis=1), tw.ShapeError, "cannot join"),
        (lambda x, f: x.__setitem__(0, x), tw.ShapeError, "cannot assign"),
        (lambda x, f: tw.broadcast_to(x[0], (2, 8)).__setitem__(..., 1), tw.ShapeError, "broadcast"),
        (lambda x, f: tw.scatter(3, 0, 1), tw.StagingError, "target must be a tensor"),
        (lambda x, f: x & 1, tw.DTypeError, "not defined for float32"),
        (lambda x, f: x + x.astype(tw.float8_e4m3fn), tw.DTypeError, "no common dtype"),
        (lambda x, f: tw.where(x, 1, 2), tw.DTypeError, "boolean"),
        (lambda x, f: x.astype(tw.int8).__iadd__(f), tw.DTypeError, "cannot be stored"),
        (lambda x, f: tw.maximum(x.astype(tw.int8), 300), tw.DTypeError, "out of range"),
    ],
)
def test_staging_errors_show_the_chain_of_lines(mistake, kind, words):
    @tw.jit
    def kernel(x, out, factor):
        out[...] = 1
        return mistake(x, factor)

    out = np.zeros_like(X)
    with pytest.raises(kind, match=words) as caught:
        kernel(X.copy(), out, 0.5)
    assert "return mistake(x, factor)" in str(caught.value)
    assert f'test_errors.py", line {mistake.__code__.co_firstlineno}' in str(caught.value)
    assert not out.any()


@pytest.mark.parametrize(
    ("mistake", "words"), [(lambda rows: rows + 1, r"\.indices"), (list, r"tw\.tiles\(tile\)")]
)
def test_a_tile_is_neither_a_number_nor_a_sequence(mistake, words):
    @tw.jit
    def kernel(x):
        for rows in tw.grid(x.shape[0], tile=3):
            x[mistake(rows)] = 0

    with pytest.raises(tw.StagingError, match=words):
        kernel(X.copy())


def test_a_tensor_cannot_outlive_its_kernel():
    leaked = []
    with pytest.raises(tw.StagingError, match="cannot leave the function"):
        tw.jit(lambda x: leaked.append(x + 1))(X)
    assert leaked == []
