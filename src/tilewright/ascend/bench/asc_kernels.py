"""Double-buffered kernels as a pyasc user writes them, on 16 cores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.ascend import asc as _asc

Function = Callable[..., Any]

asc: Any = _asc
Constant: Any = asc.ConstExpr
jit: Callable[[Function], Any] = asc.jit
CORES, TILE_BYTES = 16, 32 << 10


@jit
def _tensor(address: Any) -> Any:
    tensor = asc.GlobalTensor()
    tensor.set_global_buffer(address)
    return tensor


@jit
def _queue(position: Constant, size: Any) -> Any:
    queue = asc.TQue(position, 1)
    asc.get_tpipe_ptr().init_buffer(queue, 2, size)
    return queue


@jit
def _load(queue: Any, address: Any, count: Any) -> Any:
    tile = queue.alloc_tensor(address.dtype)
    asc.data_copy(tile, _tensor(address), count)
    queue.enque(tile)
    return queue.deque(address.dtype)


@jit
def _store(queue: Any, tile: Any, address: Any, count: Any) -> None:
    queue.enque(tile)
    tile = queue.deque(address.dtype)
    asc.data_copy(_tensor(address), tile, count)
    queue.free_tensor(tile)


@jit
def _share(total: Any) -> Any:
    """The start and the stop of this core's part, which is a multiple of 16."""
    each = total.ceildiv(16 * asc.get_block_num()) * 16
    start = asc.get_block_idx() * each
    return start, start + each if start + each < total else total


@jit
def _add(x: Any, y: Any, out: Any, total: Any, tile: Constant) -> None:
    size = tile * x.dtype.sizeof()
    left, right = _queue(asc.TPosition.VECIN, size), _queue(asc.TPosition.VECIN, size)
    sums, (first, stop) = _queue(asc.TPosition.VECOUT, size), _share(total)
    for start in range(first, stop, tile):
        count = tile if start + tile < stop else stop - start
        a, b = _load(left, x + start, count), _load(right, y + start, count)
        c = sums.alloc_tensor(x.dtype)
        asc.add(c, a, b, count)
        left.free_tensor(a)
        right.free_tensor(b)
        _store(sums, c, out + start, count)


@jit
def _softmax(x: Any, out: Any, total: Any, width: Constant, tile: Constant) -> None:
    size = tile * width * x.dtype.sizeof()
    inputs, outputs = _queue(asc.TPosition.VECIN, size), _queue(asc.TPosition.VECOUT, size)
    statistics, (first, stop) = asc.TBuf(asc.TPosition.VECCALC), _share(total)
    asc.get_tpipe_ptr().init_buffer(statistics, 64 * tile)
    sums = statistics.get(asc.float32)
    for start in range(first, stop, tile):
        rows = tile if start + tile < stop else stop - start
        a, b = _load(inputs, x + start * width, rows * width), outputs.alloc_tensor(x.dtype)
        a.set_shape_info(asc.ShapeInfo(asc.array(asc.int32, (rows, width))))
        asc.adv.softmax(b, sums, sums[8 * tile :], a, asc.adv.SoftmaxTiling())
        inputs.free_tensor(a)
        _store(outputs, b, out + start * width, rows * width)


def add(x: Any, y: Any, out: Any) -> None:
    _add[CORES](x, y, out, x.nbytes // x.itemsize, TILE_BYTES // 4 // x.itemsize)


def softmax(x: Any, out: Any) -> None:
    _softmax[CORES](x, out, len(x), x.shape[1], max(TILE_BYTES // x.itemsize // x.shape[1], 1))
