"""`wgmma` and float8 `mma` on the PTX executor. `make calibrate` holds the layouts to Triton's and CuTe's."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.hopper import DTYPES, Wgmma, exact, mma_kernel, operands_for
from support.ptx import Fault
from support.ptx.tensor_map import tensor_map

OPERAND_BYTES = 1 << 14


def laid_out(matrix, order, span, start):
    """The bytes of an operand with K for its second axis, and their descriptor."""
    lines = np.ascontiguousarray(matrix if order == "K" else matrix.T).view(np.uint8)
    lines = np.pad(lines, ((0, 0), (0, -lines.shape[1] % span)))
    # Core matrices of 8 lines of one span, in which each row of 128 bytes has its chunks in its own order.
    cores = lines.reshape(len(lines) // 8, 8, -1, span).transpose(0, 2, 1, 3)
    rows = cores.reshape(-1, 8, 16)
    chunks = np.arange(8) ^ np.arange(len(rows))[:, None] % (span // 16)
    image = np.take_along_axis(rows, chunks[..., None], axis=1).reshape(-1)
    leading, stride = 8 * span, cores[0].size
    if order == "MN" and span == 16:
        leading, stride = stride, leading
    mode = {16: 0, 128: 1, 64: 2, 32: 3}[span]
    return np.pad(
        image, (0, OPERAND_BYTES - image.size)
    ), start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62


def fragments(matrix, run):
    """Each thread holds `run` neighbours of a row, then those 8 rows down, and so on along the rows."""
    warps = matrix.reshape(len(matrix) // 16, 2, 8, -1, 4, run)
    return np.ascontiguousarray(warps.transpose(0, 2, 4, 3, 1, 5))


def multiply(matmul, c, a, b, *changes, span=128, accumulates=True, assembles=False, **options):
    """Returns the fragments of the result."""
    left, a_descriptor = laid_out(a, "MN" if matmul.a_order == "MN" else "K", span, 0)
    right, b_descriptor = laid_out(b, matmul.b_order, span, OPERAND_BYTES)
    sums, image = fragments(c, 2), np.concatenate([left, right])
    arguments = (
        sums,
        fragments(a, 4 // a.itemsize),
        image,
        image.size,
        a_descriptor,
        b_descriptor,
        int(accumulates),
    )
    kernel = matmul.module(*changes, assembles=assembles)["one_wgmma"]
    kernel(*arguments, **{"block": 128, "shared_bytes": image.size} | options)
    return sums


def check(matmul, *changes, **options):
    c, a, b = operands_for(matmul.types, 64, matmul.n, matmul.k)
    assert_array_equal(multiply(matmul, c, a, b, *changes, **options), fragments(exact(c, a, b), 2))


@pytest.mark.parametrize("a_order", ["K", "registers"])
@pytest.mark.parametrize(
    "types",
    [
        *("f32.f16.f16", "f16.f16.f16", "f32.bf16.bf16", "f32.tf32.tf32"),
        *("f32.e4m3.e4m3", "f32.e5m2.e4m3", "f16.e4m3.e5m2", "s32.s8.s8", "s32.u8.s8"),
    ],
)
def test_each_type(types, a_order):
    check(Wgmma(types, 24, a_order), assembles=True)


@pytest.mark.parametrize(
    ("a_order", "b_order"), list(itertools.product(["K", "MN", "registers"], ["K", "MN"]))
)
def test_each_order_and_swizzle(a_order, b_order):
    for span in (16, 32, 64, 128):
        check(Wgmma(n=128, a_order=a_order, b_order=b_order), span=span)


@pytest.mark.parametrize("n", [8, 256])
def test_the_narrowest_and_the_widest(n):
    check(Wgmma(n=n), span=32)


def test_the_old_sums_can_be_dropped_and_an_operand_negated():
    c, a, b = operands_for("f32.f16.f16", 64, 8, 16)
    got = multiply(Wgmma(n=8, negates_a=True), c * np.nan, a, b, accumulates=False, assembles=True)
    assert_array_equal(got, fragments(exact(0 * c, -a, b), 2))


def test_tf32_ignores_the_low_bits():
    c, a, b = operands_for("f32.tf32.tf32", 64, 8, 8)
    got = multiply(Wgmma("f32.tf32.tf32", 8), c, a * np.float32(1 + 0.9 * 2**-11), b)
    assert_array_equal(got, fragments(exact(c, a, b), 2))


@pytest.mark.parametrize(("saturates", "want"), [(True, 2**31 - 1), (False, 31 - 2**31)])
def test_integer_sums_saturate_or_wrap(saturates, want):
    c, a, b = np.full((64, 8), 2**31 - 1, np.int32), np.ones((64, 32), np.int8), np.ones((8, 32), np.int8)
    assert (multiply(Wgmma("s32.s8.s8", 8, saturates=saturates), c, a, b, assembles=True) == want).all()


@pytest.mark.parametrize("types", ["f32.e4m3.e4m3", "f32.e5m2.e5m2", "f32.e4m3.e5m2", "f16.e5m2.e4m3"])
def test_float8_mma(types):
    c, a, b = operands_for(types, 16, 8, 32)
    sums, columns = fragments(c, 2), b.reshape(8, 2, 4, 4).transpose(0, 2, 1, 3).copy()
    mma_kernel(types, 32)(sums, fragments(a, 4), columns)
    assert_array_equal(sums, fragments(exact(c, a, b), 2))


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_every_float8_value_goes_through_wgmma(name):
    a, b = np.zeros((64, 32), DTYPES[name]), np.zeros((256, 32), DTYPES[name])
    a[:, 0], b[:, 0] = 1, np.arange(256, dtype=np.uint8).view(DTYPES[name])
    got = multiply(Wgmma(f"f32.{name}.{name}", 256), np.zeros((64, 256), np.float32), a, b, span=32)
    assert_array_equal(got, fragments(np.tile(b[:, 0].astype(np.float32), (64, 1)), 2))


@pytest.mark.parametrize(("name", "want"), [("e4m3", 2**14 + 2), ("f16", 2**14 + 3)])
def test_a_sum_of_float8_products_keeps_13_bits_of_its_fraction(name, want):
    matmul = Wgmma(f"f32.{name}.{name}", 8)
    c, a = np.full((64, 8), 2**14, np.float32), np.zeros((64, matmul.k), DTYPES[name])
    a[:, :3] = 1
    assert (multiply(matmul, c, a, a[:8]) == want).all()
    sums, ones = fragments(c[:16], 2), np.ones((8, matmul.k), a.dtype)
    mma_kernel(matmul.types, matmul.k)(sums, fragments(a[:16], 4 // a.itemsize), ones)
    assert (sums == want).all()


ISSUE = "  MATMUL(d, a, a_descriptor, b_descriptor, accumulates);\n"
MOVE = 'u32 moved; asm volatile("mov.b32 %0, %1;" : "=r"(moved) : "r"(d[1]));'
WAIT = "  await_matmuls<0>();\n  pin(d), pin(a);"


def before(statement, planted):
    return statement, f"{planted}\n{statement}"


def touching(register):
    return f'asm volatile("not.b32 %0, %0;" : "+r"({register}));'


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (("  matmul_fence();\n", ""), "missing fence: no `wgmma.fence` has come"),
        (before(ISSUE, touching("d[1]")), "missing fence: another instruction"),
        (before(ISSUE, touching("a[3]")), "missing fence: another instruction"),
        (
            ("  proxy_fence();\n  __syncthreads();", "__syncthreads();"),
            "missing fence: .* `fence.proxy.async`",
        ),
        (("  proxy_fence();\n  __syncthreads();", "proxy_fence();"), "race"),
        (before(WAIT, touching("d[1]")), "in flight: a register"),
        (before(WAIT, f"{MOVE} {touching('moved')}"), "in flight: a register"),
        (before(WAIT, 'asm volatile("mov.b32 %0, 7;" : "+r"(d[1]));'), "in flight: a register"),
        (before(WAIT, touching("a[0]")), "in flight: a register"),
        (before(WAIT, f"if (threadIdx.x == 77) shared[{OPERAND_BYTES}] = 0;"), "race"),
        (("await_matmuls<0>", "await_matmuls<1>"), "in flight"),
        (("  commit_matmuls();\n", ""), "in flight"),
        ((WAIT, "return;"), "in flight: nothing has awaited"),
        (before(ISSUE, "b_descriptor += threadIdx.x == 5;"), "split warp: the warp's threads disagree"),
        (before(ISSUE, "b_descriptor += threadIdx.x / 96;"), "split warp: the warps of the warpgroup"),
        (before(ISSUE, "if (threadIdx.x >= 96) return;"), "deadlock"),
        (before(ISSUE, "b_descriptor += 2000;"), "stray access"),
        (before(ISSUE, "b_descriptor |= 1ull << 49;"), "unsupported PTX: a descriptor has a base offset"),
    ],
)
def test_a_planted_fault(change, fault):
    with pytest.raises(Fault, match=f"^{fault}"):
        check(Wgmma(n=8, a_order="registers"), change)


def test_an_accumulator_in_flight_may_be_renamed():
    check(Wgmma(n=8), (WAIT, f"{MOVE}\n{WAIT}\npin(*(u32(*)[1])&moved), d[1] = moved;"))


def test_a_warpgroup_needs_four_warps():
    with pytest.raises(Fault, match="not one of a whole warpgroup"):
        check(Wgmma(n=8), block=96)


def second_matmul(instruction):
    """It follows the first at once, and %0 to %7 are the first one's accumulators."""
    sums = ", ".join(f'"+r"(d[{r}])' for r in range(8))
    return ISSUE, f'{ISSUE}asm volatile("{instruction}" : {sums} : "l"(b_descriptor));\n'


NARROWER = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %8, %8, 1, 1, 1, 0, 0;"
FROM_SUMS = (
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1, 0;"
)


@pytest.mark.parametrize(
    ("instruction", "fault"),
    [
        (NARROWER, "matmuls of two shapes"),
        (f"wgmma.fence.sync.aligned; {FROM_SUMS}", "both an accumulator and part of A"),
    ],
)
def test_two_matmuls_that_share_registers(instruction, fault):
    with pytest.raises(Fault, match=fault):
        check(Wgmma(n=16), second_matmul(instruction))


def test_a_fence_orders_matmuls_of_two_shapes():
    c, a, b = operands_for("f32.f16.f16", 64, 16, 16)
    want = exact(c, a, b)
    want[:16, :8] = exact(want[:16, :8], b, b[:8])
    got = multiply(Wgmma(n=16), c, a, b, second_matmul(f"wgmma.fence.sync.aligned; {NARROWER}"))
    assert_array_equal(got, fragments(want, 2))


@pytest.mark.parametrize("matmul", [Wgmma("f16.bf16.bf16"), Wgmma("f32.f16.bf16"), Wgmma("s32.s8.s8", 40)])
def test_what_the_isa_lacks_does_not_load(matmul):
    with pytest.raises(Fault, match=r"^unsupported PTX"):
        matmul.module()


def run_pipeline(*changes, seed=0, assembles=False):
    c, a, b = operands_for("f32.f16.f16", 120, 64, 7 * 64 + 8)
    maps = tensor_map(a, (64, 64), swizzle=128), tensor_map(b, (32, 64), swizzle=128), tensor_map(c, (64, 64))
    kernel = Wgmma().module(*changes, assembles=assembles)["pipeline"]
    kernel(*maps, 8, memory=(a, b, c), grid=2, block=160, shared_bytes=6 * 8192 + 48, seed=seed)
    assert_array_equal(c, exact(0 * c, a, b))


def test_a_pipeline_over_a_cluster():
    for seed in range(8):
        run_pipeline(seed=seed, assembles=True)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (("((step - 1) % STAGES)", "stage"), "race|deadlock"),
        (("await_matmuls<1>", "await_matmuls<2>"), "race"),
        (("8 * threadIdx.x), 2)", "8 * threadIdx.x), 1)"), "race|deadlock"),
        (("step / STAGES % 2);", "0);"), "race|deadlock"),
        (("expect(full, 2 * TILE)", "expect(full, TILE + TILE / 2)"), "race|deadlock"),
        (("full, 3)", "full, 1)"), "deadlock"),
        (("full, 3)", "full, 7)"), "stray access"),
        (("    await_matmuls<0>();\n    pin(d);", ""), "in flight"),
        (("    proxy_fence();\n    asm", "asm"), "missing fence"),
        (("2);\n  cluster_barrier();", "2);\n  __syncthreads();"), "race|illegal instruction"),
    ],
)
def test_a_fault_planted_in_the_pipeline(change, fault):
    for seed in range(3):
        with pytest.raises(Fault, match=f"^({fault})"):
            run_pipeline(change, seed=seed)
