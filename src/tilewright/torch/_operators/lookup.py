"""Finds an operation's outline, and tells a tracer as much of its assumptions as concerns the graph.

Staging assumes much that changes only the code of a kernel, such as that a slice is not clamped. The kernel
picks its variant when it runs, so such a guard would only compile the graph again, or fail an export.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewright.autodiff.saving import SavedValuesDiffer
from tilewright.errors import Error
from tilewright.ir.assumptions import Guard
from tilewright.runtime.variant_cache import bounded
from tilewright.torch._operators.operations import Operation
from tilewright.torch._operators.signatures import Outline, evaluate, holds, size_name

# Sizes at which to try a guard, beside those near the numbers in it.
LADDER = (0, 1, 2, 3, 7, 16, 33, 128, 257, 1024)
# Each costs a staging.
MAX_OUTLINES = 8


def outline_of(operation: Operation, inputs: Sequence[Any]) -> Outline:
    """With symbolic sizes, this adds the guards that keep it true."""
    key = operation.key(inputs)
    try:
        outline: Outline | None = operation.by_sizes.get(key)
    except TypeError:
        _guard(outline := outline_of(operation, operation.example(inputs)), inputs)
        return outline
    if outline is None or outline.is_outdated():
        outline = _find(operation, operation.example(inputs))
        bounded(operation.by_sizes)[operation.key(inputs)] = outline
    return outline


def _find(operation: Operation, example: list[Any]) -> Outline:
    kind = tuple((len(example[number].shape), example[number].dtype) for number in operation.tensors)
    known: list[Outline] = [each for each in operation.by_kind.get(kind, ()) if not each.is_outdated()]
    operation.by_kind[kind] = known
    if found := next((outline for outline in known if outline.fits(example)), None):
        return found
    with contextlib.suppress(Error):  # the function may need its width to be a real `int`
        found = Outline(operation, example, any_width=True)
    known.append(found := found or Outline(operation, example, any_width=False))
    return found


def _guard(outline: Outline, inputs: Sequence[Any]) -> None:
    # It imports SymPy, which a tracer has loaded by now.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    with torch.fx.experimental.proxy_tensor.disable_proxy_modes_tracing():
        sizes = outline.sizes(inputs)
        for name, expr in outline.derived.items():
            torch._check(sizes[name] == evaluate(expr, sizes))
        for assumed in outline.guards:
            if not statically_known_true(condition := holds(assumed, sizes)):
                if assumed not in outline.notes:
                    outline.notes[assumed] = _matters(outline, assumed)
                if outline.notes[assumed]:
                    torch._check(condition)


def _matters(outline: Outline, assumed: Guard) -> bool:
    """It goes by samples. Should they mislead, the operator raises when it runs, as it checks its outline."""
    others: set[Outline] = set()
    for example in _counterexamples(outline, assumed):
        try:
            other = outline_of(outline.operation, example)
        except SavedValuesDiffer:
            return True
        except Error:
            continue
        others.add(other)
        is_alike = other.structure == outline.structure and outline.predicts(other, example)
        if not is_alike or len(others) > MAX_OUTLINES:
            return True
    return not others


def _counterexamples(outline: Outline, assumed: Guard) -> Iterator[list[Any]]:
    start = outline.sizes(outline.example)
    names = [symbol.name for symbol in assumed.expr.symbols]
    near = [*(start[name] for name in names), abs(assumed.expr.terms.get((), 0))]
    values = {*LADDER, *(close for n in near for close in (n - 1, n, n + 1, n // 2, 2 * n))}
    integers = {size_name(number, None) for number in outline.operation.integers}
    for name in names:
        for value in sorted({*values, *(-n for n in values if name in integers)}, key=abs):
            sizes = start | {name: value}
            sizes |= {other: evaluate(expr, sizes) for other, expr in outline.derived.items()}
            is_possible = all(size >= 0 for other, size in sizes.items() if other not in integers)
            if is_possible and not holds(assumed, sizes):
                example = list(outline.example)
                for number in outline.operation.integers:
                    example[number] = sizes[size_name(number, None)]
                for number in outline.operation.tensors:
                    shape = (sizes[size_name(number, axis)] for axis in range(len(example[number].shape)))
                    example[number] = example[number]._replace(shape=tuple(shape))
                yield example
