"""How the threads of a block share a tile."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.backends.sweeps import Domain
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import Expr, ceil_divide, product
from tilewright.ir.program import Program, TensorInput
from tilewright.passes import Limits, Row

WARP = 32
ACCESS_BYTES = 16
# (vectors in a row at most, threads for the row). It follows from the width alone, and so does the order
# of a sum. In bf16 this gives 16, 64, 256, 256 and 512 threads to widths of 128, 1024, 4096, 8192 and 16384.
THREADS_BY_WIDTH = ((4, 4), (8, 8), (16, 16), (64, 32), (256, 64), (1024, 256))
MOST_THREADS = 512
# Loops of up to this many steps are unrolled, so that what they keep can live in registers.
MOST_UNROLLED = 16
# Short rows share a block until it has this many threads.
BLOCK_THREADS = 128
MOST_SHARING_THREADS = 256


@dataclass(frozen=True)
class Layout:
    """`threads` neighbours share the lane axis. A count of steps is `None` if it is not unrolled."""

    threads: int
    lane_steps: int | None
    outer_steps: int | None


@dataclass(frozen=True)
class Schedule:
    # Elements in a thread's vector: 16 bytes of the program's narrowest dtype.
    lanes: int
    assumptions: Assumptions

    @staticmethod
    def of(program: Program) -> Schedule:
        inputs = (given.buffer for given in program.inputs if isinstance(given, TensorInput))
        sizes = {buffer.dtype.itemsize for buffer in (*inputs, *program.results)}
        # A byte-sized tensor beside wider ones is a mask or a quantised result, and the lesser traffic.
        return Schedule(ACCESS_BYTES // min(sizes - {1}, default=1), program.assumptions)

    def limits(self) -> Limits:
        return Limits(
            longest_row=1 << 15,
            row_chunk=1024 * self.lanes,
            column_chunk=128,
            largest_tile=1 << 16,
            many_tiles=128,
            elementwise_tile=512 * self.lanes,
            column_tile=WARP * self.lanes,
            wide_column_tile=WARP * self.lanes,
            enough_tiles=1,
            transposed_rows=1,
            rows_per_tile=self._rows_per_tile,
            product_tile=lambda product, assumptions: (64, 64),
            busy_tiles=64,
            is_host=False,
        )

    def block_threads(self, domains: list[Domain]) -> int:
        wanted = WARP
        for domain in domains:
            threads = self._along(domain.lane.extent if domain.lane else None)[0]
            rows = min(_outer_count(domain).high, MOST_SHARING_THREADS)
            wanted = max(wanted, threads, min(threads * _power_of_two_from(rows), MOST_SHARING_THREADS))
        return wanted

    def layout(self, domain: Domain, block_threads: int) -> Layout:
        threads, lane_steps = self._along(domain.lane.extent if domain.lane else None)
        outer_steps = _outer_count(domain).high / (block_threads // threads)
        if outer_steps > 1 and outer_steps * (lane_steps or math.inf) > MOST_UNROLLED:
            return Layout(threads, lane_steps, None)
        return Layout(threads, lane_steps, math.ceil(outer_steps))

    def _along(self, extent: Expr | None) -> tuple[int, int | None]:
        """Threads along a lane axis, and the steps that each one takes."""
        if extent is None:
            return 1, 1
        vectors = ceil_divide(extent, self.lanes)
        rungs = (
            *THREADS_BY_WIDTH,
            *((MOST_THREADS * steps, MOST_THREADS) for steps in (4, 8, MOST_UNROLLED)),
        )
        for most, threads in rungs:
            if vectors.high <= most or (
                not math.isfinite(vectors.high) and self.assumptions.at_most(vectors, most)
            ):
                return threads, math.ceil(min(vectors.high, most) / threads)
        return MOST_THREADS, None

    def _rows_per_tile(self, row: Row) -> int:
        threads = self._along(row.lanes)[0] if row.lanes != 1 else 1
        groups = (row.breadth // row.lanes).high
        wanted = MOST_SHARING_THREADS if threads <= WARP else BLOCK_THREADS
        return _power_of_two_from(wanted / (threads * groups))


def _outer_count(domain: Domain) -> Expr:
    return product(axis.extent for axis in domain.outer)


def _power_of_two_from(least: float) -> int:
    return 1 << math.ceil(math.log2(max(least, 1)))
