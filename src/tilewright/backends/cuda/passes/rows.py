"""A row that is too long for registers waits in shared memory, as much of it as fits, to be read again."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.analysis.elements import Element
from tilewright.backends.code import Code, element_type
from tilewright.backends.cuda.knobs import CACHED_ROW_BYTES
from tilewright.backends.cuda.schedule import ACCESS_BYTES
from tilewright.backends.loop_nests import LoopNest
from tilewright.backends.vectors import bounds_of
from tilewright.ir import ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import ZERO, Expr, as_expr, axes_of, minimum, offset
from tilewright.ir.ops import Buffer, Load, Scatter, Space, Store


@dataclass
class CachedRow:
    """`length` elements of `source` from `start`."""

    source: Buffer
    start: Expr
    length: Expr
    scratch: Buffer
    # Of the scratch, once it has been placed.
    bytes: int = 0
    is_whole: bool = False

    @property
    def wanted_bytes(self) -> Expr:
        """The copy is of aligned pieces, so an unaligned row takes one more."""
        return self.length * self.source.dtype.itemsize + ACCESS_BYTES

    @property
    def capacity(self) -> int:
        return (self.bytes - ACCESS_BYTES) // self.source.dtype.itemsize

    def start_copy(self, code: Code, threads: int) -> None:
        count = self.length if self.is_whole else minimum(self.length, as_expr(self.capacity))
        arguments = f"{self.scratch.name}, &{self.source.name}[{code.index(self.start)}], {code.index(count)}"
        kind = element_type(self.source.dtype)
        code.add(f"const {kind} *const {self.scratch.name}_row = tw_start_row<{threads}>({arguments});")

    def holds(self, start: Expr) -> bool:
        """An address with other unknowns is a gather's, which may be in any row."""
        return not (start - self.start).unknowns

    def pointer(self, code: Code, start: Expr) -> str:
        """To the copy of the vector at `start` of the source."""
        return f"&{self.scratch.name}_row[{code.index(start - self.start)}]"

    def has(self, code: Code, start: Expr, lanes: int) -> str:
        return f"{code.index(start - self.start)} <= {self.capacity - lanes}"


def rows_read_again(nests: Sequence[LoopNest], assumptions: Assumptions, code: Code) -> Iterator[CachedRow]:
    """Those of which each tile has its own, and that several loop nests read along their lanes."""
    loads: dict[Buffer, list[Element]] = defaultdict(list)
    readers: dict[Buffer, set[LoopNest]] = defaultdict(set)
    for nest in nests:
        for node in nest.evaluated():
            lane = nest.domain.lane
            if isinstance(node.value, Load) and lane and node.address.slope(lane) not in (None, 0):
                loads[node.value.buffer].append(node)
                if node.address.slope(lane) == 1:
                    readers[node.value.buffer].add(nest)
    writes = [s.op for nest in nests for s in nest.statements if isinstance(s.op, Store | Scatter)]
    for buffer, nodes in loads.items():
        last_read = max(node.value.serial for node in nodes)
        is_stale = any(write.buffer.root == buffer.root and write.serial < last_read for write in writes)
        if len(readers[buffer]) < 2 or is_stale or buffer.space is Space.SCRATCH:
            continue
        if (window := _window(buffer, nodes, assumptions)) and not assumptions.at_most(
            window[1] * buffer.dtype.itemsize, CACHED_ROW_BYTES
        ):
            scratch = ops.local_buffer(code.fresh("cached"), buffer.dtype, (window[1],), Space.SCRATCH)
            yield CachedRow(buffer, *window, scratch)


def _window(buffer: Buffer, loads: list[Element], assumptions: Assumptions) -> tuple[Expr, Expr] | None:
    """The start and length of the part of one row that has every element of `loads`."""
    rows, along = {node.buffer_index[:-1] for node in loads}, [node.buffer_index[-1] for node in loads]
    row = next(iter(rows))
    if len(rows) > 1 or axes_of(row) or buffer.strides[-1] != 1 or any(at.unknowns for at in along):
        return None
    is_inside = all(assumptions.at_most(0, condition.slack) for condition in bounds_of(buffer, (*row, ZERO)))
    if not is_inside or not any(at.unknowns for at in row):
        return None
    first, last = max(min(at.low for at in along), 0), max(at.high for at in along)
    end = minimum(buffer.shape[-1], as_expr(int(last) + 1)) if math.isfinite(last) else buffer.shape[-1]
    return offset((*row, as_expr(int(first))), buffer.strides), end - int(first)
