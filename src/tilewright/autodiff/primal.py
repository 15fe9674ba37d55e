"""What differentiation takes: a staged program, and what its ops alone do not say about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.autodiff.speculation import Conditions
from tilewright.autodiff.split import Split
from tilewright.ir.ops import Op, Value


@dataclass(frozen=True, eq=False)
class Opaque:
    """Ops that are not looked into. `pull` takes the outputs' gradients and values, and gives the inputs'."""

    inputs: tuple[Value, ...]
    # No other op stands between these.
    outputs: tuple[Value, ...]
    pull: Callable[[Sequence[Value | None], Sequence[Value]], Sequence[Value | None]]
    # Whether its output is stored over its input and hands that its gradient, so that the store changes none.
    is_transparent: bool = False


@dataclass(frozen=True)
class Primal:
    body: Sequence[Op]
    # The inputs that need gradients.
    wanted: Sequence[Value]
    outputs: Sequence[Value]
    # By each of their outputs.
    opaque: Mapping[Value, Opaque]
    # A gradient passes through a branch only if that has been `speculated`.
    conditions: Conditions
    # It loads values already if the body is itself a backward.
    split: Split
