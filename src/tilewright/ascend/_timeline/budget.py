"""Limits the cost of making a timeline. It counts work and not time, so that the result is repeatable."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from collections.abc import Set as AbstractSet

import numpy as np

from tilewright.errors import ArgumentError, FailedCheck
from tilewright.ir.operators import Array

MAX_SPANS, MAX_OPS, MAX_COPIED_BYTES = 10_000, 80_000, 1 << 30
# Interpreting this many elements takes about as long as the fixed cost of an op.
ELEMENTS_IN_AN_OP = 1024


class _Spent(Exception):
    pass


class Budget:
    def __init__(self) -> None:
        self.spans, self._ops = 0, 0

    def spend_op(self, elements: int = 0) -> None:
        self._ops += 1 + elements // ELEMENTS_IN_AN_OP
        if self._ops > MAX_OPS:
            raise _Spent

    def spend_span(self) -> None:
        if self.spans == MAX_SPANS:
            raise _Spent
        self.spans += 1

    def run(self, model: Callable[[], None], cut: Callable[[], str]) -> tuple[str, ...]:
        """Returns a note if the model did not finish. If it ran out of budget, `cut` says what is kept."""
        try:
            model()
        except _Spent:
            return (f"The launch is too large to model whole, so this has only its first {cut()}.",)
        except FailedCheck as error:
            return (f"The launch failed, and this ends there: {error.message}.",)
        return ()


def private(
    memory: Mapping[str, Array], written: AbstractSet[str], read: AbstractSet[str]
) -> dict[str, Array]:
    """Replaces each written array by a copy; or by zeros, which are cheaper, if it is never read."""
    if sum(array.nbytes for name, array in memory.items() if name in written & read) > MAX_COPIED_BYTES:
        raise ArgumentError(f"the arguments that it updates have more than {MAX_COPIED_BYTES >> 30} GiB")
    copies = {name: memory[name].copy() for name in memory.keys() & written & read}
    zeros = {name: np.zeros(x.shape, x.dtype) for name, x in memory.items() if name in written - read}
    return {**memory, **copies, **zeros}
