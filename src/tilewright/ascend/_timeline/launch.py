"""Makes the timeline of a launch. The kernel is staged again for it, with no side effects."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.ir.operators import Array
from tilewright.ir.ops import Op
from tilewright.ir.program import FloatInput, TensorInput
from tilewright.reporting.timeline import Timeline
from tilewright.runtime import arguments
from tilewright.runtime.signature import Stage, specialise
from tilewright.runtime.variant_cache import VariantCache
from tilewright.staging.unnoticed import unnoticed

# Takes the kernel's name, body, memory and scalars, and must not write to that memory.
Model = Callable[[str, tuple[Op, ...], Mapping[str, Array], Mapping[str, Any]], Timeline]


def modelled(
    variant_cache: VariantCache, leaves: Sequence[Any], stage: Stage, model: Model, *, is_checked: bool
) -> Timeline:
    """A launch that cannot be modelled gets a timeline that says why, and is left to fail by itself."""
    origin = variant_cache.origin
    try:
        call = variant_cache.describe(leaves)
        with unnoticed():
            staged = specialise(origin.name, call, stage, 1, any_width=True, is_checked=is_checked)
        memory: dict[str, Array] = {}
        scalars: dict[str, Any] = dict(staged.program.assumptions.example)
        for leaf, given in zip(call.input_leaves, staged.program.inputs, strict=True):
            if isinstance(given, FloatInput):
                scalars[given.name] = call.values[leaf]
            elif isinstance(given, TensorInput):
                memory[given.buffer.name] = call.tensors[leaf].as_numpy()
        launch = ", ".join(map(str, arguments.describe(call, staged)[origin.hidden :]))
        return dataclasses.replace(model(origin.name, staged.program.body, memory, scalars), launch=launch)
    except Exception as error:
        why = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        return Timeline(origin.name, (), (f"It could not be modelled: {why}.",))
