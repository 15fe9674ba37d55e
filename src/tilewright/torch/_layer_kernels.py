"""The kernels behind the modules. Each rounds where the module that it stands in for does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilewright.language as tw
from tilewright import ops

ACTIVATIONS: dict[str, Callable[[tw.Tensor], tw.Tensor]] = {
    "relu": lambda h: tw.where(h <= 0, 0, h),
    "silu": lambda h: h * tw.sigmoid(h),
    "gelu": ops.gelu,
    "gelu_tanh": lambda h: ops.gelu(h, "tanh"),
    "gelu_sigmoid": lambda h: ops.gelu(h, "sigmoid"),
}


def _wide(dtype: tw.DType) -> tw.DType:
    return tw.float64 if dtype == tw.float64 else tw.float32


def _as_rows(x: tw.Tensor, shape: tuple[int, ...], *parameters: tw.Tensor | None) -> list[Any]:
    """`x` with the normalised axes as one, its weight (or else ones), and the other parameters."""
    leading = x.ndim - len(shape)
    if not shape or leading < 0 or x.shape[leading:] != shape:
        raise tw.ShapeError(f"the input's shape must end in `normalized_shape`, {shape}, but is {x.shape}")
    width = 1
    for size in shape:
        width *= size
    weight, *others = (None if p is None else p.reshape(width) for p in parameters)
    return [x.reshape(*x.shape[:leading], width), tw.ones((width,)) if weight is None else weight, *others]


@tw.jit
def rms_norm(x: tw.Tensor, weight: tw.Tensor | None, eps: float | None, shape: tuple[int, ...]) -> Any:
    eps = tw.finfo(_wide(x.dtype)).eps if eps is None else eps
    return ops.rmsnorm(*_as_rows(x, shape, weight), eps).reshape(x.shape)


@tw.jit
def layer_norm(
    x: tw.Tensor, weight: tw.Tensor | None, bias: tw.Tensor | None, eps: float, shape: tuple[int, ...]
) -> Any:
    return ops.layernorm(*_as_rows(x, shape, weight, bias), eps).reshape(x.shape)


def _unit_rms(x: tw.Tensor, eps: float) -> Any:
    """In float32 even for float64, as in Hugging Face's models."""
    h = x.astype(tw.float32)
    return h * tw.rsqrt(tw.mean(h * h, axis=-1, keepdims=True) + eps)


@tw.jit
def llama_norm(x: tw.Tensor, weight: tw.Tensor, eps: float) -> Any:
    return weight * _unit_rms(x, eps).astype(x.dtype)


@tw.jit
def gemma_norm(x: tw.Tensor, weight: tw.Tensor, eps: float) -> Any:
    return (_unit_rms(x, eps) * (1 + weight.astype(tw.float32))).astype(x.dtype)


@tw.jit
def rotate(q: tw.Tensor, k: tw.Tensor, cos: tw.Tensor, sin: tw.Tensor) -> tuple[Any, Any]:
    """`q` and `k` are (batch, heads, length, size), and the angles have no axis for heads."""

    def rotated(x: tw.Tensor) -> Any:
        half = x.shape[-1] // 2
        return x * cos[:, None] + tw.concat([-x[..., half:], x[..., :half]], axis=-1) * sin[:, None]

    return rotated(q), rotated(k)


@tw.jit
def transposed_linear(x: tw.Tensor, weight: tw.Tensor, bias: tw.Tensor | None) -> Any:
    return ops.linear(x, weight.mT, bias)


@tw.jit
def activated(x: tw.Tensor, activation: str) -> Any:
    return ACTIVATIONS[activation](x.astype(_wide(x.dtype))).astype(x.dtype)


@tw.jit
def gated(gate: tw.Tensor, up: tw.Tensor, activation: str) -> Any:
    return activated(gate, activation) * up


@tw.jit
def gated_feed_forward(
    x: tw.Tensor,
    gate: tw.Tensor,
    gate_bias: tw.Tensor | None,
    up: tw.Tensor,
    up_bias: tw.Tensor | None,
    down: tw.Tensor,
    down_bias: tw.Tensor | None,
    activation: str,
) -> Any:
    hidden = gated(ops.linear(x, gate, gate_bias), ops.linear(x, up, up_bias), activation)
    return ops.linear(hidden, down, down_bias)
