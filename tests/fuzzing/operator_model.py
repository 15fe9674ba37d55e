"""`tw.ops` in plain PyTorch, for float64."""

import pytest
import torch
import torch.nn.functional as F
from support import operator_formulas as formulas

import tilewright as tw

softmax, causal_conv1d, grouped_matmul = torch.softmax, formulas.causal_conv1d, formulas.grouped_matmul
linear_cross_entropy, moe_experts = formulas.linear_cross_entropy, formulas.moe_experts
paged_attention = formulas.paged_attention


def rmsnorm(x, weight, weight_offset=0, cast_before_weight=False):
    return F.rms_norm(x, weight.shape, weight + weight_offset, 1e-6)


def layernorm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def silu_and_mul(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def gelu_and_mul(x, approximate="none"):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate, approximate=approximate) * up


def cross_entropy(logits, target, **options):
    return F.cross_entropy(logits.movedim(-1, 1), target.long(), **options)


def rope(x, cos, sin, interleaved=False, rotary_dim=None):
    width, axis = rotary_dim or x.shape[-1], -1 if interleaved else -2
    a, b = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return torch.cat([rotated, x[..., width:]], -1)


def linear(x, weight, bias=None, activation=None):
    y = F.linear(x, weight, bias)
    return getattr(F, activation)(y) if activation else y


def quantize(weight, *how, **options):
    """The interpreter chooses the codes. Their error has tests of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_INTERPRET", "1")
        return tw.jit(lambda x: tw.ops.dequantize(tw.ops.quantize(x, *how, **options)))(weight).double()


def quantized_linear(x, weight, quantize_input, **options):
    return linear(x, weight, **options)


def attention(q, k, v, mask=None, **options):
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0, -torch.inf)
    formula = formulas.packed_attention if "cu_seqlens" in options else formulas.attention
    return formula(q, k, v, mask=mask, **options)
