"""Software pipelining: starts the copies of a matmul's operands some iterations early, or before the loop."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.steps import view_of
from tilewright.backends.cuda.passes.matmuls import MANY_THREADS, matmuls_in
from tilewright.backends.cuda.passes.operands import arrival
from tilewright.backends.cuda.passes.shared_memory import shared_limit
from tilewright.backends.cuda.schedule import Schedule
from tilewright.backends.vectors import bounds_of
from tilewright.ir import ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.builder import Builder
from tilewright.ir.device import (
    Allocate,
    Barrier,
    CommitCopies,
    Kernel,
    Pipeline,
    Prologue,
    SharedCopy,
    WaitCopies,
    placed,
    statements,
)
from tilewright.ir.index import ZERO, Expr, as_expr
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Buffer, If, Load, Loop, Op, Tiling
from tilewright.ir.placement import Shared
from tilewright.ir.rewrite import bound_in, rewrite, substituted, with_blocks

# More would only take shared memory from a second block.
MAX_STAGES = 4


class Timing(enum.Enum):
    AT_MATMUL = enum.auto()
    # It is the same in every iteration.
    BEFORE_LOOP = enum.auto()
    # Into one of several slots, while another is multiplied.
    ITERATIONS_AHEAD = enum.auto()


@dataclass(eq=False)
class _Operand:
    copy: SharedCopy
    # The innermost loop around it.
    loop: Loop | None
    timing: Timing = Timing.AT_MATMUL
    slots: int = 1

    @property
    def bytes(self) -> int:
        return self.slots * int(self.copy.buffer.size_in_bytes.high)

    @property
    def buffer(self) -> Buffer:
        buffer = self.copy.buffer
        assert isinstance(buffer.placement, Shared)
        where = replace(buffer.placement, size=as_expr(self.bytes))
        return placed(replace(buffer, shape=(as_expr(self.slots), *buffer.shape[1:])), where)


def pipeline_copies(kernel: Kernel, schedule: Schedule) -> Kernel:
    pipeliner = _Pipeliner(kernel, schedule)
    return with_blocks(kernel, pipeliner.block) if pipeliner.early() else kernel


class _Pipeliner:
    """An operand stays for a whole loop if that leaves enough shared memory for those of any one matmul."""

    def __init__(self, kernel: Kernel, schedule: Schedule) -> None:
        # By the region that has them and their matmul.
        self.operands = dict(_operands(kernel.body, None))
        self.numbers = itertools.count()
        limit = shared_limit(kernel, schedule.chip)
        for region, operands in self.operands.items():
            for operand in operands:
                operand.timing = _timing(operand, region, schedule.assumptions)
                operand.slots = 2 if operand.timing is Timing.ITERATIONS_AHEAD else 1
                if self._bytes() > limit:
                    operand.timing, operand.slots = Timing.AT_MATMUL, 1
        # By default, as many stages as let two blocks share a multiprocessor, if their registers do.
        wanted, is_alone = schedule.knobs.stages, kernel.threads == MANY_THREADS
        budget = limit if wanted or is_alone else min(limit, schedule.chip.shared_bytes_of_two)
        for loop in dict.fromkeys(operand.loop for operand in self.early() if operand.loop):
            for stages in range(int(min(wanted or MAX_STAGES, loop.tiling.count.high)), 1, -1):
                for operand in self._of_loop(loop, Timing.ITERATIONS_AHEAD):
                    operand.slots = stages
                if self._bytes() <= budget:
                    break

    def early(self) -> list[_Operand]:
        return [
            x for operands in self.operands.values() for x in operands if x.timing is not Timing.AT_MATMUL
        ]

    def _of_loop(self, loop: Loop, timing: Timing) -> list[_Operand]:
        return [operand for operand in self.early() if operand.loop is loop and operand.timing is timing]

    def _bytes(self) -> int:
        late = (sum(x.bytes for x in xs if x.timing is Timing.AT_MATMUL) for xs in self.operands.values())
        return sum(operand.bytes for operand in self.early()) + max(late)

    def block(self, body: Iterable[Op]) -> Iterator[Op]:
        for statement in statements(body):
            if (op := statement[-1]) in self.operands:
                yield from self._matmul(op)
            elif isinstance(op, Loop) and any(operand.loop is op for operand in self.early()):
                yield self._loop(op)
            elif isinstance(op, Loop | If):
                yield with_blocks(op, self.block)
            else:
                yield from statement if op.blocks else rewrite(statement)

    def _loop(self, loop: Loop) -> Allocate:
        """Each iteration's copies are one group, and the first group also has the loop-invariant ones."""
        fixed, ahead = self._of_loop(loop, Timing.BEFORE_LOOP), self._of_loop(loop, Timing.ITERATIONS_AHEAD)
        body = _copies(fixed, loop, ZERO, ZERO)
        if not ahead:
            body += [*arrival([operand.copy for operand in fixed]), with_blocks(loop, self.block)]
        else:
            stages, counter = ahead[0].slots, loop.tiling.counter.expr
            first = Tiling(f"first{next(self.numbers)}", as_expr(stages - 1), 1)
            body.append(Prologue(first, (*_copies(ahead, loop, first.start, first.start), CommitCopies())))
            # Then all have this iteration's operands, and none still reads the slot that is filled next.
            top: list[Op] = [WaitCopies(stages - 2), Barrier()]
            top += _copies(ahead, loop, counter + stages - 1, (counter + stages - 1) % stages)
            steps = (*top, CommitCopies(), *self.block(loop.body))
            # A `break` may leave some copies under way.
            body += [Pipeline(loop.tiling, steps, stages=stages, location=loop.location), WaitCopies()]
        buffers = tuple(operand.buffer for operand in self.early() if operand.loop is loop)
        return Allocate(buffers, tuple(body), location=loop.location)

    def _matmul(self, region: Op) -> Sequence[Op]:
        operands, loop = self.operands[region], self.operands[region][0].loop
        late = [operand.copy for operand in operands if operand.timing is Timing.AT_MATMUL]
        if not loop or len(late) == len(operands):
            return [region]
        ahead = [operand for operand in operands if operand.timing is Timing.ITERATIONS_AHEAD]
        slot = loop.tiling.counter.expr % ahead[0].slots if ahead else ZERO
        *_, matmul = statements(region.blocks[0])
        if not late:
            return _in_slot(matmul, ahead, slot)
        body = [*(op for copy in late for op in (copy.value, copy)), *arrival(late), *matmul]
        buffers = tuple(copy.buffer for copy in late)
        return [Allocate(buffers, _in_slot(body, ahead, slot), location=region.location)]


def _operands(block: Iterable[Op], loop: Loop | None) -> Iterator[tuple[Op, list[_Operand]]]:
    for op in block:
        if isinstance(op, Allocate) and matmuls_in(op.body[-1:]):
            yield op, [_Operand(copy, loop) for copy in op.body if isinstance(copy, SharedCopy)]
        for inner in op.blocks if isinstance(op, Loop | If) else ():
            yield from _operands(inner, op if isinstance(op, Loop) else loop)


def _timing(operand: _Operand, region: Op, assumptions: Assumptions) -> Timing:
    view, loop = view_of(operand.copy.value), operand.loop
    assert view
    names = {unknown.name for expr in (view.start, *view.shape, *view.strides) for unknown in expr.unknowns}
    if (
        not loop
        or view.buffer in ops.written_buffers(loop.body)
        or names & {u.name for u in bound_in(loop.body)}
    ):
        return Timing.AT_MATMUL
    # A branch may be all that keeps it in range.
    if region not in loop.body and not _is_in_range(operand.copy.value, assumptions):
        return Timing.AT_MATMUL
    if loop.tiling.name not in names:
        return Timing.BEFORE_LOOP
    return Timing.ITERATIONS_AHEAD if operand.copy.is_asynchronous else Timing.AT_MATMUL


def _is_in_range(load: Op, assumptions: Assumptions) -> bool:
    assert isinstance(load, Load)
    return all(assumptions.at_most(0, bound.slack) for bound in bounds_of(load.buffer, load.map.index))


def _copies(operands: Sequence[_Operand], loop: Loop, iteration: Expr, slot: Expr) -> list[Op]:
    """Those of one iteration, if the loop has it."""
    copies = [op for operand in operands for op in (operand.copy.value, operand.copy)]
    body = _in_slot(substituted(copies, {loop.tiling.name: iteration}), operands, slot)
    exists = iteration < loop.tiling.count
    return [If(exists, body)] if operands and not exists.is_proved else list(body)


def _in_slot(body: Iterable[Op], operands: Sequence[_Operand], slot: Expr) -> tuple[Op, ...]:
    buffers = {operand.copy.buffer: operand.buffer for operand in operands}

    def rule(builder: Builder, op: Op) -> Op:
        if isinstance(op, Load | SharedCopy) and op.buffer in buffers:
            op = replace(op, buffer=buffers[op.buffer], map=IndexMap(op.map.shape, (slot, *op.map.index[1:])))
        return builder.add(op)

    return rewrite(body, rule)
