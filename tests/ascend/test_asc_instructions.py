"""Every vector instruction against NumPy, in native code and under the checker."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from support.asc_harness import Case, buffer_of, run_cases

from tilewright.ascend import asc
from tilewright.errors import Error

f16, f32, i16, i32, u16, u32 = np.float16, np.float32, np.int16, np.int32, np.uint16, np.uint32
rng = np.random.default_rng(5)
ways = pytest.mark.parametrize("way", ["native", "checked"])


def noise(size, dtype=f32, low=-4, high=4):
    return rng.uniform(low, high, size).astype(dtype)


def places(dtype, mask, repeats, block_stride=1, repeat_stride=8):
    """The element of each lane that is on, for each repeat."""
    each = 32 // np.dtype(dtype).itemsize
    lanes = (
        np.arange(mask)
        if isinstance(mask, int)
        else np.flatnonzero([mask[j // 64] >> j % 64 & 1 for j in range(8 * each)])
    )
    return (np.arange(repeats)[:, None] * repeat_stride + lanes // each * block_stride) * each + lanes % each


def replaced(array, where, values):
    array = array.copy()
    array[where] = values
    return array


def spare():
    return buffer_of(asc.float32, 256)


def relu(x):
    return np.maximum(x, 0)


@ways
def test_elementwise_tables(way):
    cases, n = [], 77
    formulas = {
        "add": lambda d, a, b: a + b,
        "sub": lambda d, a, b: a - b,
        "mul": lambda d, a, b: a * b,
        "div": lambda d, a, b: a / b,
        "max": lambda d, a, b: np.maximum(a, b),
        "min": lambda d, a, b: np.minimum(a, b),
        "add_relu": lambda d, a, b: relu(a + b),
        "sub_relu": lambda d, a, b: relu(a - b),
        "mul_add_dst": lambda d, a, b: a * b + d,
        "fused_mul_add": lambda d, a, b: a * d + b,
        "fused_mul_add_relu": lambda d, a, b: relu(a * d + b),
        "leaky_relu": lambda d, a: np.where(a >= 0, a, a * 0.25),
        "adds": lambda d, a: a + 0.25,
        "muls": lambda d, a: a * 0.25,
        "maxs": lambda d, a: np.maximum(a, 0.25),
        "mins": lambda d, a: np.minimum(a, 0.25),
        "axpy": lambda d, a: d + a * 0.25,
    }
    for name, formula in formulas.items():
        arrays = [noise(96, f16) for _ in range(formula.__code__.co_argcount)]
        scalar = [0.25] * (len(arrays) == 2)
        expected = replaced(arrays[0], slice(n), formula(*(x[:n].astype(np.float64) for x in arrays)))
        cases.append(
            Case(name, lambda *t, name=name, s=scalar: getattr(asc, name)(*t, *s, n), arrays, expected)
        )
    x = noise(64, low=0.1)
    unary = {
        "abs": x,
        "exp": np.exp(x),
        "ln": np.log(x),
        "relu": x,
        "sqrt": x**0.5,
        "rsqrt": x**-0.5,
        "reciprocal": 1 / x,
    }
    for name, expected in unary.items():
        source = -x if name == "abs" else x
        cases.append(
            Case(
                name, lambda d, s, name=name: getattr(asc, name)(d, s, count=64), (x, source), expected, 1e-6
            )
        )
    a, b = noise(32, i16, -30000, 30000), noise(32, i16, -30000, 30000)
    cases += [
        Case("and", lambda d, s: asc.bitwise_and(d, d, s, 32), (a, b), a & b),
        Case("or", lambda d, s: asc.bitwise_or(d, d, s, 32), (a, b), a | b),
        Case("not", lambda d: asc.bitwise_not(d, d, 32), (a,), ~a),
        Case("wraps", lambda d, s: asc.mul(d, d, s, 32), (a, b), a * b),
        Case("left", lambda d: asc.shift_left(d, d, 3, 32), (a,), a << 3),
        Case("signed", lambda d: asc.shift_right(d, d, 3, 32), (a,), a >> 3),
        Case("unsigned", lambda d: asc.shift_right(d, d, 3, 32), (a.view(u16),), a.view(u16) >> 3),
    ]
    run_cases(way, cases)


def opaque(value):
    """The same number, known only at run time."""
    cell = asc.array(asc.uint64 if value > 2**31 else asc.int32, 1)
    cell[0] = value
    return cell[0]


@ways
@pytest.mark.parametrize("wrap", [int, opaque], ids=["constant", "run-time"])
def test_masks_and_strides(way, wrap):
    cases = []
    for dtype, mask, times, strides in [
        (f16, 100, 3, (2, 1, 0, 17, 8, 1)),
        (f32, 13, 4, (1, 1, 1, 2, 3, 0)),
        (f32, [0xF0F0_0000_0000_5555, 0], 2, (1, 2, 1, 8, 16, 8)),
        (f16, [0x5, 0x8000_0000_0001_0003], 2, (1, 1, 1, 8, 8, 8)),
        (i32, 64, 0, (1, 1, 1, 8, 8, 8)),
    ]:
        d, a, b = (noise(900, dtype) for _ in range(3))
        at = [places(dtype, mask, times, strides[n], strides[n + 3]) for n in range(3)]

        def add(d, a, b, mask=mask, times=times, strides=strides):
            lanes = wrap(mask) if isinstance(mask, int) else [*map(wrap, mask)]
            asc.add(d, a, b, lanes, wrap(times), asc.BinaryRepeatParams(*map(wrap, strides)))

        cases.append(Case(f"{mask}", add, (d, a, b), replaced(d, at[0], a[at[1]] + b[at[2]])))
    x, params = noise(256, i32, -99, 99), asc.BinaryRepeatParams(1, 1, 1, 0, 8, 0)
    filled, moved = places(i32, 20, 2, 2, 9), places(i32, 9, 2, 1, 4)
    cases += [
        Case(
            "accumulates",
            lambda d, a: asc.add(d, a, d, 64, wrap(4), params),
            (x[:64] * 0, x),
            x.reshape(4, 64).sum(0),
        ),
        Case(
            "wide mask",
            lambda d: asc.adds(d, d, 1, wrap(99), 1, asc.UnaryRepeatParams()),
            (x,),
            x + (np.arange(256) < 64),
        ),
        Case("fill", lambda d: asc.duplicate(d, 7, wrap(20), 2, 2, 9), (x,), replaced(x, filled, 7)),
        Case(
            "fill count",
            lambda d: asc.duplicate(d[8:], wrap(-3), wrap(5)),
            (x,),
            replaced(x, slice(8, 13), -3),
        ),
        Case(
            "copy",
            lambda d, s: asc.copy(d, s, 9, wrap(2), asc.CopyRepeatParams(1, 0, 4, 1)),
            (x, -x),
            replaced(x, moved, -x[places(i32, 9, 2, 0, 1)]),
        ),
    ]
    run_cases(way, cases)


def rounded(value, mode, neighbours):
    """Exactly, to one of the two neighbours; `neighbours[2]` says whether the lower is even."""
    low, high, is_low_even = neighbours
    nearer = low if value - low < high - value else high
    is_tie, (inner, outer) = value - low == high - value, (low, high) if value > 0 else (high, low)
    even, odd = (low, high) if is_low_even else (high, low)
    choices = {"FLOOR": low, "CEIL": high, "TRUNC": inner, "ODD": odd, "ROUND": outer if is_tie else nearer}
    return low if value == low else choices.get(mode, even if is_tie else nearer)


def cast_exactly(number, to, mode):
    value = Fraction(number.item())
    if np.dtype(to).kind != "f":
        low = math.floor(value)
        return int(
            np.clip(rounded(value, mode, (low, low + 1, low % 2 == 0)), np.iinfo(to).min, np.iinfo(to).max)
        )
    low = to(float(value))
    low = low if Fraction(low.item()) <= value else np.nextafter(low, to(-np.inf))
    high = np.nextafter(low, to(np.inf))
    return float(
        rounded(
            value, mode, (Fraction(low.item()), Fraction(high.item()), low.view(f"u{low.itemsize}") % 2 == 0)
        )
    )


@ways
def test_casts(way):
    halves, cases = np.arange(-16, 16) / 2, []
    sources = {
        (f32, f16): np.concatenate([2049 + halves * 2, -2049 + halves * 2, noise(32), noise(32) * 1e-7]),
        (f32, i32): np.concatenate([halves, noise(30) * 100, [3e9, -3e9]]),
        (f16, np.int8): np.concatenate([halves, noise(32) * 50]),
        (i32, f32): np.concatenate([2**24 + np.arange(32), -(2**26) - np.arange(32)]),
        (np.int64, f32): np.array([2**60 + 2**36 + step for step in (-1, 0, 1, -(2**36))] * 2)
        * np.repeat([1, -1], 4),
    }
    for (source, to), values in sources.items():
        x = values.astype(source)
        for mode in ["RINT", "FLOOR", "CEIL", "ROUND", "TRUNC", *["ODD"] * (to is f16)]:

            def cast(d, s, mode=mode, count=x.size):
                asc.cast(d, s, asc.RoundMode[f"CAST_{mode}"], count)

            cases.append(
                Case(
                    f"{source} {to} {mode}",
                    cast,
                    (np.zeros(x.size, to), x),
                    [cast_exactly(n, to, mode) for n in x],
                )
            )
    x, wide, none = noise(256, f16), noise(16, i32, -1e5, 1e5), asc.RoundMode.CAST_NONE

    def scaled(d, s):
        asc.set_deq_scale(0.25)
        asc.cast(d, s, none, 16)

    widened = replaced(np.zeros(128, f32), places(f32, 64, 2), x[places(f16, 64, 2)])
    cases += [
        Case(
            "strided",
            lambda d, s: asc.cast(d, s, none, 64, 2, asc.UnaryRepeatParams()),
            (widened * 0, x),
            widened,
        ),
        Case(
            "saturates",
            lambda d, s: asc.cast(d, s, none, 16),
            (np.zeros(16, i16), wide),
            wide.clip(-32768, 32767),
        ),
        Case("scaled", scaled, (np.zeros(16, f16), wide), wide / 4),
        Case(
            "whole",
            lambda d: asc.cast(d, d, asc.RoundMode.CAST_FLOOR, 32),
            (halves.astype(f32),),
            np.floor(halves),
        ),
    ]
    run_cases(way, cases)


def packed(bits):
    return np.packbits(bits, bitorder="little")


@ways
def test_bits(way):
    a, b, h = noise(192).round(), noise(192).round(), noise(256, f16)
    bits, binary = rng.random(512) < 0.5, asc.BinaryRepeatParams()
    modes, out = asc.SelMode, np.zeros(24, np.uint8)
    cases = [
        Case(
            name,
            lambda d, x, y, name=name: asc.compare(d, x, y, asc.CMPMODE[name], 192),
            (out, a, b),
            packed(holds),
        )
        for name, holds in {"LT": a < b, "GE": a >= b, "EQ": a == b, "NE": a != b}.items()
    ]

    def chosen(d, s, pattern):
        count = asc.gather_mask(d, s, pattern, True, 70, asc.GatherMaskParams(1, 2, 9, 1))
        d.set_value(191, count)

    kept = np.concatenate([a[:70][bits[:70]], a[72:142][bits[256:326]]])
    cases += [
        Case(
            "scalar",
            lambda d, x: asc.compare_scalar(d, x, 0.5, asc.CMPMODE.GT, 1, 2, asc.UnaryRepeatParams()),
            (np.zeros(32, np.uint8), h),
            packed(h > 0.5),
        ),
        Case(
            "tensors",
            lambda d, m, y: asc.select(d, m, d, y, modes.VSEL_TENSOR_TENSOR_MODE, 190),
            (a, packed(bits), b),
            np.where(bits[:192] | (np.arange(192) >= 190), a, b),
        ),
        Case(
            "scalar",
            lambda d, m: asc.select(d, m, d, 9.0, modes.VSEL_TENSOR_SCALAR_MODE, 128, 2, binary),
            (h, packed(bits)),
            np.where(bits[:256], h, 9),
        ),
        Case(
            "reused",
            lambda d, m, y: asc.select(d, m, d, y, modes.VSEL_CMPMASK_SPR, 192),
            (a, packed(bits), b),
            np.where(np.tile(bits[:64], 3), a, b),
        ),
        Case(
            "by bits",
            chosen,
            (b, a, packed(bits).view(u32)),
            replaced(replaced(b, slice(len(kept)), kept), 191, len(kept)),
        ),
        Case(
            "odd",
            lambda d: asc.gather_mask(d, d, 2, False, 0, asc.GatherMaskParams(1, 2, 8, 0)),
            (h,),
            replaced(h, slice(128), h[1::2]),
        ),
        Case(
            "third",
            lambda d, s: asc.gather_mask(d, s, 5, True, 30, asc.GatherMaskParams()),
            (b, a),
            replaced(b, slice(7), a[2:30:4]),
        ),
    ]
    run_cases(way, cases)


@ways
def test_gathers_and_transposes(way):
    h, x, order = noise(512, f16), noise(240), rng.permutation(200).astype(u32)
    blocks, weights = rng.integers(0, 32, 48).astype(u32), noise(48, f16)
    terms = h.reshape(32, 16)[blocks].reshape(2, 3, 8, 16)
    by_block, by_step = terms * weights.reshape(2, 3, 8, 1), terms * weights[:6].reshape(2, 3, 1, 1)

    def bilinear(mode):
        return lambda d, s, at, w: asc.bilinear_interpolation(d, s, at, w, 128, 3, mode, 1, 128, 2, spare())

    def layout(kind):
        params = asc.TransposeParamsExt(2, 5, 4, 6, asc.TransposeType[f"TRANSPOSE_{kind}"])
        return lambda d, s: asc.transpose(d, s, spare(), params)

    def by_lists(d, s):
        params = asc.TransDataTo5HDParams(repeat_times=2, dst_rep_stride=16, src_rep_stride=1)
        asc.trans_data_to_5hd([d[16 * n :] for n in range(16)], [s[32 * n :] for n in range(16)], params)

    def by_addresses(d, s, table):
        for n in range(16):
            table.set_value(n, s.get_phy_addr(16 * n))
        asc.trans_data_to_5hd([d.get_phy_addr(16 * n) for n in range(16)], table, asc.TransDataTo5HDParams())

    square, gathered = (
        h[:256].reshape(16, 16).T,
        replaced(h, places(f16, 70, 2, 1, 9), h[order[places(f16, 70, 2)]]),
    )
    run_cases(
        way,
        [
            Case(
                "gather",
                lambda d, s, at: asc.gather(d, s, at, 32, 200),
                (x[:200], x, order * 4),
                x[order + 8],
            ),
            Case("masked", lambda d, s, at: asc.gather(d, s, at, 0, 70, 2, 9), (h, h, order * 2), gathered),
            Case(
                "scatter",
                lambda d, s, at: asc.scatter(d, s, at, 0, 200),
                (x, x, order * 4),
                replaced(x, order, x[:200]),
            ),
            Case(
                "gatherb",
                lambda d, s, at: asc.gatherb(d, s, at, 2, asc.GatherRepeatParams()),
                (h[:256], h, blocks * 32),
                terms.reshape(-1)[:256],
            ),
            Case(
                "brcb", lambda d, s: asc.brcb(d, s, 3, asc.BrcbRepeatParams()), (x[:192], x), x[:24].repeat(8)
            ),
            Case(
                "by block",
                bilinear(True),
                (h[:256], h, blocks * 32, weights),
                by_block[:, 0] + by_block[:, 1] + by_block[:, 2],
            ),
            Case(
                "by step",
                bilinear(False),
                (h[:256], h, blocks * 32, weights),
                by_step[:, 0] + by_step[:, 1] + by_step[:, 2],
            ),
            Case("square", lambda d: asc.transpose(d, d), (h[:256],), square),
            Case("nhwc", layout("NCHW2NHWC"), (x, x), x.reshape(2, 5, 24).mT),
            Case("nchw", layout("NHWC2NCHW"), (x, x), x.reshape(2, 24, 5).mT),
            Case("lists", by_lists, (h, h), h.reshape(16, 32).T),
            Case("addresses", by_addresses, (h[:256], h, np.zeros(16, np.uint64)), square),
        ],
    )


def tree(x):
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x[..., 0]


@ways
def test_reductions(way):
    h, x, order = noise(512, f16, 0, 60), noise(300), asc.ReduceOrder
    h[[5, 77]], x[[170, 260]] = 99, 9
    out, wide = np.full(256, -1, f16), np.full(32, -1, f32)
    rows, lanes = h.reshape(4, 128), np.arange(128)
    first, mask = np.where(lanes < 100, rows, 0), [0x00FF_0000_0003_0000, 0x1]
    records = np.stack([rows.max(1), rows.argmax(1).astype(u16).view(f16)], 1)
    on = np.isin(lanes, places(f16, mask, 1))
    block_peaks = np.where(on.reshape(8, 16).any(1), np.where(on, rows, -1).reshape(4, 8, 16).max(2), -1)

    def leading(array, values):
        return replaced(array, slice(np.size(values)), np.reshape(values, -1))

    run_cases(
        way,
        [
            Case(
                "sum",
                lambda d, s: asc.reduce_sum(d[3:], s, spare(), 299),
                (wide, x),
                replaced(wide, 3, x[:299].sum()),
                1e-5,
            ),
            Case(
                "sum rows",
                lambda d, s: asc.reduce_sum(d, s, spare(), 10, 3, 4),
                (wide, x),
                leading(wide, x[places(f32, 10, 3, 1, 4)].sum()),
                1e-5,
            ),
            Case(
                "max",
                lambda d, s: asc.reduce_max(d, s, spare(), 300, True),
                (wide, x),
                leading(wide, [9, u32(170).view(f32)]),
            ),
            Case(
                "min",
                lambda d, s: asc.reduce_min(d, s, spare(), count=100),
                (wide, x + 9),
                leading(wide, x[:100].min() + 9),
            ),
            Case(
                "first lane that is on",
                lambda d, s: asc.whole_reduce_max(d, s, [0xF0, 0], 1, 1, 1, 8),
                (out, h - np.inf),
                leading(out, [-np.inf, u16(4).view(f16)]),
            ),
            Case(
                "tree",
                lambda d, s: asc.whole_reduce_sum(d, s, 100, 4, 2, 1, 8),
                (out, h),
                replaced(out, slice(0, 8, 2), tree(first)),
            ),
            Case(
                "repeat",
                lambda d, s: asc.repeat_reduce_sum(d, s, 4, 128, 1, 1, 1, 8),
                (out, h),
                leading(out, tree(rows)),
            ),
            Case(
                "records",
                lambda d, s: asc.whole_reduce_max(d, s, 128, 4, 1, 1, 8),
                (out, h),
                leading(out, records),
            ),
            Case(
                "swapped",
                lambda d, s: asc.whole_reduce_max(d, s, 128, 4, 1, 1, 8, order.ORDER_INDEX_VALUE),
                (out, h),
                leading(out, records[:, ::-1]),
            ),
            Case(
                "values",
                lambda d, s: asc.whole_reduce_min(d, s, 100, 4, 1, 1, 8, order.ORDER_ONLY_VALUE),
                (out, h),
                leading(out, rows[:, :100].min(1)),
            ),
            Case(
                "indices",
                lambda d, s: asc.whole_reduce_min(
                    d.reinterpret_cast(asc.float16), s, 128, 4, 1, 1, 8, order.ORDER_ONLY_INDEX
                ),
                (np.zeros(4, u32), h),
                rows.argmin(1),
            ),
            Case(
                "blocks",
                lambda d, s: asc.block_reduce_sum(d, s, 4, 100, 1, 1, 8),
                (out, h),
                leading(out, np.where(np.arange(8) < 7, tree(first.reshape(4, 8, 16)), -1)),
            ),
            Case(
                "some blocks",
                lambda d, s: asc.block_reduce_max(d, s, 4, mask, 1, 1, 8),
                (out, h),
                leading(out, block_peaks),
            ),
            Case(
                "pairs",
                lambda d: asc.pair_reduce_sum(d, d, 4, 128, 1, 1, 8),
                (h,),
                leading(h, h[::2] + h[1::2]),
            ),
        ],
    )


@ways
def test_library_math(way):
    inside, beyond, wide = noise(64, f32, -0.9, 0.9), noise(64, f32, 1.1, 9), noise(64, f32, -7, 7)
    exact = {
        "lgamma": math.lgamma,
        "erf": math.erf,
        "erfc": math.erfc,
        "digamma": lambda x: float(mpmath.digamma(x)),
    }
    exact["frac"] = lambda x: math.modf(x)[0]
    names = "acos acosh asin asinh atan atanh ceil cos cosh digamma erf erfc floor frac lgamma"
    names += " log round sign sin sinh tan tanh trunc"
    cases = []
    for name in names.split():
        x = inside if name in ("acos", "asin", "atanh") else beyond if name in ("acosh", "log") else wide
        expected = [*map(exact[name], x.tolist())] if name in exact else getattr(np, name)(x)
        cases.append(Case(name, getattr(asc.adv, name), (x, x), expected, 2e-6))
    h, a = noise(64, f16, -100, 100), noise(32, i16, -999, 999)
    cases += [
        Case("power", asc.adv.power, (wide, beyond, wide), beyond**wide, 2e-6),
        Case("xor", asc.adv.xor, (a, a, a[::-1].copy()), a ^ a[::-1]),
        Case("exp", lambda d: asc.adv.exp(d, d, 64, 4), (wide,), np.exp(wide), 2e-6),
        Case("axpy", lambda d, s: asc.adv.axpy(d, s, 2), (wide, h), wide + 2 * h.astype(f32)),
        Case(
            "swiglu",
            lambda d, s: asc.adv.swiglu(d, d, s, 1.5),
            (beyond, wide),
            beyond * wide / (1 + np.exp(-1.5 * wide)),
            2e-6,
        ),
        Case(
            "quant",
            lambda d, s: asc.adv.quant(d, s, 1.7, 0.9),
            (np.zeros(64, np.int8), h),
            np.rint(h * f16(1.7) + f16(0.9)).clip(-128, 127),
        ),
    ]
    run_cases(way, cases)


@ways
@pytest.mark.parametrize("wrap", [int, opaque], ids=["constant", "run-time"])
def test_library_rows(way, wrap):
    x, gamma = noise((5, 48), f16), noise(48, f16)
    wide = x.astype(f32)[:, :40]
    weights = np.exp(wide - wide.max(1, keepdims=True))

    def softmax(which):
        def run(*tensors):
            x, sums, peaks = (tensors[at] for at in which)
            x.set_shape_info(asc.ShapeInfo(*(asc.array(asc.int32, [wrap(5), wrap(k)]) for k in (48, 40))))
            asc.adv.softmax(x, sums, peaks, x, asc.adv.SoftmaxTiling())

        return run

    def rmsnorm(d, s, gamma):
        sizes = {
            "h_length": 48,
            "original_h_length": 40,
            "loop_round": 2,
            "main_bs_length": 2,
            "main_bsh_length": 96,
        }
        sizes |= {"input_tail_pos": 192, "tail_bs_length": 1}
        tiling = asc.adv.RmsNormTiling(
            reciprocal_of_h_length=1 / 40, **{name: wrap(n) for name, n in sizes.items()}
        )
        asc.adv.rmsnorm(d, s, gamma, 0.5, tiling)

    blocks, softmaxed = (
        np.zeros((5, 8), f32),
        replaced(x, (..., slice(40)), weights / weights.sum(1, keepdims=True)),
    )
    run_cases(
        way,
        [
            Case("softmax", softmax((0, 1, 2)), (x, blocks, blocks), softmaxed, 1e-3),
            Case("sums", softmax((1, 0, 2)), (blocks, x, blocks), weights.sum(1).repeat(8), 1e-6),
            Case("peaks", softmax((1, 2, 0)), (blocks, x, blocks), wide.max(1).repeat(8)),
            Case(
                "rmsnorm",
                rmsnorm,
                (x, x, gamma),
                x / np.sqrt((wide**2).mean(1, keepdims=True) + 0.5) * gamma,
                1e-3,
            ),
        ],
    )


def test_more_repeats_than_are_carried_out_is_an_error():
    @asc.jit
    def kernel(repeats):
        total = buffer_of(asc.float32, 64)
        asc.adds(total, total, 1, 64, repeats, asc.UnaryRepeatParams(1, 1, 0, 0))

    kernel[1](2048)
    with pytest.raises(Error, match="`repeat_times` is 2049"):
        kernel[1](2049)


def test_a_negative_stride_is_an_error():
    @asc.jit
    def kernel(bursts, gap, step):
        a, b = buffer_of(asc.float32, 128), buffer_of(asc.float32, 128)
        asc.data_copy(a, b, asc.DataCopyParams(bursts, 1, gap, 0))
        asc.adds(a, b, 1, 64, 2, asc.UnaryRepeatParams(1, 1, 8, step))

    kernel[1](1, -1, 8)
    with pytest.raises(Error, match="`src_stride` is -1"):
        kernel[1](2, -1, 8)
    with pytest.raises(Error, match="repeat stride of src` is -8"):
        kernel[1](2, 0, -8)
