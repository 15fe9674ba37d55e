"""Matmuls that a mask discards whole are skipped, and no others."""

import sys

import numpy as np
import pytest
from support.arrays import bfloat16, normal, wide

import tilewright as tw

MASKS = {
    "causal": lambda i, j, n: j <= i,
    "window": lambda i, j, n: (i - j >= 0) & (i - j < n),
    "outside": lambda i, j, n: ~((j > 2 * i + n) | (i > 50)),
}


def masked(a, b, n, mask, keeps):
    out = tw.empty((a.shape[0], b.shape[1]))
    for rows in tw.grid(a.shape[0], tile=16):
        for columns in tw.tiles(b.shape[1], tile=16):
            scores = tw.matmul(a[rows], b[:, columns], out_dtype=tw.float32) * 2
            seen = mask(rows.indices[:, None], columns.indices, n)
            out[rows, columns] = tw.where(seen, scores, -1) if keeps else tw.where(~seen, -1, scores)
    return out


def skips(function, *args):
    return "else:" in tw.jit(function).lower(*args).ir


@pytest.mark.parametrize(("name", "keeps"), [("causal", True), ("window", False), ("outside", True)])
def test_every_element_that_a_mask_keeps_is_computed(run, name, keeps):
    a, b, mask = normal(67, 16, dtype=bfloat16), normal(16, 70, dtype=bfloat16), MASKS[name]
    assert skips(masked, a, b, 2, mask, keeps)
    # Corners that just touch a tile, and a window so wide that the test of a tile would wrap.
    for n in (1, 2, 17, 18, *[sys.maxsize] * (name == "window")):
        want = np.where(mask(np.arange(67)[:, None], np.arange(70), n), wide(a) @ wide(b) * 2, -1)
        np.testing.assert_allclose(run(masked, a, b, n, mask, keeps), want, atol=1e-4)


@pytest.mark.parametrize(
    "use",
    [
        lambda scores, seen: tw.where(seen, scores, 0) + tw.max(scores),
        lambda scores, seen: tw.where(seen, scores, -scores),
        lambda scores, seen: tw.where(seen | (scores > 0), scores, 0),
        lambda scores, seen: scores * seen,
    ],
)
def test_a_matmul_that_shows_elsewhere_is_not_skipped(use):
    def kernel(a, out):
        for rows, columns in tw.grid(*out.shape, tile=(16, 16)):
            out[rows, columns] = use(a[rows] @ a[columns].mT, columns.indices <= rows.indices[:, None])

    assert not skips(kernel, normal(64, 16), normal(64, 64))


def test_operands_under_a_branch_are_still_copied_ahead():
    a = normal(64, 64, dtype=bfloat16)
    source = tw.jit(masked).lower(a, a, 2, MASKS["causal"], True, target="cuda:sm_90").source
    assert "tw_wait_groups<2>();" in source


def test_attention_reads_nothing_of_a_tile_that_its_mask_hides(run):
    q, k, v = normal(3, 1, 1, 200, 16)
    seen = np.broadcast_to(np.arange(200) < 100, (200, 200))
    want = run(tw.ops.attention, q, k, v, mask=seen)
    v[..., 128:, :] = np.nan
    np.testing.assert_array_equal(run(tw.ops.attention, q, k, v, mask=seen), want)
    assert np.isfinite(want).all()
