"""Turns matmuls, scans, sorts and scatters of whole tensors into grids, as a user would write them.

The elementwise work that follows a matmul is done on each tile while that is at hand.
"""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from tilewright.analysis.elements import element
from tilewright.analysis.steps import backward_slice, users_in, view_of
from tilewright.ir import maps, ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.builder import Builder
from tilewright.ir.index import ZERO, Expr, Shape, product, unravel
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Grid, Load, Matmul, Op, OpaqueOp, Read, Reindex, Scatter, Store, Tiling, Value
from tilewright.ir.remarks import Remark, Topic
from tilewright.ir.rewrite import copied, rewrite, with_blocks
from tilewright.passes.matmul.operands import block_strides, by_blocks, is_computed_in_tiles, widest_block
from tilewright.passes.memory import through_memory, to_store_for_view
from tilewright.passes.target_info import MatmulShape, TargetInfo
from tilewright.passes.windows import windowed

ELEMENTWISE = (ops.Apply, ops.Cast, ops.Bitcast, ops.Select, ops.Asserted)


def tile_opaque_ops(
    body: tuple[Op, ...], assumptions: Assumptions, target: TargetInfo, names: Iterator[str]
) -> tuple[Op, ...]:
    if not any(
        isinstance(op, OpaqueOp | Scatter | ops.Print) for block in _host_blocks(body) for op in block
    ):
        return body
    # These first, as a part of one is then a view that the next matmul can read.
    body = through_memory(body, dict(_unstored_results(body, overwriting=False)), names)
    operands = {value for operand in _viewed_operands(body, target) for value in to_store_for_view(operand)}
    body = through_memory(body, dict.fromkeys(operands, "a matmul reads it from memory"), names)
    body = through_memory(body, dict(_unstored_results(body, overwriting=True)), names)
    return rewrite(_Tiler(users_in(body), assumptions, target, names).block(body))


def _host_blocks(block: tuple[Op, ...]) -> Iterator[tuple[Op, ...]]:
    yield block
    for op in block:
        for inner in () if isinstance(op, Grid) else op.blocks:
            yield from _host_blocks(inner)


def _viewed_operands(body: tuple[Op, ...], target: TargetInfo) -> Iterator[Value]:
    for block in _host_blocks(body):
        for op in block:
            if isinstance(op, Matmul):
                yield from [op.a] if is_computed_in_tiles(op, block, target) else op.operands


def _unstored_results(body: tuple[Op, ...], *, overwriting: bool) -> Iterator[tuple[Value, str]]:
    """The end of each opaque op's epilogue, unless it goes straight to a store that its tiles can make."""
    users = users_in(body)
    for block in _host_blocks(body):
        members = set(block)
        for op in block:
            if isinstance(op, Scatter) and users[op]:
                yield op, "a scatter writes its result to memory"
            elif isinstance(op, OpaqueOp):
                end = _epilogue_end(op, users, members)
                store, *others = users[end]
                direct = isinstance(store, Store) and not others and store in members
                if not direct:
                    yield end, f"it is used outside the {noun_for(op)}'s tiles"
                elif overwriting and ops.written_buffers([store]) & ops.read_buffers(backward_slice([op])):
                    yield end, f"it overwrites what other tiles of the {noun_for(op)} read"


def _epilogue_end(opaque: OpaqueOp, users: Mapping[Op, list[Op]], block: set[Op]) -> Value:
    """The last value that all uses of the result pass through, by way of elementwise ops alone."""
    kinds = ELEMENTWISE if isinstance(opaque, Matmul) else (ops.Cast,)
    end: Value = opaque
    frontier: list[tuple[int, Op]] = [(opaque.serial, opaque)]
    while True:
        _, value = heapq.heappop(frontier)
        if value is not opaque and not (isinstance(value, kinds) and value in block):
            return end
        assert isinstance(value, Value)
        end = end if frontier else value
        for entry in {(user.serial, user) for user in users[value]} - set(frontier):
            heapq.heappush(frontier, entry)


@dataclass
class _Tiler:
    users: Mapping[Op, list[Op]]
    assumptions: Assumptions
    target: TargetInfo
    names: Iterator[str]

    def block(self, block: tuple[Op, ...]) -> Iterator[Op]:
        """Opaque ops and their epilogues are left out, and everything else stays."""
        inside: set[Op] = set()
        for op in block:
            if isinstance(op, OpaqueOp) or (isinstance(op, ELEMENTWISE) and inside.intersection(op.operands)):
                inside.add(op)
            elif isinstance(op, Scatter):
                yield self._scatter(op, *self.users[op])
            elif isinstance(op, Store) and op.value in inside:
                yield self._store(op, inside, block)
            elif isinstance(op, ops.Print):
                apart = Remark(Topic.APART, op.location, "a print is a kernel of its own")
                yield Grid((), (op,), (apart,), location=op.location)
            elif not (isinstance(op, Store) and isinstance(op.value, Scatter)):
                yield op if isinstance(op, Grid) else with_blocks(op, self.block)

    def _tile(self, builder: Builder, value: Value, window: IndexMap) -> Value:
        """A window of an operand. Elementwise work that nothing else needs comes into the tile with it."""
        own: set[Op] = set()
        for op in reversed(backward_slice([value], lambda op: isinstance(op, ELEMENTWISE))):
            users = self.users[op]
            if isinstance(op, ELEMENTWISE) and (len(users) == 1 if op is value else own.issuperset(users)):
                own.add(op)
        return windowed(builder, value, window, lambda op: op not in own) if value.shape else value

    def _store(self, store: Store, inside: set[Op], block: tuple[Op, ...]) -> Grid:
        fused = set(backward_slice([store], inside.__contains__))
        opaque_ops = sorted((op for op in fused if isinstance(op, OpaqueOp)), key=lambda op: op.serial)
        first, builder = opaque_ops[0], Builder(lambda: store.location)
        if isinstance(first, ops.Scan | ops.Sort):
            tilings, window = self._boxes(first.shape, {first.axis}, first.source.shape[first.axis].high)
            source = self._tile(builder, first.source, _with_whole(window, first.axis, first.source.shape))
            tiles: dict[Op, Value] = {first: builder.add(copied(first, lambda old: source))}
        else:
            tilings, window, tiles = self._matmuls(
                builder, [op for op in opaque_ops if isinstance(op, Matmul)]
            )

        def is_fresh(load: Read) -> bool:
            between = (op for op in block if load.serial < op.serial < store.serial)
            return load in block and store.buffer not in ops.written_buffers(between)

        def leaf(value: Value, view: IndexMap) -> Value:
            if value in tiles:
                return tiles[value]
            # What an update in place reads needs no copy, since each tile reads only what it writes.
            if isinstance(value, Load) and (value.buffer, value.map) == (store.buffer, store.map):  # noqa: SIM102
                if view == window and is_fresh(value):
                    return builder.add(Load(value.buffer, value.map.then(view), value.guarded))
            return self._tile(builder, value, view)

        result = windowed(builder, store.value, window, lambda op: op in tiles or op not in fused, leaf)
        builder.add(Store(store.buffer, store.map.then(window), result))
        return _grid(tilings, builder, first)

    def _matmuls(
        self, builder: Builder, matmuls: list[Matmul]
    ) -> tuple[list[Tiling], IndexMap, dict[Op, Value]]:
        """Batch axes along which only `a` varies count as rows, so that `b` is read once for all of them."""
        shape, first = matmuls[0].shape, matmuls[0]
        split = len(shape) - 2
        while split and all(_joins_rows(op, split - 1) for op in matmuls):
            split -= 1
        batch, row_axes = shape[:split], shape[split:-1]
        strides = b.strides[-2:] if (b := view_of(first.b)) else block_strides(first.b)
        sizes = (product(batch), product(row_axes), shape[-1], first.a.shape[-1])
        height, width = self.target.matmul_tile(MatmulShape(first.a.dtype, *sizes, strides), self.assumptions)
        if not all(view_of(op.b) for op in matmuls):
            width = min(width, widest_block(self.target))
        planes = [Tiling(next(self.names), extent, 1) for extent in batch]
        rows, columns = Tiling(next(self.names), sizes[1], height), Tiling(next(self.names), sizes[2], width)
        plane = tuple(tiling.start for tiling in planes)

        def by_rows(extent: Expr, start: Expr) -> IndexMap:
            row, column = maps.coordinates((rows.size, extent))
            return IndexMap(
                (rows.size, extent), (*plane, *unravel(rows.start + row, row_axes), start + column)
            )

        tiles: dict[Op, Value] = {}
        for op in matmuls:
            depth, of_b = op.a.shape[-1], (*plane, *[ZERO] * (len(row_axes) - 1))
            if not view_of(op.b):
                tiles[op] = by_blocks(builder, op, by_rows, of_b, columns, self.target, self.names)
                continue
            along, column = maps.coordinates((depth, columns.size))
            index = (*of_b, along, columns.start + column)
            a = builder.reindex(op.a, by_rows(depth, ZERO))
            b_tile = builder.reindex(op.b, IndexMap((depth, columns.size), index))
            tiles[op] = builder.add(dataclasses.replace(op, a=a, b=b_tile))
        return [*planes, rows, columns], by_rows(columns.size, columns.start), tiles

    def _scatter(self, op: Scatter, store: Op | None = None) -> Grid:
        """Without atomics, one tile has all the elements that can meet, which keeps their order."""
        at = maps.coordinates(op.shape)
        plain = {axis for entry in op.map.index for axis in entry.axes}
        indexed = {axis for axis, entry in enumerate(at) if entry.atom not in plain}
        tilings, window = self._boxes(op.shape, set() if self.target.scatters_atomically else indexed, 1)
        builder = Builder(lambda: op.location)
        tile = copied(op, lambda value: self._tile(builder, value, window))
        tile = dataclasses.replace(tile, map=op.map.then(window), shared=self.target.scatters_atomically)
        builder.add(tile)
        if isinstance(store, Store):
            builder.add(Store(store.buffer, store.map.then(window), tile))
        return _grid(tilings, builder, op)

    def _boxes(self, shape: Shape, whole: set[int], length: float) -> tuple[list[Tiling], IndexMap]:
        """Tiles that span the `whole` axes, which hold `length` elements, and as much else as suits."""
        budget = max(self.target.elementwise_tile // length, 1) if length < 1 << 62 else 1
        if whole and max(whole) < len(shape) - 1:
            budget = self.target.column_tile
        tilings: dict[int, Tiling] = {}
        for axis in reversed([axis for axis in range(len(shape)) if axis not in whole]):
            tilings[axis] = Tiling(next(self.names), shape[axis], int(min(budget, max(shape[axis].high, 1))))
            budget //= tilings[axis].tile
        sizes = tuple(tilings[axis].size if axis in tilings else extent for axis, extent in enumerate(shape))
        starts = (tilings[axis].start if axis in tilings else ZERO for axis in range(len(shape)))
        index = tuple(start + at for start, at in zip(starts, maps.coordinates(sizes), strict=True))
        return list(tilings.values())[::-1], IndexMap(sizes, index)


def _with_whole(window: IndexMap, axis: int, source: Shape) -> IndexMap:
    """The same window on a tensor that is longer along an axis that it spans."""
    shape = (*window.shape[:axis], source[axis], *window.shape[axis + 1 :])
    return IndexMap(shape, (*window.index[:axis], maps.coordinates(shape)[axis], *window.index[axis + 1 :]))


def _joins_rows(op: Matmul, axis: int) -> bool:
    a, at = op.a.shape, maps.coordinates(op.b.shape)
    is_shared = b.strides[axis] == 0 if (b := view_of(op.b)) else at[axis].atom not in element(op.b, at).axes
    joined = (*a[:axis], product(a[axis:-1]), a[-1])
    return is_shared and bool(view_of(Reindex(op.a, maps.reshape(a, joined))))


def _grid(tilings: Iterable[Tiling], builder: Builder, origin: Op) -> Grid:
    apart = Remark(Topic.APART, origin.location, f"a {noun_for(origin)} has tiles of its own shape")
    return Grid(
        tuple(t for t in tilings if t.count != 1), tuple(builder.ops), (apart,), location=origin.location
    )


def noun_for(opaque: Op) -> str:
    return "matmul" if isinstance(opaque, Matmul) else type(opaque).__name__.lower()
