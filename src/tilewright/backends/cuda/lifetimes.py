"""When in a kernel each scratch buffer holds something, and how buffers share a block's shared memory."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.analysis.dependences import read_before_written
from tilewright.analysis.steps import backward_slice, is_plain_store, steps
from tilewright.backends.cuda.schedule import ACCESS_BYTES
from tilewright.ir import ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.ops import Buffer, Grid, If, Loop, Op, Space


class Lifetimes:
    """A step is known by its first op, and its moment is the place of that in the kernel."""

    def __init__(self, grid: Grid, assumptions: Assumptions) -> None:
        self.moments = {op: moment for moment, op in enumerate(ops.walk([grid]))}
        self.steps = [step for op in self.moments for block in op.blocks for step in steps(block)]
        self.in_loops = {op for loop in self.moments if isinstance(loop, Loop) for op in ops.walk(loop.body)}
        self.choices = [
            self.during(op)
            for op in self.moments
            if isinstance(op, If)
            and all(is_plain_store(step[0]) for block in op.blocks for step in steps(block))
        ]
        self.spans: dict[Buffer, range] = {}
        for step in self.steps:
            for buffer in () if step[0].blocks else ops.buffers(backward_slice(step)):
                if buffer.space is Space.SCRATCH:
                    self.extend(buffer, step[0])
        for loop in (op for op in ops.walk_upwards(grid.body) if isinstance(op, Loop)):
            carried, during = read_before_written(loop.body, assumptions), self.during(loop)
            for buffer, span in self.spans.items():
                is_inside = span[0] in during and span[-1] in during
                if overlap(span, during) and (buffer in carried or not is_inside):
                    self.extend(buffer, loop)

    def stretch(self, moment: int) -> range:
        """The moment, or all of the branch around it if that only computes element by element."""
        return next((during for during in self.choices if moment in during), range(moment, moment + 1))

    def during(self, op: Op) -> range:
        return range(self.moments[op], self.moments[op] + len(list(ops.walk([op]))))

    def extend(self, buffer: Buffer, op: Op) -> None:
        more = self.during(op)
        span = self.spans.get(buffer, more)
        self.spans[buffer] = range(min(span.start, more.start), max(span.stop, more.stop))

    def live(self, buffers: Iterable[Buffer], span: range) -> list[Buffer]:
        return [buffer for buffer in buffers if overlap(self.spans[buffer], span)]


class SharedMemory:
    def __init__(self, lifetimes: Lifetimes) -> None:
        self.lifetimes = lifetimes
        self.places: dict[Buffer, range] = {}

    @property
    def bytes(self) -> int:
        return max((place.stop for place in self.places.values()), default=0)

    def place(self, buffer: Buffer, size: int, limit: int) -> bool:
        """At the first gap among the buffers that are live with it, if that ends within `limit`."""
        size, start = max(-(-size // ACCESS_BYTES), 1) * ACCESS_BYTES, 0
        others = self.lifetimes.live(self.places, self.lifetimes.spans[buffer])
        for taken in sorted((self.places[other] for other in others), key=lambda place: place.start):
            if start + size > taken.start:
                start = max(start, taken.stop)
        if start + size <= limit:
            self.places[buffer] = range(start, start + size)
        return buffer in self.places

    def alias(self, a: Buffer, b: Buffer) -> bool:
        return a in self.places and b in self.places and overlap(self.places[a], self.places[b])


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop
