"""What serving stacks fuse around a model's matmuls."""

from __future__ import annotations

from typing import Any

import tilewright.language as tw
from tilewright.ops._activations import gelu
from tilewright.ops._arguments import check, deliver, halves, number, widened, width
from tilewright.ops._norms import rmsnorm

_QUANTISED = (tw.float8_e4m3fn, tw.float8_e5m2, tw.int8)


@tw.jit
def gelu_and_mul(x: tw.Tensor, approximate: str = "none") -> tw.Tensor:
    """`gelu(gate) * up`, where `gate` and `up` are the two halves of the last axis."""
    gate, up = halves(x)
    return deliver(gelu(gate, approximate) * up, x, None)


@tw.jit
def qk_norm(
    q: tw.Tensor,
    k: tw.Tensor,
    q_weight: tw.Tensor,
    k_weight: tw.Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    cast_before_weight: bool = False,
) -> None:
    """In place: `rmsnorm` of each head of `q` and of `k`, which may be views of a packed qkv.

    A head is as wide as its weight, and the last axis holds one head or several.
    """
    for name, x, weight in (("q", q, q_weight), ("k", k, k_weight)):
        check(name, x)
        check(f"{name}_weight", weight)
        if weight.ndim != 1:
            raise tw.ShapeError(f"argument `{name}_weight` must have shape (head size,), not {weight.shape}")
        heads = _in_groups(name, x, int(weight.shape[0]), f"the size of `{name}_weight`")
        rmsnorm(
            heads, weight, eps, out=heads, weight_offset=weight_offset, cast_before_weight=cast_before_weight
        )


@tw.jit
def rmsnorm_quant(
    x: tw.Tensor,
    weight: tw.Tensor,
    eps: float = 1e-6,
    *,
    dtype: Any = tw.float8_e4m3fn,
    group_size: tw.Const[int | None] = None,
    scale: tw.Tensor | float | None = None,
    weight_offset: float = 0.0,
) -> tuple[tw.Tensor, tw.Tensor]:
    """`rmsnorm` as 8-bit values and float32 scales, such that `values * scales` is the result.

    Unless `scale` is given, each row or group gets `scale = max(abs(x)) / largest value of the dtype`.
    """
    target = next((known for known in _QUANTISED if known == dtype), None)
    if target is None:
        raise tw.DTypeError(f"argument `dtype` must be float8_e4m3fn, float8_e5m2 or int8, not {dtype!r}")
    if group_size is not None and scale is not None:
        raise tw.ArgumentError("arguments `group_size` and `scale` cannot both be given")
    if group_size is not None and type(group_size) is not int:
        raise tw.ArgumentError(f"argument `group_size` must be an int, not {group_size!r}")
    normed = rmsnorm(widened(x), weight, eps, weight_offset=weight_offset)
    if group_size is not None:
        normed = _in_groups("x", normed, group_size, "`group_size`")
    if scale is None:
        largest = 127 if target == tw.int8 else tw.finfo(target).max
        # An empty row has no maximum, and a row of zeros must not get a scale of zero.
        peak = (tw.max if width(x) else tw.sum)(tw.abs(normed), axis=-1, keepdims=True)
        scales = tw.maximum((peak / largest).astype(tw.float32), tw.finfo(tw.float32).smallest_normal)
    else:
        given = tw.asarray(number("scale", scale), dtype=tw.float32).reshape(())
        scales = tw.broadcast_to(given, (*x.shape[:-1], 1))
    scaled = normed / scales
    values = (tw.round(scaled) if target == tw.int8 else scaled).astype(target)
    return values.reshape(x.shape), scales if group_size is None else scales[..., 0]


def _in_groups(name: str, x: tw.Tensor, size: int, origin: str) -> tw.Tensor:
    if not x.ndim or size < 1 or x.shape[-1] % size:
        raise tw.ShapeError(
            f"{origin}, {size}, must divide the last axis of argument `{name}`, whose shape is {x.shape}"
        )
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
