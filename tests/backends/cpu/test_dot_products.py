"""Matmuls of small integers, of unpacked weights and of bfloat16 pairs, in spellings that users write.

The scales are powers of two and the sums are small, so every result is exact. `make portability-dots` runs
all cases with each entry of the table of dot products, and `make test` the usual ones.
"""

import os
import re

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw

EVERY_CASE = bool(os.environ.get("EVERY_DOT_PRODUCT"))
MICROKERNEL = "  tw_matmul_codes_"
random = np.random.default_rng(0)


def cases(usual, others):
    return [*usual, *(others if EVERY_CASE else [])]


def scaled(xp, codes, scales):
    groups = codes.reshape(codes.shape[0], scales.shape[1], -1).astype(xp.float32)
    return (groups * scales[..., None].astype(xp.float32)).reshape(codes.shape)


def neighbours(xp, q):
    return xp.stack([q & 15, q >> 4], axis=-1).reshape(q.shape[0], -1).astype(xp.int8) - 8


def halves_of_groups(xp, q):
    groups = q.reshape(q.shape[0], -1, 16).astype(xp.int32)
    return (xp.concat([groups % 16, groups // 16], axis=-1) - 8).reshape(q.shape[0], -1)


def halves_of_rows(xp, q):
    return xp.concat([q & 15, q >> 4], axis=-1).astype(xp.int32) - 8


def signed_fields(xp, q):
    return (q[..., None] << 28 - 4 * xp.arange(8, dtype=xp.int32) >> 28).reshape(q.shape[0], -1)


def words_down_columns(xp, q):
    fields = q[:, None] >> (4 * xp.arange(8, dtype=xp.int32))[:, None] & 15
    return fields.reshape(-1, q.shape[1]).T


def two_bits(xp, q):
    return (q[..., None] >> 2 * xp.arange(4, dtype=xp.uint8) & 3).reshape(q.shape[0], -1)


def as_it_is(xp, q):
    return q


def transposed(xp, q):
    return q.T


# The dtype of each, and its shape for `n` columns and `k`.
PACKINGS = {
    neighbours: (np.uint8, lambda n, k: (n, k // 2)),
    halves_of_groups: (np.uint8, lambda n, k: (n, k // 2)),
    halves_of_rows: (np.uint8, lambda n, k: (n, k // 2)),
    signed_fields: (np.int32, lambda n, k: (n, k // 8)),
    words_down_columns: (np.int32, lambda n, k: (k // 8, n)),
    two_bits: (np.uint8, lambda n, k: (n, k // 4)),
    as_it_is: (np.int8, lambda n, k: (n, k)),
    transposed: (np.uint8, lambda n, k: (k, n)),
}


def integers(shape, dtype):
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def powers_of_two(shape, dtype=np.float16):
    return random.choice([-1, 0.5, 1, 2], shape).astype(dtype)


def weights(unpack, n, k, group):
    dtype, shape = PACKINGS[unpack]
    return integers(shape(n, k), dtype), powers_of_two((n, k // group))


def name(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize(
    ("unpack", "m", "n", "k", "group", "copies"),
    cases(
        [(neighbours, 7, 70, 128, 64, False), (two_bits, 18, 21, 64, 32, True)],
        [
            (halves_of_groups, 67, 33, 1056, 32, False),
            (signed_fields, 3, 16, 256, 256, False),
            (words_down_columns, 1, 48, 256, 128, False),
            (words_down_columns, 5, 40, 64, 32, True),
            (as_it_is, 6, 130, 96, 32, False),
            (halves_of_rows, 2, 17, 64, 32, True),
            (transposed, 19, 20, 64, 32, True),
        ],
    ),
    ids=name,
)
def test_scaled_codes_on_both_sides(unpack, m, n, k, group, copies):
    def product(x, x_scales, q, scales, xp=tw):
        return scaled(xp, x, x_scales) @ scaled(xp, unpack(xp, q), scales).T

    given = integers((m, k), np.int8), powers_of_two((m, k // 32), np.float32), *weights(unpack, n, k, group)
    kernel = tw.jit(product)
    np.testing.assert_array_equal(kernel(*given), product(*given, xp=np))
    source = kernel.lower(*given).source
    assert MICROKERNEL in source
    assert ("int32_t codes" in source) == copies


@pytest.mark.parametrize("bits", cases([8], [4]))
def test_the_largest_products_do_not_saturate(bits):
    """Two products of 255 and -128 are beyond 16 bits, which `vpmaddubsw` would clip."""

    def product(x, q, zeros, xp=tw):
        codes = q if bits == 8 else xp.stack([q & 15, q >> 4], axis=-1).reshape(q.shape[0], -1)
        return x.astype(xp.float32) @ (codes.astype(xp.int32) - zeros.astype(xp.int32)).astype(xp.float32).T

    x = np.repeat(np.int8([[-128], [127], [-128]]), 64, axis=1)
    given = x, np.full((16, 8 * bits), 255, np.uint8), integers((16, 1), np.uint8)
    kernel = tw.jit(product)
    np.testing.assert_array_equal(kernel(*given), product(*given, xp=np))
    assert MICROKERNEL in kernel.lower(*given).source


@pytest.mark.parametrize(("m", "flip"), cases([(21, True)], [(1, True), (40, False)]))
def test_a_plain_matmul_of_bytes(m, flip):
    a, b = integers((m, 160), np.int8), integers((50, 160), np.int8).T
    b = b if flip else b.copy()
    np.testing.assert_array_equal(tw.ops.matmul(a, b), a.astype(np.int32) @ b)
    assert MICROKERNEL in tw.ops.matmul.lower(a, b).source


def sums_of_products(x, x_scales, q, scales):
    groups = x.reshape(x.shape[0], 1, -1, 32).astype(tw.int32)
    dots = tw.sum(groups * neighbours(tw, q).reshape(q.shape[0], -1, 32), axis=-1)
    return tw.sum(dots * x_scales[:, None] * scales, axis=-1)


def matmuls_of_groups(x, x_scales, q, scales):
    a, b = (tw.moveaxis(codes.reshape(codes.shape[0], -1, 32), 1, 0) for codes in (x, neighbours(tw, q)))
    return tw.sum(x_scales.T[..., None] * (a @ b.mT) * scales.T[:, None], axis=0)


def tiles_of_columns(x, x_scales, q, scales):
    out = tw.empty((x.shape[0], q.shape[0]))
    for columns in tw.grid(q.shape[0], tile=32):
        out[:, columns] = scaled(tw, x, x_scales) @ scaled(tw, neighbours(tw, q[columns]), scales[columns]).T
    return out


def a_loop_over_groups(x, x_scales, q, scales):
    out, x, q = (
        tw.empty((x.shape[0], q.shape[0])),
        x.reshape(x.shape[0], -1, 32),
        q.reshape(q.shape[0], -1, 16),
    )
    for columns in tw.grid(q.shape[0], tile=32):
        total = tw.zeros((x.shape[0], columns.size))
        for group in tw.tiles(q.shape[1], tile=1):
            dots = x[:, group.start] @ neighbours(tw, q[columns, group.start]).T
            total += dots * x_scales[:, group.start, None] * scales[columns, group.start]
        out[:, columns] = total
    return out


@pytest.mark.parametrize(
    "spelling", [sums_of_products, matmuls_of_groups, tiles_of_columns, a_loop_over_groups]
)
def test_other_spellings_reach_the_microkernel(spelling):
    x, x_scales, (q, scales) = (
        integers((5, 96), np.int8),
        powers_of_two((5, 3), np.float32),
        weights(neighbours, 40, 96, 32),
    )
    kernel = tw.jit(spelling)
    source = kernel.lower(x, x_scales, q, scales).source
    assert MICROKERNEL in source and "int32_t codes" not in source
    if EVERY_CASE or spelling is sums_of_products:
        expected = scaled(np, x, x_scales) @ scaled(np, neighbours(np, q), scales).T
        np.testing.assert_array_equal(kernel(x, x_scales, q, scales), expected)


def test_codes_that_the_tile_overwrites_are_read_first():
    @tw.jit
    def consume(x, q, out):
        for rows in tw.grid(q.shape[0], tile=16):
            codes = neighbours(tw, q[rows])
            q[rows] = 0
            out[:, rows] = x @ codes.T

    x, q, out = integers((2, 64), np.int8), integers((32, 32), np.uint8), np.zeros((2, 32), np.int32)
    expected = x.astype(np.int32) @ neighbours(np, q).T
    consume(x, q, out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "operands",
    [
        lambda x, q: (x, q.astype(tw.float32)),
        lambda x, q: (q.astype(tw.float32) * x, q.astype(tw.float32)),
        lambda x, q: (q.astype(tw.int32) * 2, q.astype(tw.int32)),
        lambda x, q: (q.astype(tw.float32), q.astype(tw.float32) + x[:, :1]),
        lambda x, q: ((q * x[:, :1]).astype(tw.bfloat16), q.astype(tw.bfloat16)),
    ],
    ids=["floats", "a scale for each element", "beyond a byte", "an offset", "a written rounding"],
)
def test_nothing_else_is_taken_for_codes(operands):
    @tw.jit
    def product(x, q):
        a, b = operands(x, q)
        return a @ b.T

    assert MICROKERNEL not in product.lower(np.ones((20, 64), np.float32), integers((20, 64), np.int8)).source


@pytest.mark.parametrize(
    "unpack",
    cases([halves_of_groups, words_down_columns], [neighbours, halves_of_rows, signed_fields, as_it_is]),
    ids=name,
)
def test_one_row_unpacks_in_registers(unpack):
    def product(x, q, scales, xp=tw):
        return x @ scaled(xp, unpack(xp, q), scales).T

    given = integers((1, 384), np.int8).astype(np.float32), *weights(unpack, 37, 384, 32)
    kernel = tw.jit(product)
    np.testing.assert_array_equal(kernel(*given), product(*given, xp=np))
    lowered = kernel.lower(*given)
    assert ("matmul" in lowered.ir) == ("does not target sse2" in lowered.source)
    assert "matmul" in lowered.ir or not re.search(r"tw_load_strided_\w+\(&arg1_q", lowered.source)


@pytest.mark.parametrize("unpack", [neighbours, as_it_is], ids=name)
def test_one_row_is_parallel_and_prefetched_if_k_is_short(unpack):
    kernel = tw.jit(lambda x, q, scales: x @ scaled(tw, unpack(tw, q), scales).T)
    lowered = kernel.lower(np.ones((1, 576), np.float32), *weights(unpack, 576, 576, 32))
    assert " in tiles(" in lowered.ir
    if unpack is as_it_is and "matmul" not in lowered.ir:
        assert "TW_PREFETCH(&arg1_q" in lowered.source and re.search("prefetches = .* >= 0;", lowered.source)


def test_one_row_rounds_its_weights_to_bfloat16_as_written():
    """Each column has one code, so its result is that weight: ties, subnormals and the ends of binades."""
    scales = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-23, 1 + 2**-23, 3e-39, 2**-134, -1.7e30, 0.3])
    scales = np.concatenate([scales, random.standard_normal(248, np.float32)])[:, None]
    q = np.zeros((256, 64), np.int8)
    q[:, 5] = [1] * 8 + [*integers(248, np.int8)]
    kernel = tw.jit(lambda x, q, s: tw.matmul(x, (q * s).astype(tw.bfloat16).T, out_dtype=tw.float32))
    rounded = (q * scales)[:, 5].astype(ml_dtypes.bfloat16).astype(np.float32)
    # The second is so large that no intermediate result may exceed the products.
    for size in np.float32([1, 2.0**115]):
        got = kernel(np.full((1, 64), size, ml_dtypes.bfloat16), q, scales)
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(got[0], rounded * size)


@pytest.mark.parametrize(
    ("m", "order"), cases([(70, "FC")], [(70, "CF"), (70, "CC"), (70, "FF"), (20, "CF")])
)
def test_bfloat16_pairs_flush_no_subnormal(m, order):
    """The instructions would make zeros of the last rows, whose inputs or products are subnormal."""
    a, b = (integers(shape, np.int8).astype(np.float32) for shape in ((m, 522), (522, 75)))
    a[-9:-4] *= np.float32(2**-133)
    a[-4:] *= np.float32(2**-120)
    kernel = tw.jit(lambda a, b: tw.matmul(a, b, out_dtype=tw.float32))
    for scale, rows, k in ((1, m - 9, 522), (1, m, 521), (2**-16, m, 522)):
        x, y = (
            z.astype(ml_dtypes.bfloat16, order=o)
            for z, o in zip((a, b * np.float32(scale)), order, strict=True)
        )
        x, y = x[:rows, :k], y[:k]
        np.testing.assert_array_equal(kernel(x, y), x.astype(np.float64) @ y.astype(np.float64))


@pytest.mark.parametrize("dtype", cases([np.float32], [np.float16, np.float64, np.int8, np.int32]))
def test_few_rows_by_a_transposed_matmul(dtype):
    a, b = integers((19, 270), np.int8).astype(dtype), integers((117, 270), np.int8).astype(dtype)
    wide = tw.int32 if np.issubdtype(dtype, np.integer) else tw.float64
    got = tw.jit(lambda a, b: tw.matmul(a, b.T, out_dtype=wide))(a, b)
    np.testing.assert_array_equal(got, a.astype(np.int64) @ b.T.astype(np.int64))


@pytest.mark.parametrize("length", cases([4], [8, 16]))
def test_a_code_book_is_looked_up_in_registers_and_with_no_check(length):
    def product(x, q, book):
        return x @ book[q & length - 1].T

    given = (
        powers_of_two((1, 64), np.float32),
        integers((9, 64), np.uint8),
        np.arange(length, dtype=np.float32) ** 2,
    )
    kernel = tw.jit(product)
    np.testing.assert_array_equal(kernel(*given), product(*given))
    lowered = kernel.lower(*given)
    assert "check" not in lowered.ir and (length > 8 or ")tw_from_table(" in lowered.source)
    assert "check" in kernel.lower(*given[:2], given[2][:-1].copy()).ir
