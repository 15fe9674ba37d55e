"""Flash attention with two variations that a library may lack: a sliding window, and capped scores."""

import numpy as np

import tilewright as tw


@tw.jit
def window_attention(q, k, v, window, cap=30.0):
    """On (heads, length, size). Each query sees itself and the `window - 1` keys before it."""
    heads, length, size = q.shape
    out = tw.empty_like(q)
    for head, rows in tw.grid(heads, length, tile=(None, 64)):
        top = tw.full((rows.size, 1), -cap)
        total = tw.zeros((rows.size, 1))
        mixed = tw.zeros((rows.size, size))
        # Only the tiles of keys that some query of this tile can see.
        for columns in tw.tiles(slice(max(rows.start - window + 1, 0), rows.stop), tile=64):
            scores = tw.matmul(q[head, rows], k[head, columns].mT, out_dtype=tw.float32) * size**-0.5
            distance = rows.indices[:, None] - columns.indices
            scores = tw.where((distance >= 0) & (distance < window), cap * tw.tanh(scores / cap), -tw.inf)
            new_top = tw.maximum(top, tw.max(scores, axis=1, keepdims=True))
            weights, decay = tw.exp(scores - new_top), tw.exp(top - new_top)
            top, total = new_top, total * decay + tw.sum(weights, axis=1, keepdims=True)
            mixed = mixed * decay + tw.matmul(weights.astype(v.dtype), v[head, columns], out_dtype=tw.float32)
        out[head, rows] = mixed / total
    return out


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 333, 64), np.float32)

    distance = np.subtract.outer(np.arange(333), np.arange(333))
    weights = np.exp(30 * np.tanh(q @ k.swapaxes(1, 2) / 8 / 30)) * ((distance >= 0) & (distance < 100))
    expected = weights @ v / weights.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(window_attention(q, k, v, 100), expected, atol=1e-5)

    print(f"right, in {window_attention.lower(q, k, v, 100).launches} kernel")
