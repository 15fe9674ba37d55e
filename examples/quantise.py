"""A residual add, an RMSNorm and a float8 quantisation in groups, as one kernel on PyTorch tensors."""

import torch

import tilewright as tw


@tw.jit
def add_norm_quantise(x, residual, weight, group=128):
    residual += x
    normed = tw.ops.rmsnorm(residual.astype(tw.float32), weight)
    groups = normed.reshape(*x.shape[:-1], -1, group)
    scales = tw.max(abs(groups), axis=-1, keepdims=True) / tw.finfo(tw.float8_e4m3fn).max
    return (groups / scales).astype(tw.float8_e4m3fn).reshape(x.shape), scales[..., 0]


device = "cuda" if torch.cuda.is_available() else "cpu"
x, residual = torch.randn(2, 512, 4096, device=device, dtype=torch.bfloat16)
weight = torch.randn(4096, device=device, dtype=torch.bfloat16)
expected = torch.nn.functional.rms_norm((x + residual).float(), (4096,), weight.float(), 1e-6)

quantised, scales = add_norm_quantise(x, residual, weight)

restored = quantised.float() * scales.repeat_interleave(128, dim=-1)
torch.testing.assert_close(restored, expected, rtol=2**-4, atol=1e-3)
print(
    f"{add_norm_quantise.lower(x, residual, weight).launches} kernel on {device}, right to float8's precision"
)
