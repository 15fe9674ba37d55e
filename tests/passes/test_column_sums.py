"""Reductions across rows that share the kernel which goes through those rows."""

import dataclasses

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, bfloat16, normal, wide
from support.gradients import Gradients

import tilewright as tw
from tilewright.backends.cpu import target
from tilewright.passes import optimise
from tilewright.passes.fusion import fuse
from tilewright.runtime import variant_cache


def limit(monkeypatch, **limits):
    monkeypatch.setattr(
        target, "TARGET_INFO", dataclasses.replace(target.TARGET_INFO, busy_tiles=2, **limits)
    )


def scaled(xp, x):
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True))


def beside_its_terms(xp, x, w):
    return x * w, xp.sum(x * x, axis=(0, 1))


def of_normalised_rows(xp, x, w):
    return xp.max(scaled(xp, x), axis=(0, 1)), xp.mean(scaled(xp, x + w), axis=(0, 1)) * w


def for_each_plane(xp, x, w):
    return scaled(xp, x), xp.sum(scaled(xp, x) * w, axis=1), w * 2


def of_heads(xp, x, w):
    heads = scaled(xp, x.reshape(*x.shape[:2], 2, -1))
    return heads, xp.sum(heads.reshape(x.shape), axis=(0, 1))


def used_by_every_row(xp, x, w):
    return scaled(xp, x) - xp.sum(scaled(xp, x), axis=(0, 1)), xp.sum(x, axis=-1)


def in_two_halves(xp, x, w):
    return scaled(xp, x), xp.sum(xp.concat([scaled(xp, x), x * w], axis=-1), axis=(0, 1))


@pytest.mark.parametrize(
    "program",
    [beside_its_terms, of_normalised_rows, for_each_plane, of_heads, used_by_every_row, in_two_halves],
)
def test_the_passes_keep_its_meaning(program, monkeypatch, interpreted):
    def entry(staged, names):
        body = optimise(staged.body, staged.assumptions, target.TARGET_INFO)
        return plain_entry(dataclasses.replace(staged, body=body), names)

    plain_entry = variant_cache.interpreted_entry
    limit(monkeypatch, column_chunk=8)
    monkeypatch.setattr(variant_cache, "interpreted_entry", entry)
    kernel, w = tw.jit(lambda x, w: program(tw, x, w)), normal(12)
    for x in (normal(3, 19, 12), normal(12, 16, 2).T, normal(1, 70, 12)):
        assert "chunk in tiles" in kernel.lower(x, w).ir
        for got, want in zip(kernel(x, w), program(np, wide(x), wide(w)), strict=True):
            assert_close(got, want, ulps=64)


def test_a_weights_gradient_takes_no_pass_of_its_own_and_keeps_its_bits(monkeypatch):
    def backward(kernel, *args):
        launches.append(kernel.lower(*args).launches)
        return tw.jit(kernel.__wrapped__)(*args)

    limit(monkeypatch)
    arguments, launches = (normal(2, 300, 260, dtype=bfloat16), normal(260), normal(260)), []
    shared = Gradients(tw.ops.layernorm, *arguments, run=backward).found
    monkeypatch.setattr(fuse, "with_column_sums", lambda *arguments: None)
    for got, want in zip(shared, Gradients(tw.ops.layernorm, *arguments, run=backward).found, strict=True):
        assert_same(got, want)
    # The second kernel only adds up the chunks.
    assert launches[0] == 2 < launches[1]
