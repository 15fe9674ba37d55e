"""The executor's instructions, against NumPy and exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support import ptx
from support.ptx_snippets import elementwise, run_snippet

NARROW = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
INTEGERS = {
    f"{kind}{bits}": np.dtype(f"{sign}int{bits}")
    for kind, sign in [("s", ""), ("u", "u")]
    for bits in (16, 32, 64)
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def random_bits(dtype, seed, count=400):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype)


def assert_same_floats(got, want):
    got, want = got.astype(np.float64), want.astype(np.float64)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got) & (got == got), np.signbit(want) & (want == want))


def rounded(exact, dtype, mode):
    """A Fraction in the normal range of `dtype`."""
    exponent = math.floor(math.log2(abs(exact)))
    exponent -= Fraction(2) ** exponent > abs(exact)
    unit = Fraction(2) ** (exponent - ml_dtypes.finfo(dtype).nmant)
    return float(
        {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / unit) * unit
    )


@pytest.mark.parametrize("name", NARROW)
def test_narrow_floats_widen_exactly_and_round_to_even(name):
    dtype = NARROW[name]
    values = every(dtype).astype(np.float32)
    finite = np.unique(values[np.isfinite(values)])
    ties = finite[:-1] / 2 + finite[1:] / 2
    x = np.concatenate(
        [values, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), random_bits("f4", 0)]
    )
    if name.startswith("e"):
        assert_same_floats(elementwise(f"cvt.rn.f16x2.{name}x2", np.float16, every(dtype)), values)
        got = elementwise(f"cvt.rn.satfinite.{name}x2.f32 x0, 0, x1", dtype, x)
        assert_same_floats(got, np.clip(x, finite[0], finite[-1]).astype(dtype))
    else:
        assert_same_floats(elementwise(f"cvt.f32.{name}", np.float32, every(dtype)), values)
        pairs = elementwise(f"cvt.rn.{name}x2.f32", np.uint32, x, -x).view(dtype)
        assert_same_floats(pairs, np.stack([-x, x], axis=1).ravel().astype(dtype))


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize(("name", "dtype"), [("f32", np.float32), ("f64", np.float64)])
def test_arithmetic_rounds_once_in_each_mode(name, dtype, mode):
    a, b, c = np.random.default_rng(0).normal(size=(3, 200)).astype(dtype)
    for opcode, exact in {
        "add": lambda a, b: a + b,
        "mul": lambda a, b: a * b,
        "div": lambda a, b: a / b,
        "fma": lambda a, b, c: a * b + c,
    }.items():
        operands = (a, b, c)[: 2 + (opcode == "fma")]
        want = [rounded(exact(*map(Fraction, row)), dtype, mode) for row in np.transpose(operands).tolist()]
        assert elementwise(f"{opcode}.{mode}.{name}", dtype, *operands).tolist() == want
    for source in ("s64", "u64"):
        x = random_bits(INTEGERS[source], 1)
        want = [rounded(Fraction(each), dtype, mode) for each in x.tolist()]
        assert elementwise(f"cvt.{mode}.{name}.{source}", dtype, x).tolist() == want


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_packed_arithmetic(name):
    a, b = (random_bits(NARROW[name], seed) for seed in range(2))
    for opcode, function in {
        "add": np.add,
        "mul": np.multiply,
        "max": np.fmax,
        "min.NaN": np.minimum,
    }.items():
        got = elementwise(f"{opcode}.{name}x2", np.uint32, a.view("u4"), b.view("u4")).view(a.dtype)
        assert_same_floats(got, function(a.astype(float), b.astype(float)).astype(a.dtype))


def test_a_16_bit_fma_is_not_rounded_twice():
    """The product is a tie, and the addend is too small for a double to hold beside it."""
    a, b, c = np.array([[1.5, 1.5], [1 + 2**-7] * 2, [2.0**-100, -(2.0**-100)]], ml_dtypes.bfloat16)
    assert elementwise("fma.rn.bf16", a.dtype, a, b, c).astype(float).tolist() == [1.5 + 2**-6, 1.5 + 2**-7]


@pytest.mark.parametrize(
    ("instruction", "operands", "want"),
    [
        ("max.f32", (np.nan, 1), 1),
        ("max.NaN.f32", (1, np.nan), np.nan),
        ("max.f32", (-0.0, 0.0), 0.0),
        ("min.f32", (0.0, -0.0), -0.0),
        ("add.ftz.f32", (1e-40, 1e-40), 0),
        ("mul.ftz.f32", (-1e-20, 1e-20), -0.0),
        ("cvt.sat.f32.f32", (np.nan,), 0),
        ("cvt.rni.f32.f32", (2.5,), 2),
        ("cvt.rna.tf32.f32", (1 + 2**-11,), 1 + 2**-10),
        ("div.approx.f32", (2.0**127, 2.0**127), 0),
        ("ex2.approx.ftz.f32", (-130,), 0),
        ("ex2.approx.f32", (-130,), 2.0**-130),
        ("copysign.f32", (-1, 2), -2),
    ],
)
def test_special_cases_of_floats(instruction, operands, want):
    got = elementwise(instruction, np.float32, *np.array(operands, np.float32)[:, None])
    assert_same_floats(got, np.array([want], np.float32))


def test_a_float_saturates_when_it_becomes_an_integer():
    x = np.array([np.nan, np.inf, -np.inf, 3e9, -1.5, 2.5], np.float32)
    assert elementwise("cvt.rzi.s32.f32", "i4", x).tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -1, 2]
    assert elementwise("cvt.rmi.u64.f32", "u8", x).tolist() == [2**63, 2**64 - 1, 0, 3 * 10**9, 0, 2]


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_arithmetic(name):
    dtype, bits = INTEGERS[name], int(name[1:])
    a, b = random_bits(dtype, 0), random_bits(dtype, 1) >> np.arange(400, dtype=dtype) % bits | 1
    for opcode, exact in {
        "sub": lambda a, b: a - b,
        "mul.lo": lambda a, b: a * b,
        "mul.hi": lambda a, b: a * b >> bits,
        "div": lambda a, b: math.trunc(Fraction(a, b)),
        "rem": lambda a, b: a - math.trunc(Fraction(a, b)) * b,
        "min": min,
        "shr": lambda a, b: a >> min(b % 2 ** min(bits, 32), bits),
    }.items():
        got = elementwise(f"{opcode}.{name}", f"u{bits // 8}", a, b)
        assert got.tolist() == [exact(*pair) % 2**bits for pair in zip(a.tolist(), b.tolist(), strict=True)]
    np.testing.assert_array_equal(elementwise(f"setp.lt.{name}", bool, a, b), a < b)


@pytest.mark.parametrize(("left", "right"), ["uu", "us", "su", "ss"])
@pytest.mark.parametrize(("opcode", "count", "first"), [("dp4a", 4, 0), ("dp2a.lo", 2, 0), ("dp2a.hi", 2, 2)])
def test_dot_products_of_packed_integers(opcode, count, first, left, right):
    a, b, c = (random_bits("u4", seed) for seed in range(3))
    parts = a.view(f"{left.replace('s', 'i')}{4 // count}").reshape(-1, count).astype(np.int64)
    factors = b.view(f"{right.replace('s', 'i')}1").reshape(-1, 4)[:, first : first + count]
    got = elementwise(f"{opcode}.{left}32.{right}32", "u4", a, b, c)
    np.testing.assert_array_equal(got, (c + (parts * factors).sum(1)) % 2**32)


@pytest.mark.parametrize(("opcode", "function"), [("add", np.add), ("sub", np.subtract)])
def test_a_chain_of_carries(opcode, function):
    a, b = random_bits("u8", 0), random_bits("u8", 1)
    body = f""".reg .b32 h<4>; mov.b64 {{h0, h1}}, x1; mov.b64 {{h2, h3}}, x2;
    {opcode}.cc.u32 h0, h0, h2; {opcode}c.u32 h1, h1, h3; mov.b64 x0, {{h0, h1}}"""
    np.testing.assert_array_equal(elementwise(body, "u8", a, b), function(a, b))


@pytest.mark.parametrize(
    ("instruction", "operands", "want"),
    [
        ("prmt.b32", (0x33221100, 0x87665544, 0xF740), 0xFF874400),
        ("bfe.s32", (0x0F00, 8, 4), 0xFFFFFFFF),
        ("bfe.u32", (0xF0000000, 28, 9), 0xF),
        ("bfi.b32", (0xAB, 0x11111111, 28, 8), 0xB1111111),
        ("shf.l.wrap.b32", (0x80000000, 1, 33), 3),
        ("shf.r.clamp.b32", (1, 2, 33), 2),
        ("lop3.b32", (0xF0, 0xCC, 0xAA, 0x1A), 0x1A),
        ("shl.b32", (1, 32), 0),
        ("clz.b32", (0,), 32),
        ("bfind.s32", (0xFFFFFFF0,), 3),
        ("brev.b32", (6,), 0x60000000),
        ("cvt.s32.s8", (0x180,), 0xFFFFFF80),
        ("cvt.sat.u8.s32", (300,), 255),
    ],
)
def test_bit_fields(instruction, operands, want):
    assert elementwise(instruction, "u4", *np.array(operands, "u4")[:, None]).tolist() == [want]


LANE = np.arange(32)


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("shfl.sync.bfly.b32 %r1, %t, 5, 31, -1;", LANE ^ 5),
        ("shfl.sync.down.b32 %r1, %t, 3, 0x181f, -1;", np.where(LANE % 8 < 5, LANE + 3, LANE)),
        ("shfl.sync.up.b32 %r1, %t, 3, 0x1800, -1;", np.where(LANE % 8 >= 3, LANE - 3, LANE)),
        ("shfl.sync.idx.b32 %r1, %t, 2, 0x1c1f, -1;", LANE // 4 * 4 + 2),
        ("vote.sync.ballot.b32 %r1, !%first, -1;", 0xFFFFFFFE),
        ("redux.sync.add.u32 %r1, %t, -1;", LANE.sum()),
        ("elect.sync %r2|%p1, -1; selp.u32 %r1, 1, 0, %p1; redux.sync.add.u32 %r1, %r1, -1;", 1),
    ],
)
def test_exchanges_within_a_warp(body, want):
    np.testing.assert_array_equal(run_snippet(body, block=32), want)


def test_threads_that_part_meet_again_at_a_shuffle():
    """Each loops as often as its number, and the odd ones return from code that lies after the shuffle."""
    body = """mov.u32 %r2, 0;
    loop: setp.lt.u32 %p1, %r2, %t; @%p1 add.u32 %r2, %r2, 1; @%p1 bra loop;
    and.b32 %r3, %t, 1; setp.ne.u32 %p2, %r3, 0; @%p2 bra odd;
    join: shfl.sync.bfly.b32 %r1, %r2, 1, 31, -1; bra end;
    odd: add.u32 %r2, %r2, 100; bra join;
    end:"""
    np.testing.assert_array_equal(run_snippet(body, block=32), (LANE + LANE % 2 * 100)[LANE ^ 1])


def test_a_function_returns_to_each_threads_own_call():
    function = """.func (.param .b32 result) twice(.param .b32 x)
    { .reg .b32 a; ld.param.b32 a, [x]; add.u32 a, a, a; st.param.b32 [result], a; ret; }"""
    call = """{ .param .b32 a; .param .b32 b;
    st.param.b32 [a], %r1; call (b), twice, (a); ld.param.b32 %r1, [b]; }"""
    body = f"mov.u32 %r1, %t; setp.lt.u32 %p1, %t, 9; @%p1 bra once; {call} once: {call}"
    np.testing.assert_array_equal(
        run_snippet(body, declarations=function, block=32), LANE * np.where(LANE < 9, 2, 4)
    )


def test_stmatrix_and_ldmatrix_transpose():
    body = """shl.b32 %r2, %t, 1; mad.lo.u32 %r2, %r2, 0x10001, 0x10000; mad.lo.u32 %r3, %t, 16, %smem;
    stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r3], {%r2}; bar.warp.sync -1;
    ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r1}, [%r3];"""
    got = run_snippet(body, block=32).view(np.uint16).reshape(8, 8)
    np.testing.assert_array_equal(got, np.arange(64).reshape(8, 8).T)


def test_a_float32_atomic_flushes_subnormals_only_in_global_memory():
    body = "st.{0}.u32 [{1}], 1; red.{0}.add.f32 [{1}], 0f00000001; ld.{0}.u32 %r1, [{1}];"
    assert set(run_snippet(body.format("global", "%mine"))) == {0}
    assert set(run_snippet(body.format("shared", "%own"))) == {2}


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("tex.1d.v4.f32.s32 %r1, %r2;", "unknown instruction"),
        ("add.sat.s32 %r1, %r2, %r3;", r"unknown modifier \.sat"),
        ("mov.u32 %r1, %clock;", "unknown name %clock"),
        ("add.u32 %r1, %r2;", "too few operands"),
        ("bra nowhere;", "unknown label"),
        (".loop 3;", "unknown directive"),
    ],
)
def test_what_is_unknown_fails_even_where_no_thread_goes(body, complaint):
    with pytest.raises(ptx.Fault, match=rf"unsupported PTX: {complaint}.*line \d+ `.*{body[:3]}"):
        run_snippet(f"ret; {body}")
