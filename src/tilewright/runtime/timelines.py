"""Who wants the modelled timelines of launches, and how a dialect makes one without running its kernel."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import Error
from tilewright.ir.operators import Array
from tilewright.ir.ops import Op
from tilewright.ir.program import FloatInput, TensorInput
from tilewright.reporting.timeline import Timeline
from tilewright.runtime.signature import Call, Stage, specialise

# Given the kernel's name, its body, its memory and its scalars. It writes to none of that memory.
Model = Callable[[str, tuple[Op, ...], Mapping[str, Array], Mapping[str, Any]], Timeline]
# Each can take seconds to model.
MOST_FOR_A_KERNEL, MOST_IN_ALL = 4, 24


@dataclass
class Listener:
    """It is given the timeline of the first launch of each kind, up to a limit."""

    receive: Callable[[Timeline], None]
    _kinds: dict[Hashable, set[Hashable]] = field(default_factory=dict)

    def offer(self, kernel: Hashable, kind: Hashable, make: Callable[[], Timeline]) -> None:
        known = self._kinds.get(kernel, ())
        if kind in known or len(known) >= MOST_FOR_A_KERNEL or self._count >= MOST_IN_ALL:
            return
        self._kinds.setdefault(kernel, set()).add(kind)
        self.receive(make())

    @property
    def _count(self) -> int:
        return sum(map(len, self._kinds.values()))


listeners: list[Listener] = []


@contextlib.contextmanager
def collecting() -> Iterator[list[Timeline]]:
    found: list[Timeline] = []
    listeners.append(listener := Listener(found.append))
    try:
        yield found
    finally:
        listeners[:] = [other for other in listeners if other is not listener]


def modelled(
    name: str, describe: Callable[[], Call], stage: Stage, model: Model, *, is_checked: bool
) -> Timeline:
    """A launch that cannot be modelled gets a timeline that says why, and is left to fail by itself."""
    try:
        call = describe()
        # What the kernel prints while it is staged, it prints again for the launch itself.
        with contextlib.redirect_stdout(io.StringIO()):
            program = specialise(name, call, stage, 1, any_width=True, is_checked=is_checked).program
        memory: dict[str, Array] = {}
        scalars: dict[str, Any] = dict(program.assumptions.example)
        for leaf, given in zip(call.input_leaves, program.inputs, strict=True):
            if isinstance(given, FloatInput):
                scalars[given.name] = call.values[leaf]
            elif isinstance(given, TensorInput):
                memory[given.buffer.name] = call.tensors[leaf].as_numpy()
        return model(name, program.body, memory, scalars)
    except Exception as error:
        why = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        return Timeline(name, (), (f"It could not be modelled: {why}.",))
