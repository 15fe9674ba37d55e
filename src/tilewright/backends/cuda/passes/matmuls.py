"""Cuts a kernel's matmuls into ones whose sums fit in registers and whose operands fit in shared memory.

What comes out is ordinary loops and stores around those, so every size and every dtype takes the same path.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from tilewright.analysis.steps import view_of
from tilewright.backends.cuda.schedule import (
    FRAGMENT_LANES,
    MAX_FRAGMENT_COLUMNS,
    SLAB,
    TENSOR_CORE_DTYPES,
    THIN_ROWS,
    WARP,
    Fragments,
    Schedule,
    registers_for,
)
from tilewright.ir import maps, ops
from tilewright.ir.builder import Builder
from tilewright.ir.device import placed
from tilewright.ir.dtypes import DType, Kind
from tilewright.ir.index import Expr, Shape
from tilewright.ir.maps import IndexMap
from tilewright.ir.operators import OPERATORS
from tilewright.ir.ops import Buffer, Grid, Load, Matmul, Op, Order, Space, Store, Tiling, Value, View
from tilewright.ir.placement import Registers
from tilewright.ir.rewrite import with_blocks
from tilewright.passes.order_reductions import UNROLLED, order_reductions
from tilewright.passes.simplify.local import fold_branches
from tilewright.passes.windows import windowed

# Four warps, or eight where that halves what each thread holds.
FEW_THREADS, MANY_THREADS = 128, 256
# For the sums of one matmul and for all that a chain of them holds, of the 255 that a thread can have.
SUM_REGISTERS, CHAIN_REGISTERS = 128, 160
MAX_SLABS = 4
# The columns of each piece of a matmul that is too large.
PIECE_WIDTH = 64
# Operands of up to `WHOLE_BYTES` are staged at once, and deeper ones in chunks of up to `CHUNK_BYTES`.
WHOLE_BYTES, CHUNK_BYTES = 64 << 10, 32 << 10
# A matmul that is deeper than two parts is summed part by part, for accuracy.
PART_K, TENSOR_CORE_PART_K = 1 << 10, 1 << 13


def matmuls_in(body: Iterable[Op]) -> list[tuple[Store, Matmul]]:
    return [(op, op.value) for op in ops.walk(body) if isinstance(op, Store) and isinstance(op.value, Matmul)]


def uses_tensor_cores(op: Matmul) -> bool:
    return op.tf32 or op.a.dtype in TENSOR_CORE_DTYPES


def is_whole_scratch(view: View | None) -> bool:
    """Whether a matrix is all of a tile's own buffer, in that buffer's order."""
    if not view or view.buffer.space is not Space.SCRATCH or view.start != 0:
        return False
    axes = [axis for axis in zip(view.buffer.shape, view.buffer.strides, strict=True) if axis[0] != 1]
    return axes == list(zip(view.shape, view.strides, strict=True))


def subdivide(grid: Grid, schedule: Schedule, in_memory: Collection[Buffer]) -> tuple[Grid, Schedule]:
    """Afterwards each matmul fills a scratch buffer that is not one of those `in_memory`."""
    if not (matmuls := [op for _, op in matmuls_in([grid])]):
        return grid, schedule
    warps = schedule.knobs.product_warps
    fragments = Fragments(warps * WARP if warps else _threads([op for op in matmuls if not _is_thin(op)]))
    divider = _Divider(schedule, fragments, in_memory)
    grid = dataclasses.replace(grid, body=fold_branches(tuple(divider.block(grid.body))))
    if rows := frozenset(op.shape[0] for _, op in matmuls_in([grid])):
        schedule = schedule.with_fragments(Fragments(fragments.threads, rows))
    return grid, schedule


def _is_thin(op: Matmul) -> bool:
    return 1 in op.shape or (op.shape[0].high <= THIN_ROWS and not uses_tensor_cores(op))


def _registers(fragments: Fragments, shape: Shape, dtype: DType) -> float:
    if shape[0].high > MAX_SLABS * fragments.height or shape[1].high > MAX_FRAGMENT_COLUMNS:
        return float("inf")
    return registers_for(fragments.layout(*shape), dtype, FRAGMENT_LANES)


def _threads(matmuls: list[Matmul]) -> int:
    few, many = Fragments(FEW_THREADS), Fragments(MANY_THREADS)
    tall = [
        op
        for op in matmuls
        if op.shape[0].high > few.height and _registers(many, op.shape, op.dtype) <= SUM_REGISTERS
    ]
    sums = sum(_registers(few, op.shape, op.dtype) for op in tall)
    # Where there are several, one's result is likely to be held as the operand of the next.
    held = sum(_registers(few, op.a.shape, op.a.dtype) for op in tall[1:] if is_whole_scratch(view_of(op.a)))
    fits = sums + held <= (SUM_REGISTERS if len(tall) == 1 else CHAIN_REGISTERS)
    return (
        FEW_THREADS
        if fits and all(_registers(few, op.shape, op.dtype) <= SUM_REGISTERS for op in tall)
        else MANY_THREADS
    )


class _Divider:
    def __init__(self, schedule: Schedule, fragments: Fragments, in_memory: Collection[Buffer]) -> None:
        self.schedule = schedule
        self.fragments = fragments
        self.in_memory = in_memory
        self.numbers = itertools.count()
        self.builder = Builder()

    def block(self, block: Iterable[Op]) -> Iterator[Op]:
        for op in block:
            if isinstance(op, Store) and isinstance(op.value, Matmul):
                self.builder = Builder(lambda: op.location)  # noqa: B023
                if _is_thin(op.value):
                    self._as_sums(op, op.value)
                else:
                    self._in_parts(op, op.value)
                yield from self.builder.ops
            elif not isinstance(op, Matmul):
                yield with_blocks(op, self.block)

    def _as_sums(self, store: Store, op: Matmul) -> None:
        """A vector times a matrix reads each element once, as a row kernel does."""
        builder, (rows, columns), k = self.builder, op.shape, op.a.shape[1]
        streamed = view_of(op.a if columns == 1 else op.b)
        assert streamed
        along_k = streamed.strides[columns == 1] == 1
        axis, shape = (2, (rows, columns, k)) if along_k else (1, (rows, k, columns))
        at = maps.coordinates(shape)
        a, b = (
            builder.cast(windowed(builder, operand, IndexMap(shape, index)), op.dtype)
            for operand, index in ((op.a, (at[0], at[axis])), (op.b, (at[axis], at[3 - axis])))
        )
        order = Order.INTERLEAVED if along_k and k.high > UNROLLED else Order.OPEN
        sums = builder.add(ops.Reduce(builder.apply("multiply", a, b), OPERATORS["add"], (axis,), order))
        self._store(store.buffer, store.map, sums, adds=bool(op.addend))
        builder.ops = list(
            order_reductions(tuple(builder.ops), self.schedule.assumptions, self.schedule.target_info())
        )

    def _in_parts(self, store: Store, op: Matmul) -> None:
        k, adds = op.a.shape[1], bool(op.addend)
        part = TENSOR_CORE_PART_K if uses_tensor_cores(op) else PART_K
        if op.dtype.kind is Kind.FLOAT and not self.schedule.assumptions.at_most(k, 2 * part):
            if not adds:
                self._store(store.buffer, store.map, self.builder.constant(0, op.dtype))
            with self._loop(k, part) as parts:
                self._in_pieces(store, self._window(op, k=parts), adds=True)
        elif (
            is_whole_scratch(view_of(store))
            and store.buffer not in self.in_memory
            and _registers(self.fragments, op.shape, op.dtype) <= SUM_REGISTERS
        ):
            self._in_chunks(store.buffer, store.map, op, adds)
        else:
            self._in_pieces(store, op, adds)

    def _in_pieces(self, store: Store, op: Matmul, adds: bool) -> None:
        """Each piece is summed in registers of its own, and then goes to its place."""
        is_small = _registers(self.fragments, op.shape, op.dtype) <= SUM_REGISTERS // 2
        height, width = (
            (MAX_SLABS * self.fragments.height, MAX_FRAGMENT_COLUMNS)
            if is_small
            else (self.fragments.height, PIECE_WIDTH)
        )
        with self._loop(op.shape[0], height) as rows, self._loop(op.shape[1], width) as columns:
            box = _box(op.shape, rows, columns)
            sums = ops.local_buffer(f"piece{next(self.numbers)}", op.dtype, box.shape, Space.SCRATCH)
            sums = placed(sums, Registers(self.fragments.layout(*box.shape), along_lanes=True))
            self._in_chunks(sums, maps.identity(box.shape), self._window(op, rows, columns), adds=False)
            piece = self.builder.add(Load(sums, maps.identity(box.shape)))
            self._store(store.buffer, store.map.then(box), piece, adds=adds)

    def _in_chunks(self, sums: Buffer, where: IndexMap, op: Matmul, adds: bool) -> None:
        k = op.a.shape[1]
        layer = sum(max(int(extent.high), SLAB) for extent in op.shape) * op.a.dtype.itemsize
        if k.high * layer <= WHOLE_BYTES:
            self._multiply(sums, where, self._window(op), adds)
            return
        if not adds:
            self._store(sums, where, self.builder.constant(0, op.dtype))
        with self._loop(k, 1 << (CHUNK_BYTES // layer).bit_length() - 1) as chunks:
            self._multiply(sums, where, self._window(op, k=chunks), adds=True)

    def _multiply(self, sums: Buffer, where: IndexMap, op: Matmul, adds: bool) -> None:
        addend = self.builder.add(Load(sums, where)) if adds else None
        self._store(sums, where, self.builder.add(dataclasses.replace(op, addend=addend)))

    def _store(self, buffer: Buffer, where: IndexMap, value: Value, *, adds: bool = False) -> None:
        if adds:
            value = self.builder.apply("add", self.builder.add(Load(buffer, where)), value)
        self.builder.add(Store(buffer, where, value))

    def _window(
        self,
        op: Matmul,
        rows: Tiling | None = None,
        columns: Tiling | None = None,
        k: Tiling | None = None,
    ) -> Matmul:
        a = windowed(self.builder, op.a, _box(op.a.shape, rows, k))
        b = windowed(self.builder, op.b, _box(op.b.shape, k, columns))
        return dataclasses.replace(op, a=a, b=b, addend=None)

    @contextmanager
    def _loop(self, extent: Expr, tile: int) -> Iterator[Tiling | None]:
        if extent.high <= tile:
            yield None
            return
        tiling, first = Tiling(f"step{next(self.numbers)}", extent, tile), len(self.builder.ops)
        yield tiling
        body, self.builder.ops = self.builder.ops[first:], self.builder.ops[:first]
        self.builder.add(ops.Loop(tiling, tuple(body)))


def _box(shape: Shape, *tilings: Tiling | None) -> IndexMap:
    box = maps.identity(shape)
    for axis, tiling in enumerate(tilings):
        if tiling:
            box = box.then(maps.window(box.shape, axis, tiling.start, tiling.size))
    return box
