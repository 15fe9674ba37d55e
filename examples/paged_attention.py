"""One decoding step over a paged cache. Lengths and page numbers are read from tensors while it runs."""

import numpy as np

import tilewright as tw


@tw.jit
def paged_attention(q, keys, values, page_table, lengths, page_size: tw.Const):
    """`q` is (sequences, key heads, group, size), and the caches are (pages, key heads, page size, size)."""
    sequences, heads, group, size = q.shape
    out = tw.empty_like(q)
    for sequence, head in tw.grid(sequences, heads):
        top, total, mixed = tw.full((group, 1), -tw.inf), tw.zeros((group, 1)), tw.zeros((group, size))
        for tokens in tw.tiles(lengths[sequence], tile=page_size):
            page = page_table[sequence, tokens.start // page_size]
            k, v = keys[page, head, : tokens.size], values[page, head, : tokens.size]
            scores = tw.matmul(q[sequence, head], k.mT, out_dtype=tw.float32) * size**-0.5
            new_top = tw.maximum(top, tw.max(scores, axis=1, keepdims=True))
            weights, decay = tw.exp(scores - new_top), tw.exp(top - new_top)
            top, total = new_top, total * decay + tw.sum(weights, axis=1, keepdims=True)
            mixed = mixed * decay + tw.matmul(weights.astype(v.dtype), v, out_dtype=tw.float32)
        out[sequence, head] = mixed / total
    return out


if __name__ == "__main__":
    random = np.random.default_rng(0)
    q = random.standard_normal((3, 2, 4, 64), np.float32)
    keys, values = random.standard_normal((2, 24, 2, 16, 64), np.float32)
    page_table, lengths = random.permutation(24).reshape(3, 8).astype(np.int32), np.array([128, 1, 37])

    out = paged_attention(q, keys, values, page_table, lengths, 16)

    for sequence, (pages, length) in enumerate(zip(page_table, lengths, strict=True)):
        k, v = (np.concatenate(cache[pages], axis=1)[:, :length] for cache in (keys, values))
        weights = np.exp(q[sequence] @ k.swapaxes(1, 2) / 8)
        np.testing.assert_allclose(out[sequence], weights @ v / weights.sum(-1, keepdims=True), atol=1e-5)
    print(f"right, in {paged_attention.lower(q, keys, values, page_table, lengths, 16).launches} kernel")

    page_table[2, 1] = 99
    try:
        paged_attention(q, keys, values, page_table, lengths, 16)
    except tw.ShapeError as error:
        print(f"and a page that does not exist is an error: {error}")
