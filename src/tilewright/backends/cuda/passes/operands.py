"""Brings the operands of matmuls into shared memory, early where a loop allows, and multiplies them."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.analysis.elements import element
from tilewright.analysis.steps import view_of
from tilewright.backends.code import element_type, number_suffix
from tilewright.backends.cuda.lifetimes import SharedMemory
from tilewright.backends.cuda.passes.barriers import Barriers, Touch
from tilewright.backends.cuda.passes.matmuls import MANY_THREADS, matmuls_in, uses_tensor_cores
from tilewright.backends.cuda.schedule import ACCESS_BYTES, SLAB, Schedule
from tilewright.backends.cuda.vectors import alignment_of
from tilewright.backends.vectors import bounds_of
from tilewright.errors import InternalError
from tilewright.ir import maps, ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import as_expr
from tilewright.ir.ops import Buffer, Grid, Loop, Matmul, Op, Read, Space, Store, Value, View
from tilewright.ir.rewrite import bound_in

# How much of K the tensor cores take at once.
STEP_BYTES = 32
BANKS_BYTES = 128
# More would only take room from a second block.
MAX_STAGES = 4


class Timing(enum.Enum):
    AT_MATMUL = enum.auto()
    # It is the same in every iteration.
    BEFORE_LOOP = enum.auto()
    # Into one of several slots, while another is multiplied.
    ITERATIONS_AHEAD = enum.auto()


@dataclass
class Operand:
    """The axes of `view` are its side, which is the rows of `a` or the columns of `b`, and K."""

    name: str
    view: View
    side: int
    on_tensor_cores: bool
    timing: Timing = Timing.AT_MATMUL
    slots: int = 1

    @property
    def along_k(self) -> bool:
        """It is staged in the order that it has in memory."""
        return self.view.strides[1] == 1 or self.view.strides[0] != 1

    @property
    def k(self) -> int:
        return _round_up(self.view.shape[1].high, STEP_BYTES // self.view.buffer.dtype.itemsize)

    @property
    def lines(self) -> tuple[int, int]:
        """Their number and pitch. Any eight lines must spread over all banks.

        What `ldmatrix` reads is swizzled if its length allows. The rest gets an odd count of 16 bytes.
        """
        count, length = (self.side, self.k) if self.along_k else (self.k, self.side)
        size = self.view.buffer.dtype.itemsize
        line = _round_up(length * size, STEP_BYTES)
        by_ldmatrix = self.on_tensor_cores and (self.along_k or size == 2)
        is_swizzled = by_ldmatrix and (line % BANKS_BYTES == 0 or BANKS_BYTES % line == 0)
        return count, (line + ACCESS_BYTES * (not is_swizzled)) // size

    @property
    def piece_bytes(self) -> int:
        """What one asynchronous copy can move, or 0 if it must go element by element."""
        view = self.view
        across, along = view.strides if self.along_k else view.strides[::-1]
        alignment = alignment_of(view.buffer, view.start, across)
        return alignment if along == 1 and alignment >= 4 else 0

    @property
    def is_asynchronous(self) -> bool:
        return bool(self.piece_bytes) and self.view.buffer.space is not Space.SCRATCH

    @property
    def buffer(self) -> Buffer:
        shape = (self.slots, *self.lines)
        return ops.local_buffer(self.name, self.view.buffer.dtype, tuple(map(as_expr, shape)), Space.SCRATCH)

    @property
    def bytes(self) -> int:
        return int(self.buffer.size_in_bytes.high)

    @property
    def touches(self) -> list[Touch]:
        return [Touch(self.view.buffer, writes=False), Touch(self.buffer, writes=True)]

    def tile(self, slot: str) -> str:
        kind, pitch = element_type(self.view.buffer.dtype), self.lines[1]
        facts = f"{kind}, {self.side}, {self.k}, {pitch}, {str(self.along_k).lower()}"
        return f"tw_staged<{facts}>{{{self.name}, {slot if self.slots > 1 else 0}}}"


class MatmulPrinter:
    def __init__(self, grid: Grid, schedule: Schedule, held: Collection[Buffer], barriers: Barriers) -> None:
        self.schedule = schedule
        self.barriers = barriers
        self.code = barriers.code
        self.loops = dict(_innermost_loops(grid.body, None))
        # For each loop with operands that are copied ahead, their number of slots.
        self.stages: dict[Loop, int] = {}
        # The variable that has the slot of the current iteration.
        self.slots: dict[Loop | None, str] = {}
        # Each matmul's `a`, unless that is in registers, and `b`.
        self.operands: dict[Store, list[Operand]] = {}
        self.threads = schedule.fragments.threads if schedule.fragments else 0
        for store, op in matmuls_in([grid]):
            a, b, fragments = view_of(op.a), view_of(op.b), schedule.fragments
            assert a and b and fragments
            b = b._replace(shape=b.shape[::-1], strides=b.strides[::-1])
            rows = _round_up(
                a.shape[0].high, SLAB if a.shape[0].high <= fragments.height else fragments.height
            )
            self.operands[store] = [
                Operand(self.code.fresh("staged"), view, side, uses_tensor_cores(op))
                for view, side in ((a, rows), (b, _round_up(b.shape[0].high, SLAB)))
                if view.buffer not in held
            ]

    def place(self, shared: SharedMemory, limit: int) -> None:
        """An operand stays for a whole loop if that leaves room for those of any one matmul."""
        for store, operands in self.operands.items():
            for operand in operands if store in self.loops else ():
                operand.timing = _timing(operand, store, self.loops[store], self.schedule.assumptions)
                operand.slots = 1 + (operand.timing is Timing.ITERATIONS_AHEAD)
                if self._bytes() > limit:
                    operand.timing, operand.slots = Timing.AT_MATMUL, 1
        for loop in dict.fromkeys(self.loops.values()):
            self._deepen(loop, limit)
        placed = [(x, store) for store, xs in self.operands.items() for x in xs]
        for operand, store in sorted(placed, key=lambda pair: pair[0].timing is Timing.AT_MATMUL):
            shared.lifetimes.extend(
                operand.buffer, store if operand.timing is Timing.AT_MATMUL else self.loops[store]
            )
            if not shared.place(operand.buffer, operand.bytes, limit):
                raise InternalError("the operands of a matmul do not fit in shared memory")

    def _deepen(self, loop: Loop, limit: int) -> None:
        """By default as far as leaves room for two blocks on a multiprocessor."""
        if not (ahead := self._of_loop(loop, Timing.ITERATIONS_AHEAD)):
            return
        wanted = self.schedule.knobs.stages
        is_alone = self.threads == MANY_THREADS  # by its registers
        budget = limit if wanted or is_alone else min(limit, self.schedule.chip.shared_bytes_of_two)
        for stages in range(int(max(min(wanted or MAX_STAGES, loop.tiling.count.high), 2)), 1, -1):
            self.stages[loop] = stages
            for operand in ahead:
                operand.slots = stages
            if self._bytes() <= budget:
                break

    def _bytes(self) -> int:
        early = sum(x.bytes for xs in self.operands.values() for x in xs if x.timing is not Timing.AT_MATMUL)
        late = (sum(x.bytes for x in xs if x.timing is Timing.AT_MATMUL) for xs in self.operands.values())
        return early + max(late)

    def _of_loop(self, loop: Loop, timing: Timing) -> list[Operand]:
        own = (x for store, xs in self.operands.items() if self.loops.get(store) is loop for x in xs)
        return [operand for operand in own if operand.timing is timing]

    def touches(self, store: Op) -> list[Touch]:
        operands = self.operands.get(store, ()) if isinstance(store, Store) else ()
        return [touch for operand in operands for touch in operand.touches]

    @contextmanager
    def around(self, loop: Loop) -> Iterator[None]:
        """Each iteration's copies are one batch, and the first batch also has the loop-invariant ones."""
        fixed, ahead = self._of_loop(loop, Timing.BEFORE_LOOP), self._of_loop(loop, Timing.ITERATIONS_AHEAD)
        touches = [touch for operand in (*fixed, *ahead) for touch in operand.touches]
        self.barriers.before(touches)
        self._stage_for_iteration(fixed, loop, "0", "0")
        if ahead:
            last = self.stages[loop] - 1
            self.code.add(f"uint32_t {(slot := self.code.fresh('slot'))} = {last};")
            self.slots[loop] = slot
            with self.code.block("TW_NO_UNROLL", f"for (uint32_t first = 0; first < {last}; first++)"):
                self._stage_for_iteration(ahead, loop, "first", "first")
                self.code.add("tw_commit_group();")
        elif fixed:
            self._await(fixed)
        yield
        self.code.add(*["tw_wait_copies();"] * bool(ahead))  # a `break` may have left some under way
        self.barriers.note(touches)

    def begin_iteration(self, loop: Loop) -> None:
        if stages := self.stages.get(loop):
            # Now all have this iteration's operands, and none still reads the slot that is filled next.
            self.code.add(f"tw_wait_groups<{stages - 2}>();")
            self.barriers.wait()
            ahead = self._of_loop(loop, Timing.ITERATIONS_AHEAD)
            slot = self.slots[loop]
            self._stage_for_iteration(ahead, loop, f"{loop.tiling.name} + {stages - 1}", slot)
            self.code.add("tw_commit_group();", f"{slot} = {slot} == {stages - 1} ? 0 : {slot} + 1;")

    def print_matmul(self, store: Store, op: Matmul) -> None:
        code, operands, loop = self.code, self.operands[store], self.loops.get(store)
        if late := [operand for operand in operands if operand.timing is Timing.AT_MATMUL]:
            self.barriers.before(touch for operand in late for touch in operand.touches)
            for operand in late:
                self._stage(operand, "0")
            self._await(late)
        tiles = [operand.tile(self.slots.get(loop, "0")) for operand in operands]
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

    def _await(self, operands: list[Operand]) -> None:
        self.code.add(*["tw_wait_copies();"] * any(operand.is_asynchronous for operand in operands))
        self.barriers.wait()

    def _stage_for_iteration(self, operands: list[Operand], loop: Loop, iteration: str, slot: str) -> None:
        if not operands:
            return
        with self.code.block(f"if ({iteration} < {self.code.index(loop.tiling.count)})"):
            self.code.bind(loop.tiling.counter, "iteration", iteration)
            for operand in operands:
                self._stage(operand, slot)

    def _stage(self, operand: Operand, slot: str) -> None:
        view, index = operand.view, self.code.index
        facts = f"{self.threads}, {operand.piece_bytes}, {str(operand.is_asynchronous).lower()}"
        source = [f"&{view.buffer.name}[{index(view.start)}]", *map(index, (*view.strides, *view.shape))]
        self.code.add(f"tw_stage<{facts}>({operand.tile(slot)}, {', '.join(source)});")


def _innermost_loops(block: Iterable[Op], loop: Loop | None) -> Iterator[tuple[Op, Loop]]:
    for op in block:
        if loop:
            yield op, loop
        for inner in op.blocks:
            yield from _innermost_loops(inner, op if isinstance(op, Loop) else loop)


def _timing(operand: Operand, store: Store, loop: Loop, assumptions: Assumptions) -> Timing:
    view = operand.view
    names = {unknown.name for expr in (view.start, *view.shape, *view.strides) for unknown in expr.unknowns}
    if view.buffer in ops.written_buffers(loop.body) or names & {u.name for u in bound_in(loop.body)}:
        return Timing.AT_MATMUL
    # A branch may be all that keeps it in range.
    if store not in loop.body and not all(_is_in_range(x, assumptions) for x in store.value.operands[:2]):
        return Timing.AT_MATMUL
    if loop.tiling.name not in names:
        return Timing.BEFORE_LOOP
    return Timing.ITERATIONS_AHEAD if operand.is_asynchronous else Timing.AT_MATMUL


def _is_in_range(operand: Value, assumptions: Assumptions) -> bool:
    node = element(operand, maps.coordinates(operand.shape))
    assert isinstance(node.value, Read)
    return all(
        assumptions.at_most(0, condition.slack)
        for condition in bounds_of(node.value.buffer, node.buffer_index)
    )


def _round_up(count: float, unit: int) -> int:
    return max(-(-int(count) // unit), 1) * unit
