"""Correct asc kernels. Each flag and queue call is a statement of its own, so that tests can remove it."""

import numpy as np

from tilewright.ascend import asc

Event, Position, host = asc.HardEvent, asc.TPosition, asc.lib.host
rng = np.random.default_rng(7)


@asc.jit
def tensor_at(address):
    tensor = asc.GlobalTensor()
    tensor.set_global_buffer(address)
    return tensor


@asc.jit
def add(x, y, z, tiles, tile: asc.ConstExpr[int]):
    start = asc.get_block_idx() * tiles * tile
    xs, ys, zs = tensor_at(x + start), tensor_at(y + start), tensor_at(z + start)
    pipe = asc.TPipe()
    left, right, sums = asc.TQue(Position.VECIN, 1), asc.TQue(Position.VECIN, 1), asc.TQue(Position.VECOUT, 1)
    for queue in (left, right, sums):
        pipe.init_buffer(queue, 2, tile * x.dtype.sizeof())
    for number in range(tiles):
        a = left.alloc_tensor(x.dtype)
        b = right.alloc_tensor(x.dtype)
        asc.data_copy(a, xs[number * tile :], tile)
        asc.data_copy(b, ys[number * tile :], tile)
        left.enque(a)
        right.enque(b)
        a = left.deque(x.dtype)
        b = right.deque(x.dtype)
        c = sums.alloc_tensor(x.dtype)
        asc.add(c, a, b, tile)
        sums.enque(c)
        left.free_tensor(a)
        right.free_tensor(b)
        c = sums.deque(x.dtype)
        asc.data_copy(zs[number * tile :], c, tile)
        sums.free_tensor(c)


def try_add(kernel):
    x, y, z = rng.standard_normal((3, 2 * 3 * 64)).astype(np.float16)
    kernel[2](x, y, z, 3, 64)
    return z, x + y


@asc.jit
def gelu(x, y, tiles, tile: asc.ConstExpr[int]):
    """Double-buffered by hand, with flags."""
    start, size = asc.get_block_idx() * tiles * tile, tile * 4
    xs, ys = tensor_at(x + start), tensor_at(y + start)
    spare = asc.LocalTensor(asc.uint8, Position.VECCALC, 4 * size, size)
    for side in asc.static_range(2):
        asc.set_flag(Event.V_MTE2, side)
        asc.set_flag(Event.MTE3_V, side)
    for number in range(tiles):
        side = number % 2
        a = asc.LocalTensor(asc.float32, Position.VECIN, side * size, tile)
        b = asc.LocalTensor(asc.float32, Position.VECOUT, (2 + side) * size, tile)
        asc.wait_flag(Event.V_MTE2, side)
        asc.data_copy(a, xs[number * tile :], tile)
        asc.set_flag(Event.MTE2_V, side)
        asc.wait_flag(Event.MTE2_V, side)
        asc.wait_flag(Event.MTE3_V, side)
        asc.mul(b, a, a, tile)
        asc.mul(b, b, a, tile)
        asc.muls(b, b, 0.044715, tile)
        asc.add(b, b, a, tile)
        asc.muls(b, b, 0.7978845608, tile)
        asc.adv.tanh(b, b, tile, spare)
        asc.fused_mul_add(b, a, a, tile)
        asc.muls(b, b, 0.5, tile)
        asc.set_flag(Event.V_MTE2, side)
        asc.set_flag(Event.V_MTE3, side)
        asc.wait_flag(Event.V_MTE3, side)
        asc.data_copy(ys[number * tile :], b, tile)
        asc.set_flag(Event.MTE3_V, side)
    for side in asc.static_range(2):
        asc.wait_flag(Event.V_MTE2, side)
        asc.wait_flag(Event.MTE3_V, side)


def try_gelu(kernel):
    x, y = rng.standard_normal((2, 2 * 3 * 64), np.float32)
    kernel[2](x, y, 3, 64)
    return y, 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


@asc.jit
def layernorm(x, weight, y, rows, width, eps):
    """Rows of any width, dealt out to the cores in turn."""
    pipe, size = asc.TPipe(), width * 4
    inputs, outputs = asc.TQue(Position.VECIN, 1), asc.TQue(Position.VECOUT, 1)
    weights, work = asc.TBuf(Position.VECCALC), asc.TBuf(Position.VECCALC)
    pipe.init_buffer(inputs, 1, size)
    pipe.init_buffer(outputs, 1, size)
    pipe.init_buffer(weights, len=size)
    pipe.init_buffer(work, num=size)
    scale, spare = weights.get(asc.float32), work.get(asc.float32)
    whole_row, no_padding = asc.DataCopyExtParams(1, size), asc.DataCopyPadExtParams(asc.float32)
    asc.data_copy_pad(scale, tensor_at(weight), whole_row, no_padding)
    for row in range(asc.get_block_idx(), rows, asc.get_block_num()):
        a = inputs.alloc_tensor(asc.float32)
        asc.data_copy_pad(a, tensor_at(x + row * width), whole_row, no_padding)
        inputs.enque(a)
        a = inputs.deque(asc.float32)
        b = outputs.alloc_tensor(asc.float32)
        asc.reduce_sum(b, a, spare, width)
        asc.adds(a, a, -b.get_value(0) / width, width)
        asc.mul(b, a, a, width)
        asc.reduce_sum(b, b, spare, width)
        b.set_value(0, b.get_value(0) / width + eps)
        asc.rsqrt(b, b, 1)
        asc.muls(b, a, b.get_value(0), width)
        asc.mul(b, b, scale, width)
        inputs.free_tensor(a)
        outputs.enque(b)
        b = outputs.deque(asc.float32)
        asc.data_copy_pad(tensor_at(y + row * width), b, whole_row)
        outputs.free_tensor(b)


def try_layernorm(kernel):
    (x, y), weight = rng.standard_normal((2, 5, 75), np.float32), rng.standard_normal(75, np.float32)
    kernel[2](x, weight, y, 5, 75, 1e-5)
    return y, (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight


@asc.jit
def matmul_leaky_relu(a, b, bias, c, workspace, tiling, slope):
    pipe, tiles, operand = (
        asc.TPipe(),
        asc.TQue(Position.VECOUT, 1),
        asc.adv.MatmulType(Position.GM, asc.CubeFormat.ND, a.dtype),
    )
    result = asc.adv.MatmulType(Position.VECCALC, asc.CubeFormat.ND, c.dtype)
    product = asc.adv.Matmul(
        operand, operand, result, asc.adv.MatmulType(Position.GM, asc.CubeFormat.ND, bias.dtype)
    )
    asc.adv.register_matmul(pipe, workspace, product, tiling)
    pipe.init_buffer(tiles, 2, tiling.base_m * tiling.base_n * 4)
    parts = tiling.m.ceildiv(tiling.single_core_m)
    top, left = (
        asc.get_block_idx() % parts * tiling.single_core_m,
        asc.get_block_idx() / parts * tiling.single_core_n,
    )
    product.set_tensor_a(tensor_at(a + top * tiling.k_a))
    product.set_tensor_b(tensor_at(b + left))
    product.set_bias(tensor_at(bias + left))
    down = tiling.single_core_m // tiling.base_m
    with product.iterate() as number:
        tile = tiles.alloc_tensor(c.dtype)
        product.get_tensor_c(tile, en_sequential_write=True)
        asc.leaky_relu(tile, tile, slope, tiling.base_m * tiling.base_n)
        tiles.enque(tile)
        tile = tiles.deque(c.dtype)
        corner = (top + number % down * tiling.base_m) * tiling.n + left + number // down * tiling.base_n
        rows = asc.DataCopyParams(tiling.base_m, tiling.base_n // 8, 0, (tiling.n - tiling.base_n) // 8)
        asc.data_copy(tensor_at(c + corner), tile, rows)
        tiles.free_tensor(tile)
    product.end()


def tiling_for(m, n, k, cores, *bases, has_bias=False, traverse=host.MatrixTraverse.FIRSTM):
    tiler, tiling = host.MultiCoreMatmulTiling(host.get_ascendc_platform()), asc.adv.TCubeTiling()
    tiler.set_a_type(host.TPosition.GM, host.CubeFormat.ND, host.DataType.DT_FLOAT16, False)
    tiler.set_dim(cores)
    tiler.set_shape(m, n, k)
    tiler.set_org_shape(m, n, k)
    tiler.set_fix_split(*bases)
    tiler.set_traverse(traverse)
    tiler.enable_bias(has_bias)
    assert tiler.get_tiling(tiling) == 0
    return tiling


def try_matmul_leaky_relu(kernel):
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((64, 300), (300, 96)))
    bias, c = rng.standard_normal(96, np.float32).round(), np.zeros((64, 96), np.float32)
    tiling = tiling_for(64, 96, 300, 2, 32, 16, has_bias=True)
    kernel[tiling.used_core_num // 2](a, b, bias, c, np.zeros(64, np.uint8), tiling, 0.25)
    exact = a.astype(np.float32) @ b + bias
    return c, np.maximum(exact, exact / 4)


@asc.jit(kernel_type=asc.runtime.config.KernelType.MIX_AIV_1_0)
def normalise(x, parts, y, count: asc.ConstExpr[int]):
    """Divides by the sum of all cores' elements."""
    me, cores = asc.get_block_idx(), asc.get_block_num()
    data = asc.LocalTensor(asc.float32, Position.VECIN, 0, count)
    mine = asc.LocalTensor(asc.float32, Position.VECOUT, count * 4, 8)
    everyone = asc.LocalTensor(asc.float32, Position.VECIN, count * 4 + 32, cores * 8)
    spare = asc.LocalTensor(asc.float32, Position.VECCALC, 65536, 64)
    asc.data_copy(data, tensor_at(x + me * count), count)
    asc.duplicate(mine, 0, 8)
    asc.set_flag(Event.MTE2_V)
    asc.wait_flag(Event.MTE2_V)
    asc.reduce_sum(mine, data, spare, count)
    asc.set_flag(Event.V_MTE3)
    asc.wait_flag(Event.V_MTE3)
    asc.data_copy(tensor_at(parts + me * 8), mine, 8)
    asc.cross_core_set_flag(3, 0, asc.PipeID.PIPE_MTE3)
    asc.cross_core_wait_flag(3, 0, asc.PipeID.PIPE_MTE2)
    asc.data_copy(everyone, tensor_at(parts), cores * 8)
    asc.set_flag(Event.MTE2_V)
    asc.wait_flag(Event.MTE2_V)
    asc.reduce_sum(everyone, everyone, spare, cores * 8)
    asc.muls(data, data, 1 / everyone.get_value(0), count)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)
    asc.data_copy(tensor_at(y + me * count), data, count)


def try_normalise(kernel):
    x, y = rng.random((2, 5 * 72), np.float32) + 1
    kernel[5](x, np.zeros(40, np.float32), y, 72)
    return y * x.size, x / x.mean()


TRIALS = {
    name: globals()[f"try_{name}"] for name in ("add", "gelu", "layernorm", "matmul_leaky_relu", "normalise")
}
