"""Drops stores to local buffers that are overwritten before anything that matters reads them.

A variable that a loop sets in its first turn then owes nothing to what came before the loop.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilewright.ir import ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.ops import Buffer, If, Load, Op, Store
from tilewright.ir.rewrite import with_blocks
from tilewright.ir.steps import cone
from tilewright.passes.dependences import read_before_written


def drop_overwritten(body: tuple[Op, ...], assumptions: Assumptions) -> tuple[Op, ...]:
    stores = {op for op in ops.walk(body) if isinstance(op, Store) and op.buffer.is_local}
    # Copies can keep each other alive around a loop, so each is taken to be dead until it is shown not to be.
    doubtful = {
        store for store in stores if any(isinstance(op, Load) and op.buffer.is_local for op in _copied(store))
    }
    while True:
        kept = {op for op in ops.walk(body) if ops.has_effect(op)} - doubtful
        idle = {op for op in set(ops.walk(body)) - set(cone(kept)) if type(op) in (Load, ops.Gather)}
        needed = set(_Liveness(idle, assumptions).needed(body, set()))
        if not needed & doubtful:
            return _without(body, stores - needed)
        doubtful -= needed


def _copied(store: Store) -> list[Op]:
    """What it reads, if it computes nothing."""
    sources = cone([store])
    return [] if any(isinstance(op, ops.Apply | ops.Reduce | ops.Routine) for op in sources) else sources


def _without(block: Iterable[Op], dropped: set[Op] | set[Store]) -> tuple[Op, ...]:
    return tuple(with_blocks(op, lambda inner: _without(inner, dropped)) for op in block if op not in dropped)


class _Liveness:
    def __init__(self, ignored: set[Op], assumptions: Assumptions) -> None:
        self.ignored = ignored
        self.assumptions = assumptions

    def needed(self, block: tuple[Op, ...], live: set[Buffer]) -> Iterator[Op]:
        """`live` has the buffers whose contents matter after the block."""
        for number, op in enumerate(block):
            if isinstance(op, Store) and op.buffer.is_local:
                if op.buffer in live or op.buffer in self._exposed(block[number + 1 :], {op.buffer}):
                    yield op
            elif written := {buffer for buffer in ops.written_buffers([op]) if buffer.is_local and op.blocks}:
                after = live | self._exposed(block[number + 1 :], written)
                for inner in op.blocks:
                    yield from self.needed(
                        inner, after if isinstance(op, If) else after | self._exposed(inner, written)
                    )

    def _exposed(self, block: tuple[Op, ...], of: set[Buffer]) -> set[Buffer]:
        return read_before_written(_about(block, of, self.ignored), self.assumptions)


def _about(block: Iterable[Op], buffers: set[Buffer], ignored: set[Op]) -> tuple[Op, ...]:
    """Only the accesses to `buffers`, and the control flow around them."""
    regions = (
        with_blocks(op, lambda inner: _about(inner, buffers, ignored)) for op in block if op not in ignored
    )
    return tuple(
        op
        for op in regions
        if any(op.blocks) or isinstance(op, ops.Break | ops.Bind) or getattr(op, "buffer", None) in buffers
    )
