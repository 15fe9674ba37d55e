"""An entry point that runs the interpreter, or the checker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.backends.entry import overlap_status
from tilewright.backends.workspace import plan_workspace
from tilewright.interpreter import interpret
from tilewright.interpreter.checker import check
from tilewright.ir import ops
from tilewright.ir.operators import Array
from tilewright.ir.program import FloatInput, Program, TensorInput
from tilewright.runtime import modes
from tilewright.runtime.call_limits import check_workspace
from tilewright.runtime.tensors import library_of


def interpreted_entry(program: Program, names: Sequence[str]) -> Callable[..., int | None]:
    """Serves calls with the sizes that `program` was staged for, so only overlap is left to check."""
    written, used = ops.written_buffers(program.body), ops.buffers(program.body)
    check_workspace(program, plan_workspace(program.body, {}, program.assumptions).size)

    def entry(*arguments: Any) -> int | None:
        scalars: dict[str, Any] = dict(program.assumptions.example)
        buffers = dict(enumerate(program.results, len(program.inputs)))
        for number, given in enumerate(program.inputs):
            if isinstance(given, FloatInput):
                scalars[given.name] = arguments[number]
            elif isinstance(given, TensorInput) and given.buffer not in buffers.values():
                buffers[number] = given.buffer
        arrays = {number: _as_numpy(arguments[number]).view(b.dtype.numpy) for number, b in buffers.items()}
        for output, other in itertools.product(sorted(buffers), repeat=2):
            if buffers[output] in written and buffers[other] in used:
                a, b = arrays[output], arrays[other]
                if _overlaps_itself(a) if output == other else np.shares_memory(a, b):
                    return overlap_status(output, other)
        memory = {buffers[number].name: array for number, array in arrays.items()}
        if program.assumptions.is_checked:
            check(
                program.name,
                program.body,
                memory,
                scalars,
                _labels(program, names),
                traces_nans=modes.traces_nans(),
            )
        else:
            interpret(program.body, memory, scalars)
        return None

    return entry


def _labels(program: Program, names: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for given, name in zip(program.inputs, names, strict=True):
        if isinstance(given, TensorInput):
            alias = labels.get(given.buffer.name)
            labels[given.buffer.name] = f"{alias} (also `{name}`)" if alias else f"`{name}`"
    return labels


def _as_numpy(tensor: Any) -> Array:
    library = library_of(tensor)
    assert library
    return library.inspect("", tensor).as_numpy()


def _overlaps_itself(array: Array) -> bool:
    span = 0
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride <= span and array.size:
            return True
        span += stride * (size - 1)
    return False
