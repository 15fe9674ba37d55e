"""An array from outside is read before the kernel runs, and would miss a write through an argument."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.runtime.argument_guards import Formula
from tilewright.staging.errors import refusal
from tilewright.staging.trace import current


def _span(value: Any) -> tuple[int, int] | None:
    if isinstance(value, np.ndarray):
        return np.lib.array_utils.byte_bounds(value)
    if getattr(type(value), "untyped_storage", None) and not (value.is_meta or value.is_sparse):
        storage = value.untyped_storage()
        return (start := storage.data_ptr()), start + storage.nbytes()
    return None


def _may_overlap(a: Any, b: Any) -> bool:
    if type(a) is type(b) is np.ndarray:
        return np.may_share_memory(a, b)
    first, second = _span(a), _span(b)
    return bool(first and second and first[0] < second[1] and second[0] < first[1])


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(type(value), "untyped_storage")


def sharing_arguments(array: Any) -> list[str]:
    return [leaf for leaf, given in current().arguments.values.items() if _may_overlap(given, array)]


def check_read(array: Any, subject: str) -> None:
    """Refuses to read the elements of an array that the function may write through an argument."""
    trace = current()
    in_loop = any(block.repeats for block in trace.block.outwards())
    if any(in_loop or leaf in trace.arguments.written for leaf in sharing_arguments(array)):
        raise refusal(
            f"`{subject}` shares memory with an argument that the function writes", "read the argument"
        )


def assume_apart(array: Any) -> None:
    """Adds a guard that no written argument shares memory with it."""
    trace = current()
    for leaf in sorted(trace.arguments.written.difference(sharing_arguments(array))):
        trace.arguments.holds(Formula(f"overlaps({leaf}, array)"), overlaps=_may_overlap, array=array)
