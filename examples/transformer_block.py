"""A Llama-style block. It takes several kernels, but it is one native call with one workspace."""

import torch
from torch.nn import functional

import tilewright as tw

HEADS, KEY_HEADS, SIZE = 8, 2, 32
WIDTH, HIDDEN = HEADS * SIZE, 688


@tw.jit
def block(x, weights, cos, sin):
    batch, length, _ = x.shape
    qkv = tw.ops.linear(tw.ops.rmsnorm(x, weights["norm1"]), weights["qkv"])
    heads = tw.permute_dims(qkv.reshape(batch, length, -1, SIZE), (0, 2, 1, 3))
    turned = tw.ops.rope(heads[:, : HEADS + KEY_HEADS], cos, sin)
    mixed = tw.ops.attention(turned[:, :HEADS], turned[:, HEADS:], heads[:, HEADS + KEY_HEADS :], causal=True)
    x = x + tw.permute_dims(mixed, (0, 2, 1, 3)).reshape(x.shape) @ weights["out"].mT

    h = tw.ops.rmsnorm(x, weights["norm2"])
    gated = tw.ops.linear(h, weights["gate"], activation="silu") * tw.ops.linear(h, weights["up"])
    return x + gated @ weights["down"].mT


def reference(x, weights, cos, sin):
    qkv = functional.rms_norm(x, (WIDTH,), weights["norm1"], 1e-6) @ weights["qkv"].T
    q, k, v = qkv.unflatten(-1, (-1, SIZE)).transpose(1, 2).split([HEADS, KEY_HEADS, KEY_HEADS], dim=1)
    q, k = (
        torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1))
    )
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + mixed.transpose(1, 2).flatten(2) @ weights["out"].T
    h = functional.rms_norm(x, (WIDTH,), weights["norm2"], 1e-6)
    return x + (functional.silu(h @ weights["gate"].T) * (h @ weights["up"].T)) @ weights["down"].T


def random_arguments(device, length=150):
    shapes = {
        "norm1": (WIDTH,),
        "qkv": ((HEADS + 2 * KEY_HEADS) * SIZE, WIDTH),
        "out": (WIDTH, WIDTH),
        "norm2": (WIDTH,),
        "gate": (HIDDEN, WIDTH),
        "up": (HIDDEN, WIDTH),
        "down": (WIDTH, HIDDEN),
    }
    weights = {name: torch.randn(shape, device=device) / 16 for name, shape in shapes.items()}
    weights["norm1"] += 1
    weights["norm2"] += 1
    angles = torch.outer(torch.arange(length), 1e4 ** -torch.arange(0, 1, 2 / SIZE)).to(device)
    return torch.randn(2, length, WIDTH, device=device), weights, angles.cos(), angles.sin()


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    arguments = random_arguments(device)
    torch.testing.assert_close(block(*arguments), reference(*arguments), rtol=1e-4, atol=1e-4)
    print(f"right on {device}, in {block.lower(*arguments).launches} kernels and one call")
