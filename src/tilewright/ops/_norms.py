"""Normalisation over the last axis."""

from __future__ import annotations

import tilewright.language as tw
from tilewright.ops._arguments import check, deliver, number, per_column, widened


@tw.jit
def rmsnorm(
    x: tw.Tensor,
    weight: tw.Tensor,
    eps: float = 1e-6,
    *,
    out: tw.Tensor | None = None,
    weight_offset: float = 0.0,
    cast_before_weight: bool = False,
) -> tw.Tensor:
    """`x / sqrt(mean(x * x) + eps) * (weight + weight_offset)`, rounded once.

    Gemma's offset is 1. With `cast_before_weight` the normalised row is also rounded to the dtype of `x`
    before it is scaled, as in Llama.
    """
    h = widened(x)
    gain = per_column("weight", weight, h) + number("weight_offset", weight_offset)
    normed = h * tw.rsqrt(tw.mean(h * h, axis=-1, keepdims=True) + number("eps", eps))
    if cast_before_weight:
        normed = normed.astype(x.dtype).astype(h.dtype)
    return deliver(normed * gain, x, out, "rms_norm")


@tw.jit
def fused_add_rmsnorm(x: tw.Tensor, residual: tw.Tensor, weight: tw.Tensor, eps: float = 1e-6) -> None:
    """In place: `residual += x`, then `x = rmsnorm(residual)`."""
    check("x", x)
    check("residual", residual, x.shape)
    residual += x
    rmsnorm(residual, weight, eps, out=x)


@tw.jit
def layernorm(
    x: tw.Tensor,
    weight: tw.Tensor,
    bias: tw.Tensor | None,
    eps: float = 1e-5,
    *,
    out: tw.Tensor | None = None,
) -> tw.Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, rounded once."""
    h = widened(x)
    gain = per_column("weight", weight, h)
    centred = h - tw.mean(h, axis=-1, keepdims=True)
    variance = tw.mean(centred * centred, axis=-1, keepdims=True)
    scaled = centred * tw.rsqrt(variance + number("eps", eps)) * gain
    return deliver(scaled if bias is None else scaled + per_column("bias", bias, h), x, out, "layer_norm")
