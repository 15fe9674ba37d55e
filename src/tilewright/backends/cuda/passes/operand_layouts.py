"""How the operands of a matmul lie in shared memory, and how much of it they take."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.analysis.views import view_of
from tilewright.backends.cuda.chips import ACCESS_BYTES, BANKS_BYTES
from tilewright.backends.cuda.fragments import SLAB, STEP_BYTES, TENSOR_CORE_DTYPES, WARPGROUP, Fragments
from tilewright.ir.device import placed
from tilewright.ir.dtypes import DType
from tilewright.ir.index import ONE, as_expr
from tilewright.ir.ops import SCRATCH_ALIGNMENT, Buffer, Matmul, Space, Value
from tilewright.ir.placement import Shared
from tilewright.ir.rounding import round_up


def uses_tensor_cores(op: Matmul) -> bool:
    return op.tf32 or op.a.dtype in TENSOR_CORE_DTYPES


def uses_warpgroups(op: Matmul, fragments: Fragments) -> bool:
    return fragments.by_warpgroups and op.a.dtype in TENSOR_CORE_DTYPES


class OperandLayout(NamedTuple):
    dtype: DType
    # The rows of `a` or the columns of `b`, in whole instructions.
    side: int
    # Whether its lines in memory go along K.
    along_k: bool
    on_tensor_cores: bool
    # How much of the side a warpgroup takes, if one reads it.
    warpgroup_side: int

    @property
    def transposed(self) -> OperandLayout | None:
        """The tensor cores take bytes only along K, so bytes that lie across K need a second copy."""
        is_needed = self.on_tensor_cores and self.dtype.itemsize == 1 and not self.along_k
        return self._replace(along_k=True) if is_needed else None

    def buffer(self, name: str, depth: float) -> Buffer:
        """A buffer whose axes are the slot, the line and the element. Any eight lines spread over all banks.

        What `ldmatrix` reads is swizzled if its length allows. Other lines are padded to an odd multiple of
        16 bytes.
        """
        size, along_k = self.dtype.itemsize, self.along_k
        k = _whole_units(depth, STEP_BYTES // size)
        lines, length = (self.side, k) if along_k else (k, self.side)
        line = _whole_units(length * size, STEP_BYTES)
        swizzle = math.gcd(line, BANKS_BYTES)
        if self.warpgroup_side and (along_k or size == 2):
            swizzle = swizzle if along_k else math.gcd(swizzle, self.warpgroup_side * size)
        elif not (self.on_tensor_cores and (along_k or size <= 2) and swizzle in (line, BANKS_BYTES)):
            swizzle = 0
        pitch = as_expr((line if swizzle else line + ACCESS_BYTES) // size)
        shape = ONE, as_expr(lines), as_expr(line // size)
        buffer = Buffer(
            name, self.dtype, shape, (lines * pitch, pitch, ONE), Space.SCRATCH, SCRATCH_ALIGNMENT
        )
        return placed(buffer, Shared(buffer.size_in_bytes, swizzle=swizzle))


def operand_layouts(op: Matmul, fragments: Fragments) -> tuple[OperandLayout, OperandLayout]:
    """Those of `a` and `b`. Each is laid out as its source is."""
    by_warpgroups = uses_warpgroups(op, fragments)

    def layout(operand: Value, k_axis: int, side: float, unit: int) -> OperandLayout:
        view = view_of(operand)
        assert view
        along_k = view.strides[k_axis] == 1 or view.strides[1 - k_axis] != 1
        return OperandLayout(
            operand.dtype,
            _whole_units(side, unit),
            along_k,
            uses_tensor_cores(op),
            unit if by_warpgroups else 0,
        )

    # What one instruction, or one warp's run of them, takes of the rows of `a` and of the columns of `b`.
    height = WARPGROUP * SLAB if by_warpgroups else SLAB
    width = _whole_units(fragments.warp_columns(op.shape[1]), SLAB)
    rows = op.shape[0].high
    rows = _whole_units(rows, height if rows <= fragments.height else fragments.height)
    return layout(op.a, 1, rows, height), layout(op.b, 0, op.shape[1].high, width)


def staged_bytes(op: Matmul, fragments: Fragments, depth: float) -> int:
    """The shared memory for `depth` elements of K, with all padding and second copies."""
    copies = (x for layout in operand_layouts(op, fragments) for x in (layout, layout.transposed) if x)
    return sum(int(layout.buffer("", depth).size_in_bytes.high) for layout in copies)


def _whole_units(count: float, unit: int) -> int:
    """Rounds up to a multiple of `unit`, and never to zero."""
    return round_up(max(count, 1), unit)
