"""Brings the operands of products into shared memory, early where a loop allows, and multiplies them."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.backends.code import element_type, number_suffix
from tilewright.backends.cuda.barriers import Barriers, Touch
from tilewright.backends.cuda.lifetimes import SharedMemory
from tilewright.backends.cuda.products import products_in, uses_tensor_cores
from tilewright.backends.cuda.schedule import ACCESS_BYTES, SLAB, Fragments
from tilewright.backends.cuda.vectors import alignment_of
from tilewright.errors import InternalError
from tilewright.ir import ops
from tilewright.ir.index import as_expr
from tilewright.ir.ops import Buffer, Grid, Loop, Matmul, Op, Space, Store
from tilewright.ir.rewrite import bound_in
from tilewright.ir.steps import View, view_of

# The depth that the tensor cores take at once.
STEP_BYTES = 32


class Timing(enum.Enum):
    AT_PRODUCT = enum.auto()
    # It is the same in every turn.
    BEFORE_LOOP = enum.auto()
    # Into one of two slots, while the other is multiplied.
    A_TURN_AHEAD = enum.auto()


@dataclass
class Operand:
    """The axes of `view` are its side, which is the rows of `a` or the columns of `b`, and the depth."""

    name: str
    view: View
    side: int
    timing: Timing = Timing.AT_PRODUCT

    @property
    def along_depth(self) -> bool:
        """It is staged in the order that it has in memory."""
        return self.view.strides[1] == 1 or self.view.strides[0] != 1

    @property
    def depth(self) -> int:
        return _round_up(self.view.shape[1].high, STEP_BYTES // self.view.buffer.dtype.itemsize)

    @property
    def lines(self) -> tuple[int, int]:
        """Their number and pitch. An odd count of 16 bytes spreads any eight of them over all banks."""
        count, length = (self.side, self.depth) if self.along_depth else (self.depth, self.side)
        size = self.view.buffer.dtype.itemsize
        return count, (_round_up(length * size, STEP_BYTES) + ACCESS_BYTES) // size

    @property
    def piece_bytes(self) -> int:
        """What one asynchronous copy can move, or 0 if it must go element by element."""
        view = self.view
        across, along = view.strides if self.along_depth else view.strides[::-1]
        alignment = alignment_of(view.buffer, view.start, across)
        return alignment if along == 1 and alignment >= 4 else 0

    @property
    def is_asynchronous(self) -> bool:
        return bool(self.piece_bytes) and self.view.buffer.space is not Space.SCRATCH

    @property
    def buffer(self) -> Buffer:
        shape = (1 + (self.timing is Timing.A_TURN_AHEAD), *self.lines)
        return ops.local_buffer(self.name, self.view.buffer.dtype, tuple(map(as_expr, shape)), Space.SCRATCH)

    @property
    def bytes(self) -> int:
        return int(self.buffer.size_in_bytes.high)

    @property
    def touches(self) -> list[Touch]:
        return [Touch(self.view.buffer, writes=False), Touch(self.buffer, writes=True)]

    def tile(self, turn: str = "0") -> str:
        kind, (count, pitch) = element_type(self.view.buffer.dtype), self.lines
        slot = f" + ({turn}) % 2 * {count * pitch}" * (self.timing is Timing.A_TURN_AHEAD)
        facts = f"{kind}, {self.side}, {self.depth}, {pitch}, {str(self.along_depth).lower()}"
        return f"tw_staged<{facts}>{{{self.name}{slot}}}"


class ProductPrinter:
    def __init__(
        self, grid: Grid, fragments: Fragments, held: Collection[Buffer], barriers: Barriers
    ) -> None:
        self.threads = fragments.threads
        self.barriers = barriers
        self.code = barriers.code
        self.loops = {op: loop for loop in ops.walk([grid]) if isinstance(loop, Loop) for op in loop.body}
        # Each product's `a`, unless that is in registers, and `b`.
        self.operands: dict[Op, list[Operand]] = {}
        for store, op in products_in([grid]):
            a, b = view_of(op.a), view_of(op.b)
            assert a and b
            b = b._replace(shape=b.shape[::-1], strides=b.strides[::-1])
            rows = _round_up(
                a.shape[0].high, SLAB if a.shape[0].high <= fragments.height else fragments.height
            )
            self.operands[store] = [
                Operand(self.code.fresh("staged"), view, side)
                for view, side in ((a, rows), (b, _round_up(b.shape[0].high, SLAB)))
                if view.buffer not in held
            ]

    def place(self, shared: SharedMemory, limit: int) -> None:
        """An operand stays for a whole loop if that leaves room for those of any one product."""
        early: list[tuple[Operand, Op]] = []
        for store, operands in self.operands.items():
            for operand in operands if store in self.loops else ():
                operand.timing = _timing(operand, self.loops[store])
                late = (
                    sum(x.bytes for x in xs if x.timing is Timing.AT_PRODUCT) for xs in self.operands.values()
                )
                if sum(other.bytes for other, _ in early) + operand.bytes + max(late) > limit:
                    operand.timing = Timing.AT_PRODUCT
                if operand.timing is not Timing.AT_PRODUCT:
                    early.append((operand, self.loops[store]))
        rest = [
            (x, store) for store, xs in self.operands.items() for x in xs if x.timing is Timing.AT_PRODUCT
        ]
        for operand, op in (*early, *rest):
            shared.lifetimes.extend(operand.buffer, op)
            if not shared.place(operand.buffer, operand.bytes, limit):
                raise InternalError("the operands of a product do not fit in shared memory")

    def touches(self, store: Op) -> list[Touch]:
        return [touch for operand in self.operands.get(store, ()) for touch in operand.touches]

    @contextmanager
    def around(self, loop: Loop) -> Iterator[None]:
        operands = [
            x for op in loop.body for x in self.operands.get(op, ()) if x.timing is not Timing.AT_PRODUCT
        ]
        touches = [touch for operand in operands for touch in operand.touches]
        self.barriers.before(touches)
        self._stage_for_turn(operands, loop, "0")
        yield
        if operands:  # a `break` may have left copies under way
            self.code.add("tw_await_copies();")
            self.barriers.note(touches)

    def print_product(self, store: Store, op: Matmul) -> None:
        code, operands, loop = self.code, self.operands[store], self.loops.get(store)
        late = [operand for operand in operands if operand.timing is Timing.AT_PRODUCT]
        self.barriers.before(touch for operand in late for touch in operand.touches)
        for operand in late:
            self._stage(operand, "0")
        # After this, all have what the last turn sent for, and none still reads the slot that is filled next.
        code.add("tw_await_copies();")
        self.barriers.wait()
        turn = loop.tiling.name if loop else "0"
        if loop:
            self._stage_for_turn(
                [x for x in operands if x.timing is Timing.A_TURN_AHEAD], loop, f"{turn} + 1"
            )
        tiles = [operand.tile(turn) for operand in operands]
        if len(tiles) == 1:
            a = view_of(op.a)
            assert a
            tiles.insert(0, f"tw_held({a.buffer.name}, {code.index(a.shape[1])})")
        if not op.addend:
            code.add(f"tw_clear({store.buffer.name});")
        kind = "tf32" if op.tf32 else number_suffix(op.a.dtype)
        function = f"tw_multiply<{self.threads}, tw_by_{'mma' if uses_tensor_cores(op) else 'fma'}_{kind}>"
        code.add(f"{function}({store.buffer.name}, {', '.join(tiles)}, {code.index(op.shape[0])});")
        self.barriers.note(Touch(operand.buffer, writes=False) for operand in late)

    def _stage_for_turn(self, operands: list[Operand], loop: Loop, turn: str) -> None:
        if not operands:
            return
        with self.code.block(f"if ({turn} < {self.code.index(loop.tiling.count)})"):
            self.code.bind(loop.tiling.counter, "turn", turn)
            for operand in operands:
                self._stage(operand, "turn")

    def _stage(self, operand: Operand, turn: str) -> None:
        view, index = operand.view, self.code.index
        facts = f"{self.threads}, {operand.piece_bytes}, {str(operand.is_asynchronous).lower()}"
        source = [f"&{view.buffer.name}[{index(view.start)}]", *map(index, (*view.strides, *view.shape))]
        self.code.add(f"tw_stage<{facts}>({operand.tile(turn)}, {', '.join(source)});")


def _timing(operand: Operand, loop: Loop) -> Timing:
    view = operand.view
    names = {unknown.name for expr in (view.start, *view.shape, *view.strides) for unknown in expr.unknowns}
    if view.buffer in ops.written_buffers(loop.body) or names & {u.name for u in bound_in(loop.body)}:
        return Timing.AT_PRODUCT
    if loop.tiling.name not in names:
        return Timing.BEFORE_LOOP
    return Timing.A_TURN_AHEAD if operand.is_asynchronous else Timing.AT_PRODUCT


def _round_up(count: float, unit: int) -> int:
    return max(-(-int(count) // unit), 1) * unit
