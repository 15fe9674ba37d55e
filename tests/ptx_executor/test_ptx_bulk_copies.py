"""Bulk copies, tensor maps and asynchronous stores on the PTX executor."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import hopper
from support.ptx import Fault
from support.ptx.tensor_map import tensor_map

SHARED_BYTES = 1 << 14


def kernel(name, *changes):
    return hopper.module("hopper_copies.cu", "", *changes, assembles=not changes)[name]


def numbered(*shape, dtype=np.int32):
    return np.arange(1, 1 + np.prod(shape)).astype(dtype).reshape(shape)


def copy(name, array, image, corner=(0, 0), *changes, offset=1024, box=None, **options):
    """Between a box of the array, and `image` as shared memory holds it."""
    described = tensor_map(array, box or image.shape, **options)
    arguments = described, *reversed(corner), image, image.nbytes, offset
    kernel(name, *changes)(*arguments, memory=[array], shared_bytes=SHARED_BYTES)
    return image


def swizzled(tile, span, first_row=0):
    """Each row of 128 bytes has its chunks of 16 in its own order."""
    rows = tile.reshape(-1).view(np.uint8).reshape(-1, 8, 16)
    chunks = np.arange(8) ^ (first_row + np.arange(len(rows)))[:, None] % max(span // 16, 1)
    return (
        np.take_along_axis(rows, chunks[..., None], axis=1).reshape(-1).view(tile.dtype).reshape(tile.shape)
    )


@pytest.mark.parametrize("span", [0, 32, 64, 128])
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64])
def test_a_box_is_swizzled_both_ways(dtype, span):
    width = (span or 48) // np.dtype(dtype).itemsize
    x, out = numbered(20, 3 * width, dtype=dtype), np.zeros((20, 3 * width), dtype)
    image = copy("load", x, np.zeros((16, width), dtype), (3, width), swizzle=span)
    assert_array_equal(image, swizzled(x[3:19, width : 2 * width].copy(), span))
    copy("store", out, image, (4, 0), swizzle=span)
    assert_array_equal(out, np.pad(x[3:19, width : 2 * width], ((4, 0), (0, 2 * width))))


def test_the_swizzle_follows_the_address():
    x = numbered(8, 32)
    assert_array_equal(copy("load", x, 0 * x, swizzle=128, offset=3 * 128), swizzled(x, 128, first_row=3))


@pytest.mark.parametrize("corner", [(-2, -4), (3, 4), (9, 0), (0, -16)])
@pytest.mark.parametrize("fill", [0, np.nan])
def test_a_load_fills_what_is_beyond_the_edges(corner, fill):
    x = numbered(5, 12, dtype=np.float32)[:, :10]
    image = copy("load", x, np.ones((4, 8), np.float32), corner, fills_with_nan=fill != 0)
    assert_array_equal(image, np.pad(x, 16, constant_values=fill)[16 + corner[0] :, 16 + corner[1] :][:4, :8])


def test_a_store_stops_at_the_edges():
    memory, image = np.zeros((8, 12), np.int32), numbered(4, 8)
    copy("store", memory[:5, :10], image, (3, 4))
    assert_array_equal(memory, np.pad(image[:2, :6], ((3, 3), (4, 2))))


def test_a_box_can_skip_rows():
    x = numbered(9, 4)
    assert_array_equal(copy("load", x, np.zeros((3, 4), np.int32), (1, 0), box=(7, 4), steps=(3, 1)), x[1::3])


def test_a_box_of_five_axes():
    x, image = numbered(3, 3, 3, 3, 8), np.zeros((2, 1, 2, 2, 4), np.int32)
    changes = (
        ("2d.shared::cluster.global.tile", "5d.shared::cluster.global.tile"),
        ("%3}], [%4];", "%3, 0, 2, 1}], [%4];"),
    )
    assert_array_equal(copy("load", x, image, (1, 4), *changes), x[1:, 2:, :2, 1:, 4:])


def test_a_store_shows_in_global_memory_only_after_a_full_wait():
    rows, seen = np.zeros((3, 32), np.int32), np.ones((2, 3), np.int32)
    kernel("store_rows")(rows, seen, shared_bytes=256)
    assert seen.tolist() == [[0, 0, 0], [1, 2, 0]]
    assert (rows == [[1], [2], [3]]).all()


def relay(*changes, size=64, seed=0):
    x, sums = numbered(16, dtype=np.float32), np.ones(16, np.float32)
    kernel("relay", *changes)(x, sums, size, grid=2, shared_bytes=16 + 2 * size, seed=seed)
    assert_array_equal(sums, 1 + 2 * x)


def test_bytes_are_multicast_passed_between_blocks_and_added():
    for seed in range(8):
        relay(seed=seed)


def exchange(*changes, seed=0):
    out, senders = np.zeros((64, 2), np.int32), np.arange(64) ^ 33
    kernel("exchange", *changes)(out, grid=2, shared_bytes=8 + 32 * 8, seed=seed)
    assert_array_equal(out.T, [senders, ~senders])


def test_threads_store_into_the_other_block():
    for seed in range(8):
        exchange(seed=seed)


def fails(fault):
    return pytest.raises(Fault, match=f"^({fault})")


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("load", ("  await_phase(address_of(0), 0);", ""), "race: .* nothing has awaited"),
        ("load", ("await_phase(address_of(0), 0)", "await_phase(address_of(0), 1)"), "race"),
        ("load", ("  await_phase(address_of(0), 0);", "return;"), "in flight"),
        ("load", ("  start_expecting(bytes);", "start_expecting(bytes + 16);"), "deadlock"),
        ("load", ("  start_expecting(bytes);", "start_expecting(bytes - 16);"), "deadlock"),
        ("load", ("  start_expecting(bytes);", ""), "illegal instruction: there is no initialised mbarrier"),
        (
            "load",
            ("  start_expecting(bytes);", "start_expecting(bytes), shared[1024] = 0, __syncthreads();"),
            "missing fence",
        ),
        (
            "load",
            ("const __grid_constant__ TensorMap", "const TensorMap"),
            "stray access: a tensor map must be",
        ),
        (
            "load",
            ("offset), map,", "offset), *(TensorMap *)((u64)image + 63 & -64),"),
            "illegal instruction: there is no tensor map",
        ),
        ("load", (".2d.shared::cluster.global.tile", ".3d.shared::cluster.global.tile"), "unsupported PTX"),
        ("store", ("  proxy_fence();\n  __syncthreads();", "__syncthreads();"), "missing fence"),
        ("store", ("  proxy_fence();\n  __syncthreads();", "proxy_fence();"), "race"),
        ("store", ("commit_stores(), await_sources<0>();", "commit_stores();"), "in flight"),
        ("store", ("commit_stores(), await_sources<0>();", "await_sources<0>();"), "in flight"),
    ],
)
def test_a_planted_fault(name, change, fault):
    with fails(fault):
        copy(name, numbered(8, 8), numbered(8, 8), (0, 0), change)


@pytest.mark.parametrize(
    ("name", "options", "fault"),
    [
        ("load", {"offset": 64}, "misaligned access"),
        ("load", {"corner": (0, 1)}, "misaligned access: the box does not start"),
        ("load", {"offset": SHARED_BYTES - 128}, "stray access"),
        ("store", {"corner": (-1, 0)}, "illegal instruction: the box of a store starts before"),
    ],
)
def test_a_box_in_the_wrong_place(name, options, fault):
    with fails(fault):
        copy(name, numbered(8, 8), numbered(8, 8), **options)


def test_a_map_of_another_rank_or_of_freed_memory():
    x, image = numbered(2, 8, 8), numbered(8, 8)
    with fails("illegal instruction: the tensor map has the rank 3"):
        copy("load", x, image, box=(1, 8, 8))
    with fails("stray access"):
        kernel("load")(tensor_map(x[0], (8, 8)), 0, 0, image, image.nbytes, 128, shared_bytes=SHARED_BYTES)


def test_a_source_is_overwritten_too_soon():
    with fails("race: a write"):
        kernel("store_rows", ("await_sources<1>", "await_sources<2>"))(
            numbered(3, 32), numbered(6), shared_bytes=256
        )


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (("  await_phase(arrived, 0);", "cluster_barrier();"), "race: .* nothing has awaited"),
        (("(32 * 8);", "(32 * 4);"), "race"),
        (("(32 * 8);", "(32 * 9);"), "deadlock"),
        (("(32 * 8);\n  cluster_barrier();", "(32 * 8);"), "race|illegal instruction"),
        (("in_block(arrived, other)", "arrived"), "illegal instruction: the mbarrier is not in the block"),
    ],
)
def test_a_fault_planted_in_the_exchange(change, fault):
    for seed in range(4):
        with fails(fault):
            exchange(change, seed=seed)


def test_faults_of_plain_copies():
    with fails("misaligned access: 24 bytes"):
        relay(size=24)
    with fails("stray access"):
        relay(size=80)
    with fails("illegal instruction: the mbarrier is not in the block"):
        relay(("in_block(second, other)", "second"))
    with fails("in flight: a block has exited|stray access: .* has exited"):
        for seed in range(8):
            relay(("  cluster_barrier();  //", "//"), seed=seed)


@pytest.mark.parametrize(
    ("array", "box", "options", "reason"),
    [
        (numbered(4, 12)[:, 1:], (4, 4), {}, "aligned to 16 bytes"),
        (numbered(4, 6), (4, 4), {}, "a stride must be a multiple of 16"),
        (numbered(1, 1, 1, 1, 1, 4), (1, 1, 1, 1, 1, 4), {}, "rank"),
        (numbered(4, 4)[:0], (4, 4), {}, "a size must be"),
        (numbered(4, 4), (257, 4), {}, "a side of the box"),
        (numbered(4, 4), (0, 4), {}, "a side of the box"),
        (numbered(4, 4), (4, 2), {}, "multiple of 16 bytes"),
        (numbered(4, 4), (4, 4), {"steps": (9, 1)}, "element stride"),
        (numbered(4, 4), (4, 16), {"swizzle": 32}, "must fit the swizzle"),
        (numbered(4, 4), (4, 4), {"swizzle": 32}, "not modelled"),
        (numbered(4, 4), (4, 4), {"fills_with_nan": True}, "only floats"),
    ],
)
def test_a_map_beyond_the_documented_limits(array, box, options, reason):
    with pytest.raises(ValueError, match=reason):
        tensor_map(array, box, **options)
