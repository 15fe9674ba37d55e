"""The sizes of the CPU's tiles."""

from __future__ import annotations

import dataclasses
import math
from functools import partial

from tilewright.backends.cpu.code_panels import STRIP
from tilewright.backends.cpu.machine import InstructionSet, planned_cores
from tilewright.backends.cpu.opaque_ops import FEW_ROWS, THIN_ROWS
from tilewright.backends.cpu.traffic import GROUP
from tilewright.backends.target import UNTUNED, Tuning
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import ceil_divide
from tilewright.ir.rounding import floor_power_of_two
from tilewright.passes import MatmulShape, Row, TargetInfo

CORES = planned_cores()
# A tile of this many float32 elements stays in the first-level cache, together with its scratch.
TILE_ELEMENTS = 2048
# Each tile packs its own operands, so a larger one does less of that, until its sums leave the cache.
MATMUL_TILES = ((512, 256), (256, 256), (256, 128), (128, 128), (128, 64))
MAX_EVEN_COLUMNS = 320
# The widest tile for a matmul of few rows, and for one of few rows of small integers.
THIN_COLUMNS, CODED_COLUMNS = 4096, 1024
# The largest tile for many rows of small integers. Each tile packs its rows, and reads `b` where it lies.
CODED_TILE = 128, 512
# With so short a K, storing the sums is most of the work, and small tiles keep them in the first-level cache.
SHALLOW_K, SHALLOW_TILE = 64, (48, 192)


def _rows_per_tile(row: Row, elements: int = TILE_ELEMENTS) -> int:
    rows = elements // row.work.high if math.isfinite(row.work.high) else 1
    return floor_power_of_two(rows)


def _even_width(columns: int, max_width: int, unit: int) -> int:
    """A width of tiles, in multiples of `unit`, at which every core gets the same number of tiles."""
    tiles = CORES * math.ceil(columns / (CORES * max_width))
    return unit * math.ceil(columns / (tiles * unit))


def _matmul_tile(matmul: MatmulShape, assumptions: Assumptions, tuning: Tuning = UNTUNED) -> tuple[int, int]:
    is_thin = assumptions.at_most(matmul.rows, THIN_ROWS)
    if is_thin or assumptions.is_typically_at_most(matmul.rows, THIN_ROWS):
        # The microkernel for one row of codes has another shape.
        is_one = matmul.is_coded and assumptions.at_most(matmul.rows, 1)
        height = 1 if is_one else THIN_ROWS if is_thin else FEW_ROWS
        if "thin_product_columns" in tuning:
            return height, tuning["thin_product_columns"]
        if matmul.is_coded and matmul.b_strides[0] != 1 and matmul.columns.constant:
            # Each tile is a stream that has to get going, so there are few.
            return height, _even_width(matmul.columns.constant, CODED_COLUMNS, STRIP)
        if matmul.b_strides[0] != 1 and matmul.columns.constant and matmul.batch == 1:
            return height, _even_width(matmul.columns.constant, THIN_COLUMNS, 2 * STRIP)
        # Rows of `b` that run along the columns are best read in long pieces.
        along_k = matmul.b_strides[0] == 1
        candidates = [
            (height, width) for width in ((96,) if along_k else (THIN_COLUMNS, 2048, 1024, 512, 256))
        ]
        wanted = CORES
    else:
        candidates, wanted = list(MATMUL_TILES), 2 * CORES
        if "product_rows" in tuning and "product_columns" in tuning:
            # It takes the place of the largest, so a much smaller matmul still has a tile for each core.
            chosen = tuning["product_rows"], tuning["product_columns"]
            smaller = [tile for tile in candidates if math.prod(tile) < math.prod(chosen)]
            candidates, wanted = [chosen, *smaller], CORES
        elif matmul.is_coded and matmul.columns.constant:
            return CODED_TILE[0], _even_width(matmul.columns.constant, CODED_TILE[1], 4 * STRIP)
        elif assumptions.at_most(matmul.k, SHALLOW_K):
            return SHALLOW_TILE
        elif matmul.columns.constant and not assumptions.unguarded.isdisjoint(
            x.name for x in matmul.rows.symbols
        ):
            # There may be few rows, so the columns alone give each core its share.
            return MATMUL_TILES[0][0], _even_width(matmul.columns.constant, MAX_EVEN_COLUMNS, 2 * STRIP)
    for height, width in candidates[:-1]:
        count = matmul.batch * ceil_divide(matmul.rows, height) * ceil_divide(matmul.columns, width)
        if not assumptions.at_most(count, wanted - 1):
            return height, width
    return candidates[-1]


TARGET_INFO = TargetInfo(
    max_row=1 << 15,
    row_chunk=1 << 12,
    column_chunk=256,
    max_tile=1 << 17,
    many_tiles=32,
    elementwise_tile=4096,
    column_tile=512,
    wide_column_tile=4096,
    enough_tiles=2 * CORES,
    transposed_rows=16,
    rows_per_tile=_rows_per_tile,
    matmul_tile=_matmul_tile,
    busy_tiles=CORES,
    stops_at_checks=True,
    host_reads_tensors=True,
    has_threads_in_tile=False,
    scatters_atomically=False,
    operand_block=48 << 10,
    few_rows=CORES // 2,
    scan_tile=2048,
    sort_chunk=1 << 15,
    max_whole_scan=1 << 20,
    # On two cores, merging a million keys took five times as long as one thread's radix sort.
    merges_sorts=False,
    multiplies_codes=True,
)


def tuned(target: TargetInfo, tuning: Tuning, instruction_set: InstructionSet) -> TargetInfo:
    target = dataclasses.replace(target, interleaved_sums=GROUP * instruction_set.lanes)
    if instruction_set.name != "sse2":  # it has no `fma`
        # A sum over four lanes would be unrolled, and each vector would then gather from several rows.
        target = dataclasses.replace(target, unpacking_lanes=max(instruction_set.lanes, 8))
    if tuning:
        target = dataclasses.replace(target, matmul_tile=partial(_matmul_tile, tuning=tuning))
    if elements := tuning.get("tile_elements"):
        rows_per_tile = partial(_rows_per_tile, elements=elements)
        target = dataclasses.replace(target, rows_per_tile=rows_per_tile, elementwise_tile=2 * elements)
    if columns := tuning.get("column_tile"):
        target = dataclasses.replace(target, column_tile=columns, wide_column_tile=columns)
    return target
