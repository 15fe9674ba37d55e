"""Brings the operands of each matmul into shared memory, unless they are in registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tilewright.analysis.elements import element
from tilewright.analysis.steps import view_of
from tilewright.backends.cuda.passes.matmuls import uses_tensor_cores
from tilewright.backends.cuda.schedule import ACCESS_BYTES, SLAB, WARP, alignment_of
from tilewright.ir import maps, ops
from tilewright.ir.builder import Builder
from tilewright.ir.device import Allocate, Barrier, Kernel, SharedCopy, WaitCopies, placed, statements
from tilewright.ir.index import ONE, ZERO, as_expr
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import SCRATCH_ALIGNMENT, Buffer, Load, Matmul, Op, Space, Store, Value, View
from tilewright.ir.placement import Registers, Shared
from tilewright.ir.rewrite import with_blocks

# How much of K the tensor cores take at once.
STEP_BYTES = 32
BANKS_BYTES = 128


def copy_operands(kernel: Kernel) -> Kernel:
    names = (f"staged{number}" for number in itertools.count())

    def block(body: Iterable[Op]) -> Iterator[Op]:
        for statement in statements(body):
            if isinstance(op := statement[-1], Store) and isinstance(op.value, Matmul):
                yield _staged(op, op.value, kernel.threads, names)
            else:
                yield from [with_blocks(op, block)] if isinstance(op, ops.Loop | ops.If) else statement

    return with_blocks(kernel, block)


def arrival(copies: Sequence[SharedCopy]) -> list[Op]:
    """After these, every thread sees all that was copied."""
    return [WaitCopies(), Barrier()] if any(copy.is_asynchronous for copy in copies) else [Barrier()]


def _staged(store: Store, op: Matmul, threads: int, names: Iterator[str]) -> Allocate:
    builder, height = Builder(lambda: store.location), threads // WARP * SLAB
    rows, columns = (extent.high for extent in op.shape)
    sides = _round_up(rows, SLAB if rows <= height else height), _round_up(columns, SLAB)
    # Where each operand is read. The axes of a copy are its side, the rows of `a` or columns of `b`, and K.
    places, copies = [], []
    for operand, side, axes in zip((op.a, op.b), sides, ((0, 1), (1, 0)), strict=True):
        source = _load(operand, maps.permute(operand.shape, axes))
        if isinstance(source.buffer.placement, Registers):
            places.append((source.buffer, source.map))
            continue
        copies.append(builder.add(_copy(builder.add(source), next(names), side, uses_tensor_cores(op))))
        places.append((copies[-1].buffer, copies[-1].map.then(maps.permute(source.shape, axes))))
    builder.ops += arrival(copies)
    a, b = (builder.add(Load(*place)) for place in places)
    addend = builder.add(Load(store.buffer, store.map)) if op.addend else None
    builder.add(Store(store.buffer, store.map, builder.add(Matmul(a, b, op.of, op.tf32, addend))))
    return Allocate(tuple(copy.buffer for copy in copies), tuple(builder.ops), location=store.location)


def _load(operand: Value, view: IndexMap) -> Load:
    node = element(operand, view.index)
    assert isinstance(node.value, Load)
    return Load(node.value.buffer, IndexMap(view.shape, node.buffer_index))


def _copy(source: Load, name: str, side: int, on_tensor_cores: bool) -> SharedCopy:
    """It keeps the order that the operand has in memory."""
    view = view_of(source)
    assert view
    along_k = view.strides[1] == 1 or view.strides[0] != 1
    across, along = view.strides if along_k else view.strides[::-1]
    alignment = alignment_of(view.buffer, view.start, across)
    piece_bytes = alignment if along == 1 and alignment >= 4 else 0
    return SharedCopy(
        _buffer(name, view, side, along_k, on_tensor_cores),
        IndexMap(source.shape, (ZERO, *maps.coordinates(source.shape))),
        source,
        is_asynchronous=bool(piece_bytes) and view.buffer.space is not Space.SCRATCH,
        piece_bytes=piece_bytes,
    )


def _buffer(name: str, view: View, side: int, along_k: bool, on_tensor_cores: bool) -> Buffer:
    """Any eight lines must spread over all banks.

    What `ldmatrix` reads is swizzled if its length allows. The rest gets an odd count of 16 bytes.
    """
    dtype, size = view.buffer.dtype, view.buffer.dtype.itemsize
    k = _round_up(view.shape[1].high, STEP_BYTES // size)
    lines, length = (side, k) if along_k else (k, side)
    line = _round_up(length * size, STEP_BYTES)
    by_ldmatrix = on_tensor_cores and (along_k or size == 2)
    swizzle = min(line, BANKS_BYTES) if by_ldmatrix and 0 in (line % BANKS_BYTES, BANKS_BYTES % line) else 0
    pitch = as_expr((line if swizzle else line + ACCESS_BYTES) // size)
    strides = (lines * pitch, *((pitch, ONE) if along_k else (ONE, pitch)))
    buffer = Buffer(name, dtype, (ONE, as_expr(side), as_expr(k)), strides, Space.SCRATCH, SCRATCH_ALIGNMENT)
    return placed(buffer, Shared(buffer.size_in_bytes, swizzle=swizzle))


def _round_up(count: float, unit: int) -> int:
    return max(-(-int(count) // unit), 1) * unit
