"""Kernels in Gluon, the level below Triton, for what Triton would not choose by itself."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import cluster, mbarrier, tma


@gluon.jit
def _places(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows, columns = (
        gl.arange(0, ROWS, gl.SliceLayout(1, layout)),
        gl.arange(0, COLUMNS, gl.SliceLayout(0, layout)),
    )
    return rows[:, None] * COLUMNS + columns[None, :]


@gluon.jit
def laid_out_matmul(
    a, b, c, N: gl.constexpr, K: gl.constexpr,
    SWIZZLE: gl.constexpr, A_ORDER: gl.constexpr, B_ORDER: gl.constexpr,
):  # fmt: skip
    """An order is "K" or "MN", for the axis that is contiguous in shared memory, or "registers"."""
    dtype: gl.constexpr = a.dtype.element_ty
    bits: gl.constexpr = dtype.primitive_bitwidth
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    fragments: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 256 // bits])
    if A_ORDER == "registers":
        left = gl.load(a + _places(64, K, gl.DotOperandLayout(0, fragments, 32 // bits)))
    else:
        a_layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, bits, transposed=A_ORDER == "MN")
        left = gl.allocate_shared_memory(dtype, [64, K], a_layout, gl.load(a + _places(64, K, blocked)))
    b_layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, bits, transposed=B_ORDER == "K")
    right = gl.allocate_shared_memory(dtype, [K, N], b_layout, gl.load(b + _places(K, N, blocked)))
    hopper.fence_async_shared()
    total = hopper.warpgroup_mma(left, right, gl.zeros([64, N], c.dtype.element_ty, fragments), use_acc=False)
    gl.store(c + _places(64, N, fragments), total)


@gluon.jit
def _produce(a, b, lefts, rights, full, empty, steps):
    for step in range(steps):
        slot = step % 2
        mbarrier.wait(empty.index(slot), (step // 2 + 1) % 2)
        mbarrier.expect(full.index(slot), a.block_type.nbytes + b.block_type.nbytes)
        tma.async_load(a, [0, step * a.block_shape[1]], full.index(slot), lefts.index(slot))
        tma.async_load(b, [step * a.block_shape[1], 0], full.index(slot), rights.index(slot))


@gluon.jit
def _consume(c, lefts, rights, full, empty, steps):
    M: gl.constexpr = lefts.shape[1]
    N: gl.constexpr = rights.shape[2]
    fragments: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, N, 16])
    total = gl.zeros([M, N], gl.float32, fragments)
    for step in range(steps):
        slot = step % 2
        mbarrier.wait(full.index(slot), step // 2 % 2)
        total = hopper.warpgroup_mma(lefts.index(slot), rights.index(slot), total)
        mbarrier.arrive(empty.index(slot))
    gl.store(c + _places(M, N, fragments), total)


@gluon.jit
def specialised_matmul(a, b, c, steps):
    """One warp copies into two slots, and the others multiply."""
    lefts = gl.allocate_shared_memory(a.dtype, [2, a.block_shape[0], a.block_shape[1]], a.layout)
    rights = gl.allocate_shared_memory(b.dtype, [2, b.block_shape[0], b.block_shape[1]], b.layout)
    full, empty = mbarrier.allocate_mbarrier(2), mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), 1)
    gl.warp_specialize(
        [
            (_consume, (c, lefts, rights, full, empty, steps)),
            (_produce, (a, b, lefts, rights, full, empty, steps)),
        ],
        [1],
        [24],
    )


@gluon.jit
def multicast_matmul(a, b, c):
    """Each block of the cluster has its own rows of `a`, and all get `b` from one copy."""
    M: gl.constexpr = a.block_shape[0]
    N: gl.constexpr = b.block_shape[1]
    fragments: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16], a.layout.cga_layout)
    left = gl.allocate_shared_memory(a.dtype, a.block_shape, a.layout)
    right = gl.allocate_shared_memory(b.dtype, b.block_shape, b.layout)
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    mbarrier.expect(full, a.block_type.nbytes // gl.num_ctas() + b.block_type.nbytes)
    tma.async_load(a, [0, 0], full, left)
    tma.async_load(b, [0, 0], full, right, multicast=True)
    mbarrier.wait(full, 0)
    total = hopper.warpgroup_mma(left, right, gl.zeros([M, N], gl.float32, fragments))
    gl.store(c + _places(M, N, fragments), total)
    cluster.barrier()


@gluon.jit
def transpose_across_blocks(x, out, N: gl.constexpr):
    """Each of two blocks has half of the rows, and sends each element to the block that has its column."""
    by_rows: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0], [[1, 0]])
    by_columns: gl.constexpr = gl.BlockedLayout([4, 1], [4, 8], [1, 4], [0, 1], [[0, 1]])
    tile = gl.allocate_shared_memory(gl.int32, [N, N], gl.SwizzledSharedLayout(1, 1, 1, [1, 0], [[0, 1]]))
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    mbarrier.expect(full, 2 * N * N)
    cluster.barrier()
    hopper.async_store(tile, gl.load(x + _places(N, N, by_rows)), full)
    mbarrier.wait(full, 0)
    gl.store(out + _places(N, N, by_rows), tile.load(by_columns).T)
    cluster.barrier()
