"""`matmul` and `linear`."""

from __future__ import annotations

import tilewright.language as tw
from tilewright.ops._activations import ACTIVATIONS, Activation
from tilewright.ops._arguments import compute_dtype, matmul_operand, per_column, width

_ACTIVATIONS: dict[str, Activation] = {**ACTIVATIONS, "sigmoid": tw.sigmoid, "tanh": tw.tanh}


@tw.jit
def matmul(a: tw.Tensor, b: tw.Tensor) -> tw.Tensor:
    """`a @ b`, batched and broadcast as in NumPy."""
    return a @ b


@tw.jit
def linear(
    x: tw.Tensor, weight: tw.Tensor, bias: tw.Tensor | None = None, activation: str | Activation | None = None
) -> tw.Tensor:
    """`activation(x @ weight.mT + bias)`, rounded once. `activation` is a name or a function."""
    x, weight = matmul_operand("x", x), matmul_operand("weight", weight)
    if weight.ndim != 2 or weight.shape[1] != width(x):
        raise tw.ShapeError(f"argument `weight` must have shape (outputs, {width(x)}), not {weight.shape}")
    if weight.dtype != x.dtype:
        raise tw.DTypeError(f"argument `weight` must have the dtype of `x`, {x.dtype}, not {weight.dtype}")
    if not (activation is None or callable(activation) or activation in list(_ACTIVATIONS)):
        raise tw.ArgumentError(
            f"argument `activation` cannot be {activation!r}", f"use a function, or {', '.join(_ACTIVATIONS)}"
        )
    # A lone row stays a matrix, so that what follows the matmul is still its epilogue.
    h = tw.matmul(x if x.ndim > 1 else x[None], weight.mT, out_dtype=compute_dtype(x))
    if bias is not None:
        h = h + per_column("bias", bias, h)
    if activation is not None:
        h = (_ACTIVATIONS[activation] if isinstance(activation, str) else activation)(h)
        if not isinstance(h, tw.Tensor):
            raise tw.ArgumentError(f"argument `activation` must return a tensor, not {h!r}")
    return h.astype(x.dtype) if x.ndim > 1 else h.astype(x.dtype)[0]
