"""Cuts a kernel's matmuls into ones whose sums fit in registers and whose operands fit in shared memory.

What comes out is ordinary loops and stores around those, so every size and every dtype takes the same path.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from tilewright.analysis.views import view_of
from tilewright.backends.cuda.fragments import SLAB, STEP_BYTES, Fragments
from tilewright.backends.cuda.passes.arrangements import (
    FEW_THREADS,
    MAX_SLABS,
    arrangements,
    registers_of_sums,
    sums_fit,
)
from tilewright.backends.cuda.passes.epilogues import Epilogue, epilogue_of
from tilewright.backends.cuda.passes.operand_layouts import staged_bytes, uses_tensor_cores
from tilewright.backends.cuda.schedule import THIN_ROWS, Schedule
from tilewright.ir import maps, ops
from tilewright.ir.builder import Builder
from tilewright.ir.device import placed
from tilewright.ir.dtypes import Kind
from tilewright.ir.index import Expr, Shape
from tilewright.ir.maps import IndexMap
from tilewright.ir.operators import OPERATORS
from tilewright.ir.ops import Buffer, Grid, Load, Matmul, Op, Order, Space, Store, Tiling, Value, View
from tilewright.ir.placement import Registers
from tilewright.ir.rewrite import with_blocks
from tilewright.ir.rounding import floor_power_of_two
from tilewright.passes.order_reductions import UNROLLED, order_reductions
from tilewright.passes.simplify.local import fold_branches
from tilewright.passes.windows import windowed

# A warp's columns of each piece of a matmul that is too large.
PIECE_WIDTH = 64
# Sums of no more registers than this are one piece.
SMALL_SUMS = 64
# Operands of up to `WHOLE_BYTES` are staged at once, and larger ones in chunks of up to `CHUNK_BYTES`.
WHOLE_BYTES, CHUNK_BYTES = 64 << 10, 32 << 10
# What they leave of a block's shared memory, for transposed tiles and for reductions.
SPARE_BYTES = 24 << 10
# A matmul whose K is longer than two parts is summed part by part, for accuracy.
PART_K, TENSOR_CORE_PART_K = 1 << 10, 1 << 13


def matmuls_in(body: Iterable[Op]) -> list[tuple[Store, Matmul]]:
    return [(op, op.value) for op in ops.walk(body) if isinstance(op, Store) and isinstance(op.value, Matmul)]


def is_whole_scratch(view: View | None) -> bool:
    """Whether a matrix is all of a tile's own buffer, in that buffer's order."""
    if not view or view.buffer.space is not Space.SCRATCH or view.start != 0:
        return False
    axes = [axis for axis in zip(view.buffer.shape, view.buffer.strides, strict=True) if axis[0] != 1]
    return axes == list(zip(view.shape, view.strides, strict=True))


def arrangements_for(grid: Grid, schedule: Schedule) -> list[Fragments]:
    matmuls = [op for _, op in matmuls_in([grid]) if not _is_thin(op)]
    held = [op for op in matmuls if is_whole_scratch(view_of(op.a))]
    return arrangements(matmuls, held, schedule) if matmuls else [Fragments(FEW_THREADS)]


def subdivide(
    grid: Grid, schedule: Schedule, fragments: Fragments, in_memory: Collection[Buffer]
) -> tuple[Grid, Schedule]:
    """Afterwards each matmul fills a scratch buffer that is not one of those `in_memory`."""
    if not matmuls_in([grid]):
        return grid, schedule
    divider = _Divider(grid, schedule, fragments, in_memory)
    grid = dataclasses.replace(grid, body=fold_branches(tuple(divider.block(grid.body))))
    if rows := frozenset(op.shape[0] for _, op in matmuls_in([grid])):
        schedule = schedule.with_fragments(dataclasses.replace(fragments, rows=rows))
    return grid, schedule


def _is_thin(op: Matmul) -> bool:
    return 1 in op.shape or (op.shape[0].high <= THIN_ROWS and not uses_tensor_cores(op))


class _Divider:
    def __init__(
        self, grid: Grid, schedule: Schedule, fragments: Fragments, in_memory: Collection[Buffer]
    ) -> None:
        self.schedule = schedule
        self.fragments = fragments
        self.in_memory = in_memory
        self.reads = Counter(buffer for op in ops.walk(grid.body) for buffer in ops.reads_of(op))
        self.numbers = itertools.count()
        self.builder = Builder()

    def block(self, block: tuple[Op, ...]) -> Iterator[Op]:
        # What stands for each op that is replaced.
        replaced: dict[Op, list[Op]] = {}
        for number, op in enumerate(block):
            if isinstance(op, Store) and isinstance(matmul := op.value, Matmul):
                self.builder = Builder(lambda: op.location)  # noqa: B023
                if _is_thin(matmul):
                    self._as_sums(op, matmul)
                elif epilogue := self._epilogue(op, matmul, block[number + 1 :]):
                    for box, piece in self._pieces(matmul):
                        epilogue.add_piece(self.builder, box, piece)
                    replaced |= {value: [] for value in epilogue.values} | {epilogue.write: self.builder.ops}
                    continue
                else:
                    self._in_parts(op, matmul)
                yield from self.builder.ops
            elif op in replaced:
                yield from replaced[op]
            elif not isinstance(op, Matmul):
                yield with_blocks(op, self.block)

    def _epilogue(self, store: Store, op: Matmul, later: tuple[Op, ...]) -> Epilogue | None:
        """The write that can follow each piece, so that sums which do not fit in registers need no memory."""
        if op.addend or self._part_length(op) or self._is_held(store, op):
            return None
        return epilogue_of(store, later, self.reads) if is_whole_scratch(view_of(store)) else None

    def _is_held(self, store: Store, op: Matmul) -> bool:
        is_free = is_whole_scratch(view_of(store)) and store.buffer not in self.in_memory
        return is_free and sums_fit(self.fragments, op)

    def _part_length(self, op: Matmul) -> int | None:
        part = TENSOR_CORE_PART_K if uses_tensor_cores(op) else PART_K
        is_deep = op.dtype.kind is Kind.FLOAT and not self.schedule.assumptions.at_most(
            op.a.shape[1], 2 * part
        )
        return part if is_deep else None

    def _as_sums(self, store: Store, op: Matmul) -> None:
        """A vector times a matrix reads each element once, as a row kernel does."""
        builder, (rows, columns), k = self.builder, op.shape, op.a.shape[1]
        streamed = view_of(op.a if columns == 1 else op.b)
        assert streamed
        along_k = streamed.strides[1 if columns == 1 else 0] == 1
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
        adds = bool(op.addend)
        if part := self._part_length(op):
            if not adds:
                self._store(store.buffer, store.map, self.builder.constant(0, op.dtype))
            with self._loop(op.a.shape[1], part) as parts:
                self._in_pieces(store, self._window(op, k=parts), adds=True)
        elif self._is_held(store, op):
            self._in_chunks(store.buffer, store.map, op, adds)
        else:
            self._in_pieces(store, op, adds)

    def _in_pieces(self, store: Store, op: Matmul, adds: bool) -> None:
        for box, piece in self._pieces(op):
            self._store(store.buffer, store.map.then(box), piece, adds=adds)

    def _pieces(self, op: Matmul) -> Iterator[tuple[IndexMap, Value]]:
        """Opens the loops over pieces that are summed in registers, and yields one box with its sums."""
        fragments = self.fragments
        is_small = registers_of_sums(fragments, op.shape, op.dtype) <= SMALL_SUMS
        height, width = (
            (MAX_SLABS * fragments.height, fragments.max_columns)
            if is_small
            else (fragments.height, fragments.across * PIECE_WIDTH)
        )
        with self._loop(op.shape[0], height) as rows, self._loop(op.shape[1], width) as columns:
            box = _box(op.shape, rows, columns)
            sums = ops.local_buffer(f"piece{next(self.numbers)}", op.dtype, box.shape, Space.SCRATCH)
            sums = placed(sums, Registers(fragments.layout(*box.shape), along_lanes=True))
            self._in_chunks(sums, maps.identity(box.shape), self._window(op, rows, columns), adds=False)
            yield box, self.builder.add(Load(sums, maps.identity(box.shape)))

    def _in_chunks(self, sums: Buffer, where: IndexMap, op: Matmul, adds: bool) -> None:
        k = op.a.shape[1]
        layer = sum(max(int(extent.high), SLAB) for extent in op.shape) * op.a.dtype.itemsize
        room = self.schedule.chip.shared_bytes - SPARE_BYTES
        if k.high * layer <= WHOLE_BYTES and staged_bytes(op, self.fragments, k.high) <= room:
            self._multiply(sums, where, self._window(op), adds)
            return
        if not adds:
            self._store(sums, where, self.builder.constant(0, op.dtype))
        chunk, step = floor_power_of_two(CHUNK_BYTES // layer), STEP_BYTES // op.a.dtype.itemsize
        while chunk > step and staged_bytes(op, self.fragments, chunk) > room:
            chunk //= 2
        with self._loop(k, max(chunk, step)) as chunks:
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
