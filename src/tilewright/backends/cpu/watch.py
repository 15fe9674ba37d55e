"""Which loops Ctrl-C can stop, and the exception that it leaves. `include/watch.h` does the watching."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

from tilewright.ir import cores, ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.bounds import upper_bound
from tilewright.ir.ops import Op

WHOLE_BUDGET = "TW_BUDGET"
BUDGET = f"int64_t budget = {WHOLE_BUDGET};"
# Two nested loops of this many iterations take seconds.
LONG_COUNT = 1 << 16


def long_loops(block: Iterable[Op], assumptions: Assumptions) -> set[Op]:
    """The loops of one function that the sizes of the tensors do not bound."""
    found: set[Op] = set()
    # A grid is another function. An instruction is short, and may hold a lock.
    for op in (op for op in block if not isinstance(op, ops.Grid | cores.Issue)):
        if isinstance(op, ops.Loop) and _is_long(op, assumptions):
            found.add(op)
        for inner in op.blocks:
            found |= long_loops(inner, assumptions)
    return found


def _is_long(loop: ops.Loop, assumptions: Assumptions) -> bool:
    bound = upper_bound(loop.tiling.count)
    return (
        bound is None
        or any(symbol.name in assumptions.arguments for symbol in bound.symbols)
        or any(abs(factor) >= LONG_COUNT for factor in bound.terms.values())
    )


def raise_from_handler(fault_values: Any) -> None:
    """Raises what a signal handler raised during the call, whose references this takes over."""
    ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, fault_values[:3]))
