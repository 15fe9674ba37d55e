"""Stages an outline again from its IR alone, for when the Python values that it read have changed since."""

from __future__ import annotations

import dataclasses
from typing import Any

from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import as_expr
from tilewright.ir.ops import Buffer, Space
from tilewright.ir.program import Field, Input, IntegerInput, Program, TensorInput
from tilewright.ir.rewrite import map_exprs, rewrite
from tilewright.runtime.signature import Staged


def replayed(program: Program, staged: Staged, inputs: list[Input], assumptions: Assumptions) -> Staged:
    """For inputs that fit `program` but for their strides. It is specialised on all of their sizes."""

    def read(field: Field) -> int | None:
        given = inputs[field.input]
        if isinstance(given, IntegerInput):
            return assumptions.specialise(given.value)
        assert isinstance(given, TensorInput)
        return assumptions.specialise(given.buffer.shape[field.axis]) if field.part == "shape" else None

    for field in program.fields:
        read(field)
    values = program.symbol_values(read)
    sizes = {symbol: as_expr(values[symbol.name]) for symbol in program.sources}
    buffers = {given.buffer.name: given.buffer for given in inputs if isinstance(given, TensorInput)}

    def change(item: Any) -> Any:
        if isinstance(item, Buffer) and item.space is Space.ARGUMENT:
            return buffers[item.name]
        return map_exprs(item, lambda expr: expr.substitute(sizes))

    body, results = rewrite(program.body, change=change), tuple(map(change, program.results))
    return dataclasses.replace(
        staged, body=body, results=results, outdated=lambda source: [], conditions=(), restless=None
    )
