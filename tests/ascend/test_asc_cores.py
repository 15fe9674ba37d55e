"""Copies, atomics, several cores and Matmul in the asc dialect."""

import itertools

import numpy as np
import pytest
from support.asc_harness import ALL, MIX, buffer_of, errors, running
from support.asc_harness import global_tensor as gm
from support.asc_kernels import tiling_for
from support.findings import checking

from tilewright.ascend import asc

ways = pytest.mark.parametrize("way", ["native", "checked"])
host, rng, GM = asc.lib.host, np.random.default_rng(3), asc.TPosition.GM


@asc.jit
def through_ub(x, out, count, length, gap, left, right, is_pad):
    data = buffer_of(x.dtype, 96)
    asc.duplicate(data, -1, 96)
    asc.set_pad_value(-3)
    asc.pipe_barrier(ALL)
    padding = asc.DataCopyPadExtParams(x.dtype, is_pad, left, right, -2)
    asc.data_copy_pad(data, gm(x), asc.DataCopyExtParams(count, length, gap, 1), padding)
    asc.pipe_barrier(ALL)
    asc.data_copy(gm(out), data, count=96)
    asc.data_copy(gm(out + 96), data, repeat_params=asc.DataCopyParams(2, 1, 1, 0))
    asc.data_copy_pad(gm(out + 128), data, asc.DataCopyParams(2, 6, 1, 2))


@ways
@pytest.mark.parametrize(
    ("length", "left", "right", "is_pad", "filler"),
    [(5, 0, 0, True, None), (5, 2, 1, True, -2), (14, 0, 3, False, -3)],
)
def test_padded_and_strided_copies(way, length, left, right, is_pad, filler):
    x, out = np.arange(1, 65, dtype=np.int16), np.zeros(136, np.int16)
    with running(way):
        through_ub[1](x, out, 2, 2 * length, 6, left, right, is_pad)
    expected, size = np.full(96, -1), -(-(left + length + right) // 16) * 16
    for burst in range(2):
        data, start = x[burst * (length + 3) :][:length], burst * (size + 16)
        expected[start : start + size] = data[0] if filler is None else filler
        expected[start + left :][:length] = data
    assert out.tolist() == [
        *expected,
        *expected[:16],
        *expected[32:48],
        *expected[:3],
        0,
        *expected[32:35],
        0,
    ]


@ways
def test_a_padded_copy_is_exact_to_the_byte(way):
    x, out = np.full(64, 0x0102, np.int16), np.zeros(136, np.int16)
    with running(way):
        through_ub[1](x, out, 1, 5, 0, 0, 1, True)
    assert out[:2].tolist() == [0x0102] * 2 and out[2] & 0xFF == 2 and out[3] == -2


@ways
def test_atomics(way):
    @asc.jit
    def kernel(x, out):
        data = buffer_of(x.dtype, 32)
        asc.data_copy(data, gm(x + 32 * asc.get_block_idx()), 32)
        asc.pipe_barrier(ALL)
        for row in range(3):
            if row == 0:
                asc.set_atomic_add(x.dtype)
            elif row == 1:
                asc.set_atomic_max(x.dtype)
            else:
                asc.set_atomic_min(x.dtype)
            asc.data_copy(gm(out + 32 * row), data, 32)
        asc.set_atomic_none()
        asc.data_copy(gm(out + 96 + 32 * asc.get_block_idx()), data, 32)

    x, out = rng.integers(-9, 9, (40, 32), np.int8), np.zeros((43, 32), np.int8)
    with running(way):
        kernel[40](x, out)
    np.testing.assert_array_equal(out, [x.sum(0, np.int8), x.max(0), x.min(0), *x])


@ways
@pytest.mark.parametrize(
    ("kind", "cubes", "vectors"), [(MIX.AIC_ONLY, 1, 0), (MIX.MIX_AIC_1_1, 1, 1), (MIX.MIX_AIC_1_2, 1, 2)]
)
def test_core_numbers(way, kind, cubes, vectors):
    @asc.jit
    def kernel(out):
        row = gm(out + (asc.get_block_idx() + 3 * asc.ascend_is_aiv()) * 16)
        for at, number in enumerate([asc.get_block_num(), asc.get_sub_block_idx(), asc.get_task_ratio()]):
            row.set_value(at, number)

    out = np.zeros((9, 16), np.int32)
    with running(way):
        kernel[3](out, kernel_type=kind)
    expected = [[3, 0, 1]] * 3 + [[3, core % vectors, vectors] for core in range(3 * vectors)]
    assert out[:, :3].tolist() == expected + [[0, 0, 0]] * (9 - len(expected))


def send(address, value):
    gm(address).set_value(0, value)
    asc.data_cache_clean_and_invalid(gm(address), asc.CacheLine.ENTIRE_DATA_CACHE)


@ways
def test_cube_and_vector_cores_take_iterations(way, capfd):
    @asc.jit(kernel_type=MIX.MIX_AIC_1_2)
    def kernel(cube, vector, rounds):
        me, pipe = asc.get_block_idx(), asc.PipeID.PIPE_MTE3
        for _ in range(rounds):
            if asc.ascend_is_aic():
                asc.cross_core_wait_flag(0, 2, pipe)
                send(cube + 16 * me, gm(vector).get_value(32 * me) + gm(vector).get_value(32 * me + 16))
                asc.cross_core_set_flag(1, 2, asc.PipeID.PIPE_FIX)
            else:
                send(vector + 16 * me, gm(cube).get_value(me / 2 * 16) + me)
                asc.cross_core_set_flag(0, 2, pipe)
                asc.cross_core_wait_flag(1, 2, pipe)
                asc.cross_core_set_flag(2, 1, pipe)
                asc.cross_core_wait_flag(2, 1, pipe)
        asc.printf("%d", me)
        asc.printf(" ")

    cube, vector = np.zeros((50, 16), np.int32), np.zeros((100, 16), np.int32)
    with running(way):
        kernel[50](cube, vector, 3)
    assert cube[:, 0].tolist() == [7 * (4 * group + 1) for group in range(50)]
    assert capfd.readouterr().out.split()[:6] == ["0", "0", "1", "1", "2", "3"]


@ways
def test_barriers(way):
    @asc.jit(kernel_type=MIX.MIX_AIV_1_0)
    def rotate(x, flags, used):
        me, data, spare = asc.get_block_idx(), buffer_of(asc.int32, 8), buffer_of(asc.int32, 8 * 48)
        for _ in range(3):
            asc.data_copy(data, gm(x + (me + 1) % asc.get_block_num() * 8), 8)
            asc.sync_all()
            asc.data_copy(gm(x + me * 8), data, 8)
            asc.sync_all(gm(flags), spare, used)

    x = np.arange(48 * 8, dtype=np.int32)
    with running(way):
        rotate[48](x, np.zeros(48 * 8, np.int32), 0)
    np.testing.assert_array_equal(x, np.roll(np.arange(48 * 8), -24))


@pytest.mark.parametrize("interprets", [False, True])
def test_a_core_can_poll_for_a_later_one(interprets, monkeypatch):
    @asc.jit
    def chain(x):
        me = asc.get_block_idx()
        while gm(x).get_value(me + 1) == 0:
            pass
        gm(x).set_value(me, gm(x).get_value(me + 1) + 1)

    monkeypatch.setenv("TILEWRIGHT_INTERPRET", str(int(interprets)))
    x = np.array([0] * 9 + [1], np.int32)
    chain[9](x)
    assert x.tolist() == list(range(10, 0, -1))


@ways
def test_a_pipe_can_be_reset(way):
    @asc.jit
    def kernel(x, out):
        pipe, relay = asc.TPipe(), asc.TQueBind(asc.TPosition.VECIN, asc.TPosition.VECOUT, 1)
        for part in range(70):
            pipe.init_buffer(relay, 1, 150 << 10)
            tile = relay.alloc_tensor(x.dtype)
            asc.data_copy(tile, gm(x + 8 * part), 8)
            relay.enque(tile)
            tile = relay.deque(x.dtype)
            asc.data_copy(gm(out + 8 * part), tile, 8)
            relay.free_tensor(tile)
            pipe.reset()

    x, out = rng.random((2, 560), np.float32)
    with running(way):
        kernel[1](x, out)
    np.testing.assert_array_equal(out, x)


def matmul_of(a, b, c, workspace, tiling):
    types = [asc.adv.MatmulType(GM, asc.CubeFormat.ND, x.dtype, True) for x in (a, b, c)]
    product = asc.adv.Matmul(*types, matmul_config=asc.adv.MatmulConfig())
    asc.adv.register_matmul(asc.TPipe(), workspace, product)
    product.init(tiling)
    return product


@asc.jit
def ragged(a, b, c, bias, workspace, tiling, flips_a, flips_b, by_tiles):
    product, down = matmul_of(a, b, c, workspace, tiling), tiling.m.ceildiv(tiling.single_core_m)
    top, left = (
        asc.get_block_idx() % down * tiling.single_core_m,
        asc.get_block_idx() / down * tiling.single_core_n,
    )
    if asc.get_block_idx() < tiling.used_core_num:
        product.set_tensor_a(gm(a + top * (1 if flips_a else tiling.k_a)), flips_a)
        product.set_tensor_b(gm(b + left * (tiling.k_b if flips_b else 1)), flips_b)
        product.set_bias(gm(bias + left))
        product.set_tail(
            min(tiling.m - top, tiling.single_core_m), min(tiling.n - left, tiling.single_core_n)
        )
        if by_tiles:
            with product.iterate():
                product.get_tensor_c(gm(c + top * tiling.n + left))
        else:
            product.iterate_all(gm(c + top * tiling.n + left))


def small(*shape, dtype=np.float16):
    return rng.integers(-3, 4, shape).astype(dtype)


@ways
@pytest.mark.parametrize(
    ("shape", "cores", "flips_a", "flips_b", "by_tiles"),
    [
        ((270, 300, 530), 1, False, False, False),
        ((70, 50, 33), 6, True, False, True),
        ((1, 90, 7), 4, False, True, True),
        ((33, 17, 9), 4, True, True, False),
    ],
)
def test_ragged_products(way, shape, cores, flips_a, flips_b, by_tiles):
    m, n, k = shape
    a, b, bias, c = small(m, k), small(k, n), small(n, dtype=np.float32), np.zeros((m, n), np.float32)
    tiling = tiling_for(m, n, k, cores, 16, 32, has_bias=True, traverse=host.MatrixTraverse.FIRSTN)
    stored = [x.T.copy() if flips else x for x, flips in ((a, flips_a), (b, flips_b))]
    with running(way):
        ragged[3](*stored, c, bias, np.zeros(8, np.uint8), tiling, flips_a, flips_b, by_tiles)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b + bias)


@ways
def test_split_sums_and_batches(way):
    @asc.jit(matmul_cube_only=True)
    def kernel(a, b, c, workspace, tiling):
        product, half = matmul_of(a, b, c, workspace, tiling), asc.get_block_idx()
        product.set_single_shape(16, 32, 24)
        product.set_tensor_a(gm(a + 24 * half))
        product.set_tensor_b(gm(b + 24 * 32 * half))
        product.iterate_all(gm(c), 1)
        if half == 0:
            for part in range(2):
                product.set_tensor_a(gm(a + 24 * part))
                product.set_tensor_b(gm(b + 24 * 32 * part))
                with product.iterate(part > 0):
                    product.get_tensor_c(gm(c + 512), en_sequential_write=True)
            product.init(tiling)
            product.set_tensor_a(gm(a))
            product.set_tensor_b(gm(b))
            product.iterate_batch(gm(c + 1024), 4, 2, False)
            product.iterate_all(gm(c + 3072), en_sequential_write=True)

    a, b, c = (
        small(4, 16, 48, dtype=np.float32),
        small(2, 48, 32, dtype=np.float32),
        np.zeros((7, 16, 32), np.float32),
    )
    with running(way):
        kernel[2](a, b, c, np.zeros(8, np.uint8), tiling_for(16, 32, 48, 1))
    np.testing.assert_array_equal(c, [a[0] @ b[0]] * 2 + [*(a @ b.repeat(2, 0)), a[0] @ b[0]])


@ways
def test_scaled_products(way):
    @asc.jit(matmul_cube_only=True)
    def kernel(a, b, c, scales, workspace, tiling):
        if asc.ascend_is_aiv():
            return
        product = matmul_of(a, b, c, workspace, tiling)
        product.set_tensor_a(gm(a))
        product.set_tensor_b(gm(b))
        product.set_quant_vector(gm(scales))
        product.iterate_all(gm(c))
        product.set_quant_scalar(gm(scales).get_value(0))
        product.iterate(sync=False)
        for _ in range(2):
            product.get_tensor_c(gm(c + 20 * 40), sync=False)

    a, b, c = small(20, 64, dtype=np.int8), small(64, 40, dtype=np.int8), np.zeros((2, 20, 40), np.float16)
    bits = rng.random(40, np.float32).view(np.uint32)
    with running(way):
        kernel[1](
            a, b, c, bits + np.uint64(7 << 40), np.zeros(8, np.uint8), tiling_for(20, 40, 64, 1, 16, 48)
        )
    exact, factors = (a.astype(np.int32) @ b).astype(np.float32), (bits >> 13 << 13).view(np.float32)
    np.testing.assert_array_equal(c, np.array([exact * factors, exact * factors[0]], np.float16))


def test_the_tiler_keeps_its_promises():
    for m, n, k, cores in itertools.product((1, 30, 256, 1024), (16, 90, 640), (8, 4096), (1, 2, 7, 48)):
        t = tiling_for(m, n, k, cores)
        assert t.used_core_num == -(-m // t.single_core_m) * -(-n // t.single_core_n) <= cores
        assert t.single_core_k == k and t.base_m % 16 == t.base_n % 16 == 0
        assert max(t.base_m, t.base_n) <= 128 and max(t.base_m, t.base_n) * t.base_k * 2 <= 65536
        if m % 16 == n % 16 == 0:
            assert (
                m % t.single_core_m
                == n % t.single_core_n
                == t.single_core_m % t.base_m
                == t.single_core_n % t.base_n
                == 0
            )
            assert t.used_core_num % 2 == 0 or cores % 2
    fixed = tiling_for(1024, 640, 256, 2, 256, 128)
    assert (fixed.base_m, fixed.base_n, fixed.single_core_m, fixed.single_core_n) == (256, 128, 512, 640)
    tiler = host.MultiCoreMatmulTiling(host.get_ascendc_platform())
    assert tiler.get_tiling(fixed) == tiler.set_fix_split(24) == -1
    assert (
        tiler.set_shape(512, 512, 64) == tiler.set_fix_split(256, 256) == 0 and tiler.get_tiling(fixed) == -1
    )


def test_a_product_past_its_operands_is_reported_and_clipped():
    a, b, around = small(24, 16), small(16, 32), np.zeros((40, 32), np.float32)
    arguments = (
        a,
        b,
        around[:24],
        np.zeros(32, np.float32),
        np.zeros(8, np.uint8),
        tiling_for(32, 32, 16, 1, has_bias=True),
    )
    with pytest.warns(RuntimeWarning, match="tilewright check"):
        ragged[1](*arguments, False, False, False)
    np.testing.assert_array_equal(around, [*a.astype(np.float32) @ b, *np.zeros((16, 32))])
    with checking() as found:
        ragged[1](*arguments, False, False, False)
    assert [error.split(":")[0] for error in errors(found)] == ["global-out-of-bounds"] * 2


@ways
def test_a_bias_can_be_turned_off_at_run_time(way):
    @asc.jit(matmul_cube_only=True)
    def kernel(a, b, c, bias, workspace, tiling):
        product = matmul_of(a, b, c, workspace, tiling)
        product.set_tensor_a(gm(a))
        product.set_tensor_b(gm(b))
        product.set_bias(gm(bias))
        for iteration in range(2):
            product.iterate_all(gm(c + 256 * iteration))
            product.disable_bias()

    a, b, bias = (small(*shape, dtype=np.float32) for shape in ((16, 16), (16, 16), (16,)))
    c = np.zeros((2, 16, 16), np.float32)
    with running(way):
        kernel[1](a, b, c, bias, np.zeros(8, np.uint8), tiling_for(16, 16, 16, 1, has_bias=True))
    np.testing.assert_array_equal(c, [a @ b + bias, a @ b])


def test_the_tiler_keeps_to_its_buffer_space():
    tiler, tiling, sums = host.MatmulApiTiling(), asc.adv.TCubeTiling(), []
    tiler.set_shape(256, 256, 64)
    for space in (-1, 16 << 10):
        assert tiler.set_buffer_space(-1, space) == tiler.get_tiling(tiling) == 0
        sums.append(4 * tiling.base_m * tiling.base_n)
    assert sums == [64 << 10, 16 << 10]
    assert tiler.set_buffer_space(-2) == -1
    assert tiler.set_buffer_space(-1, 512) == 0 and tiler.get_tiling(tiling) == -1


def test_the_tiler_passes_on_layouts_and_a_batch_which_takes_one_core():
    tiler, tiling = host.MultiCoreMatmulTiling(), asc.adv.TCubeTiling()
    tiler.set_shape(64, 64, 16)
    assert tiler.set_batch_num(-3) == -1 and tiler.get_tiling(tiling) == 0
    assert tiling.batch_num == 0 and tiling.used_core_num > 1
    assert tiler.set_a_layout(1, 2, 3, 4, 5) == tiler.set_b_layout(6, 7, 8, 9, 10) == 0
    assert tiler.set_c_layout(11, 12, 13, 14, 15) == tiler.set_batch_num(3) == tiler.get_tiling(tiling) == 0
    sides = {"a": "b s n g d", "b": "b s n g d", "c": "b s1 n g s2"}
    names = [f"{side}_layout_info_{axis}" for side, axes in sides.items() for axis in axes.split()]
    assert [getattr(tiling, name) for name in names] == list(range(1, 16))
    assert (tiling.batch_num, tiling.used_core_num) == (3, 1)
