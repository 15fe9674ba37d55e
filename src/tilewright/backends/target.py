"""What the runtime sees of a back end."""

from __future__ import annotations

import abc
import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.backends.code import Line
from tilewright.backends.entry import Device
from tilewright.errors import Error
from tilewright.ir.index import Expr
from tilewright.ir.ops import Fallible
from tilewright.ir.program import Program
from tilewright.passes import Limits


@dataclass(frozen=True)
class Build:
    """A way to make one binary; `key` holds everything that its bytes depend on."""

    key: tuple[str, ...]
    suffix: str
    run: Callable[[], bytes]


@dataclass(frozen=True)
class PrintedKernel:
    """What there is to show of one kernel. Nothing that is compiled depends on it."""

    lines: Sequence[Line]
    # Labels and values, such as ("vectors", "8 lanes"), at the sizes of the call that it was made for.
    schedule: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Generated:
    """`source` holds the kernels and `host_source` the entry point; on a CPU they are one text."""

    source: str
    host_source: str
    kernel_names: list[str]
    workspace_bytes: Expr | None
    # Those that the entry point can report, by their number from one.
    checks: Sequence[Fallible] = ()
    # In the order of `kernel_names`.
    kernels: Sequence[PrintedKernel] = ()


class Target(abc.ABC):
    name: str
    device: Device

    @abc.abstractmethod
    def limits(self, program: Program) -> Limits: ...

    @abc.abstractmethod
    def generate(self, program: Program) -> Generated:
        """Print a program that has been through the passes."""

    @abc.abstractmethod
    def builds(self, generated: Generated) -> list[Build]:
        """The shared library with the entry point, then any device code."""

    @abc.abstractmethod
    def load(
        self, generated: Generated, device_code: Sequence[bytes], device_number: int
    ) -> ctypes.Structure:
        """The `tw_state` that the entry point is to be called with."""

    @abc.abstractmethod
    def failure(self, generated: Generated, library: ctypes.CDLL, code: int) -> Error:
        """Why the entry point in `library` has just answered `-code`."""
