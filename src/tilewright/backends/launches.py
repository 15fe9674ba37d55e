"""Gives each grid a kernel. Grids that differ only in their buffers share one, which is printed once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tilewright.analysis.equivalence import Structure
from tilewright.backends.lowering import KernelPrinter
from tilewright.ir.functions import calls_expanded
from tilewright.ir.ops import Buffer, Grid, Op

K = TypeVar("K", bound=KernelPrinter)


@dataclass(frozen=True)
class Launch(Generic[K]):
    kernel: K
    # Its place among all launches, and that of its kernel's first.
    number: int
    first_number: int
    # For a kernel that was made for an earlier grid: this grid's name for each of that one's.
    names: dict[str, str] | None = None

    @property
    def spills(self) -> list[Buffer]:
        """Each launch has its own, so that their place in the workspace is free in between."""
        suffix = "" if self.names is None else f"_{self.number}"
        return [dataclasses.replace(spill, name=spill.name + suffix) for spill in self.kernel.spills]

    def arguments(self) -> list[str]:
        """What the host calls each of the kernel's parameters."""
        spills = {old.name: new.name for old, new in zip(self.kernel.spills, self.spills, strict=True)}
        names = (self.names or {}) | spills
        return [names.get(parameter, parameter) for parameter in self.kernel.parameters()]


def grids_in(body: Sequence[Op]) -> list[Grid]:
    """In program order. Those of a function come once for each call."""
    return [op for op in calls_expanded(body) if isinstance(op, Grid)]


def plan_launches(body: Sequence[Op], make: Callable[[int, Grid], K]) -> tuple[list[K], dict[Op, Launch[K]]]:
    """The distinct kernels, each made from the number of its first launch, and the launch of each grid."""
    grids = grids_in(body)
    kernels: list[K] = []
    launches: dict[Op, Launch[K]] = {}
    first: dict[Hashable, tuple[Launch[K], list[str]]] = {}
    for number, grid in enumerate(grids):
        if grid in launches:
            continue
        structure = Structure(grid) if len(grids) > 1 else None
        if structure and (found := first.get(structure.key)):
            names = dict(zip(found[1], structure.names, strict=True))
            launches[grid] = dataclasses.replace(found[0], number=number, names=names)
            continue
        launches[grid] = Launch(make(number, grid), number, number)
        kernels.append(launches[grid].kernel)
        if structure:
            first[structure.key] = launches[grid], structure.names
    return kernels, launches
