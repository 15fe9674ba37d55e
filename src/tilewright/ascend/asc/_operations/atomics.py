"""The mode in which a core's copies combine with what is in global memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.ascend.asc import _rules
from tilewright.ascend.asc._dtypes import DataType, KnownTypes, native
from tilewright.ascend.asc._hardware.access import load, store
from tilewright.ascend.asc._hardware.cells import Cells
from tilewright.ascend.asc._hardware.core import core
from tilewright.ascend.asc._hardware.windows import Window
from tilewright.ir import dtypes
from tilewright.ir.dtypes import DType
from tilewright.ir.index import ZERO, Expr, Shape
from tilewright.ir.ops import Value
from tilewright.staging.conditions import any_of, can_hold, equal, when

# By the number of the mode, which is that of Matmul's `en_atomic`.
COMBINERS = (None, "add", "maximum", "minimum")
_DTYPES = list(dtypes.DTYPES.values())
_ALLOWED = (dtypes.int8, dtypes.int16, dtypes.int32, dtypes.float16, dtypes.float32)


class _Mode:
    def __init__(self) -> None:
        self.mode = Cells("atomic", high=len(COMBINERS) - 1)
        self.dtype = Cells("atomic")
        self.line = Cells("atomic")
        if core().is_checked:
            core().at_end.append(self._check_off)

    def _check_off(self) -> None:
        message = "atomics are still on when the kernel ends, and would combine the next kernel's copies"
        core().blame(self, self.line[0], self.mode[0] <= 0, _rules.ATOMICS_LEFT_ON, message)


def _set(combiner: str, dtype: DataType) -> None:
    here, state = core(), core().part(_Mode)
    here.launch.uses.add(("atomic", combiner))
    state.mode[0], state.line[0] = COMBINERS.index(combiner), here.suspect(state)
    set_atomic_type(dtype)


def set_atomic_add(dtype: DataType = KnownTypes.float32) -> None:
    _set("add", dtype)


def set_atomic_max(dtype: DataType = KnownTypes.float32) -> None:
    _set("maximum", dtype)


def set_atomic_min(dtype: DataType = KnownTypes.float32) -> None:
    _set("minimum", dtype)


def set_atomic_none() -> None:
    core().part(_Mode).mode[0] = 0


def set_atomic_type(dtype: DataType) -> None:
    if native(dtype) not in _ALLOWED:
        fix = "use int8, int16, int32, float16 or float32"
        core().remark(_rules.PRECONDITION, f"there are no atomics on {dtype}", fix)
    core().part(_Mode).dtype[0] = _DTYPES.index(native(dtype))


def copy_modes(dtype: DType) -> Iterator[str | None]:
    """Yields each combiner that a copy to global memory may use, inside the branch where it is on."""
    here = core()
    used = [combiner for combiner in COMBINERS if ("atomic", combiner) in here.launch.uses]
    mode = here.part(_Mode).mode[0] if used else ZERO
    if used and here.is_checked:
        is_alike = any_of(mode <= 0, equal(here.part(_Mode).dtype[0], _DTYPES.index(dtype)))
        message = f"this copies {dtype}, but atomics are on for another dtype"
        here.lint(is_alike, _rules.PRECONDITION, message, fix="call `set_atomic_type`")
    return modes(mode, [None, *used])


def modes(mode: Expr, candidates: Sequence[str | None] = COMBINERS) -> Iterator[str | None]:
    for combiner in candidates:
        if can_hold(is_chosen := equal(mode, COMBINERS.index(combiner))):
            with when(is_chosen):
                yield combiner


def combine(window: Window, shape: Shape, index: Expr, value: Value, combiner: str | None) -> None:
    """Stores `value`, or with a combiner `combiner(old, value)`."""
    builder, dtype = core().trace.builder, window.element
    for view in window.each_view():
        result = value
        if combiner:
            operands = (builder.cast(x, dtype.compute) for x in (load(window, shape, index, view), value))
            result = builder.cast(builder.apply(combiner, *operands), dtype)
        store(window, shape, index, result, view)
