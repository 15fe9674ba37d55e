"""Brings the operands of each matmul into shared memory, unless they are in registers."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from tilewright.analysis.elements import element
from tilewright.analysis.views import view_of
from tilewright.backends.cuda.fragments import Fragments
from tilewright.backends.cuda.passes.matmuls import matmuls_in
from tilewright.backends.cuda.passes.operand_layouts import OperandLayout, operand_layouts, uses_warpgroups
from tilewright.backends.cuda.schedule import access_alignment
from tilewright.ir import maps, ops
from tilewright.ir.builder import Builder
from tilewright.ir.device import (
    Allocate,
    Barrier,
    Kernel,
    ProxyFence,
    SharedCopy,
    TransposingCopy,
    WaitCopies,
    WarpgroupMatmul,
    statements,
)
from tilewright.ir.index import ZERO
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Load, Matmul, Op, Space, Store, Value
from tilewright.ir.placement import Registers
from tilewright.ir.rewrite import rewrite, with_blocks


def copy_operands(kernel: Kernel, fragments: Fragments | None) -> Kernel:
    names = (f"staged{number}" for number in itertools.count())

    def block(body: Iterable[Op]) -> Iterator[Op]:
        for statement in statements(body):
            if isinstance(op := statement[-1], Store) and isinstance(op.value, Matmul):
                assert fragments
                yield from rewrite([_staged(op, op.value, fragments, names)])  # made anew, in order
            else:
                yield from [with_blocks(op, block)] if isinstance(op, ops.Loop | ops.If) else statement

    return with_blocks(kernel, block)


def arrival(copies: Sequence[SharedCopy], users: Iterable[Op], latest: int | None = None) -> list[Op]:
    """The waits and the barrier after which every thread sees all copies, or all but the `latest` groups."""
    waits = [WaitCopies(latest)] if any(copy.is_asynchronous for copy in copies) else []
    fences = [ProxyFence()] if any(isinstance(op, WarpgroupMatmul) for op in ops.walk(users)) else []
    return [*waits, *fences, Barrier()]


def matmul_regions(block: Iterable[Op], around: tuple[Op, ...] = ()) -> Iterator[tuple[Op, ...]]:
    """For each region that has a matmul and its copies: the loops and branches around it, and then itself."""
    for op in block:
        if isinstance(op, Allocate) and matmuls_in(op.body[-1:]):
            yield (*around, op)
        if isinstance(op, ops.Loop | ops.If):
            for inner in op.blocks:
                yield from matmul_regions(inner, (*around, op))


def copies_of(region: Op) -> list[SharedCopy]:
    return [op for op in region.blocks[0] if isinstance(op, SharedCopy)]


def with_only(region: Op, copies: Sequence[SharedCopy]) -> list[Op]:
    """A matmul's region with only these copies, once its others have moved."""
    *_, users = statements(region.blocks[0])
    if not copies:
        return users
    body = (*(op for copy in copies for op in (copy.value, copy)), *arrival(copies, users), *users)
    return [Allocate(tuple(copy.buffer for copy in copies), body, location=region.location)]


def bytes_of(body: Iterable[Op]) -> int:
    """The shared memory that all copies in `body` fill."""
    return sum(int(op.buffer.size_in_bytes.high) for op in ops.walk(body) if isinstance(op, SharedCopy))


def contents(copy: SharedCopy) -> Hashable:
    """A key for what a copy holds.

    Copies with equal keys can share a buffer while their source is unchanged.
    """
    source = copy.value
    assert isinstance(source, Load)
    return source.buffer, source.map, replace(copy.buffer, name="")


def _staged(store: Store, op: Matmul, fragments: Fragments, names: Iterator[str]) -> Allocate:
    """A matmul with the copies of its operands."""
    copying, transposing, multiplying = (Builder(lambda: store.location) for _ in range(3))
    operands = []
    for operand, layout, axes in zip(
        (op.a, op.b), operand_layouts(op, fragments), ((0, 1), (1, 0)), strict=True
    ):
        # Its axes are the side and K.
        source = _load(operand, maps.permute(operand.shape, axes))
        if not isinstance(source.buffer.placement, Registers):
            source = _copied(copying, source, next(names), layout)
            if layout.transposed:
                buffer = layout.transposed.buffer(next(names), source.shape[1].high)
                transposing.add(
                    TransposingCopy(buffer, _slot(source), transposing.add(source), is_asynchronous=False)
                )
                source = Load(buffer, _slot(source))
        operands.append(multiplying.add(_load(source, maps.permute(source.shape, axes))))
    addend = multiplying.add(Load(store.buffer, store.map)) if op.addend else None
    matmul = multiplying.add(Matmul(operands[0], operands[1], op.of, op.tf32, addend))
    multiplying.add(
        (WarpgroupMatmul if uses_warpgroups(op, fragments) else Store)(store.buffer, store.map, matmul)
    )

    def region(builder: Builder, users: Sequence[Op]) -> Allocate:
        copies = [op for op in builder.ops if isinstance(op, SharedCopy)]
        body = (*builder.ops, *arrival(copies, users), *users)
        return Allocate(tuple(copy.buffer for copy in copies), body, location=store.location)

    return region(copying, [region(transposing, multiplying.ops)] if transposing.ops else multiplying.ops)


def _load(operand: Value, view: IndexMap) -> Load:
    node = element(operand, view.index)
    assert isinstance(node.value, Load)
    return Load(node.value.buffer, IndexMap(view.shape, node.buffer_index))


def _copied(builder: Builder, source: Load, name: str, layout: OperandLayout) -> Load:
    """The same elements in a copy."""
    view = view_of(source)
    assert view
    order = (0, 1) if layout.along_k else (1, 0)
    across, along = (view.strides[axis] for axis in order)
    alignment = access_alignment(view.buffer, view.start, across)
    piece_bytes = alignment if along == 1 and alignment >= 4 else 0
    buffer = layout.buffer(name, source.shape[1].high)
    lines = builder.add(_load(source, maps.permute(source.shape, order)))
    is_asynchronous = bool(piece_bytes) and view.buffer.space is not Space.SCRATCH
    builder.add(
        SharedCopy(buffer, _slot(lines), lines, is_asynchronous=is_asynchronous, piece_bytes=piece_bytes)
    )
    return Load(buffer, _slot(lines).then(maps.permute(lines.shape, order)))


def _slot(value: Value) -> IndexMap:
    return IndexMap(value.shape, (ZERO, *maps.coordinates(value.shape)))
