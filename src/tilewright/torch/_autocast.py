"""Autocast. A kernel's matrix products take their operands in the autocast dtype, and nothing else changes.

An argument that is nothing but such an operand is converted before the call, so that a result which takes its
dtype from it follows too, as with `torch.nn.functional.linear`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.errors import Error
from tilewright.ir import ops
from tilewright.ir.dtypes import as_dtype
from tilewright.torch._operations import Abstract, Operation
from tilewright.torch._outlines import Outline

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


def applied(operation: Operation, inputs: Sequence[Any]) -> tuple[Operation, list[Any]]:
    operation, casts = planned(operation, inputs)
    return operation, [x.to(casts[number]) if number in casts else x for number, x in enumerate(inputs)]


def planned(operation: Operation, inputs: Sequence[Any]) -> tuple[Operation, dict[int, torch.dtype]]:
    """The operation to run, and the dtypes to convert inputs to."""
    device = inputs[operation.tensors[0]].device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return operation, {}
    dtype = torch.get_autocast_dtype(device)
    eligible = [number for number in operation.tensors if inputs[number].dtype in _ELIGIBLE]
    lowered = operation.varied(products=as_dtype(dtype))
    # A kernel may insist on one dtype for its operands, or on float32 for some argument.
    for numbers in (eligible, ()):
        with contextlib.suppress(Error):
            operands = _operands(lowered.outline(converted(inputs, dict.fromkeys(numbers, dtype))))
            if operands is None:
                return operation, {}
            casts = {number: dtype for number in eligible if number in operands}
            lowered.outline(converted(inputs, casts))
            return lowered, casts
    return lowered, {}


def converted(inputs: Sequence[Any], casts: dict[int, torch.dtype]) -> list[Any]:
    return [Abstract(x.shape, casts[number]) if number in casts else x for number, x in enumerate(inputs)]


def _operands(outline: Outline) -> set[int] | None:
    """The inputs that only products read, or `None` if there is no product."""
    if "operands" not in outline.notes:
        sources: dict[ops.Op, set[ops.Buffer]] = {}
        multiplied: set[ops.Buffer] = set()
        otherwise = ops.written_buffers(outline.program.body)
        has_product = False
        for op in ops.walk(outline.program.body):
            reached = set[ops.Buffer]().union(*(sources.get(operand, ()) for operand in op.operands))
            if isinstance(op, ops.Load):
                sources[op] = {op.buffer}
            if isinstance(op, ops.Reindex | ops.Cast | ops.Choose):
                sources[op] = reached
            else:
                has_product |= isinstance(op, ops.Matmul)
                (multiplied if isinstance(op, ops.Matmul) else otherwise).update(reached)
        only = {number for number, buffer in outline.buffers.items() if buffer in multiplied - otherwise}
        outline.notes["operands"] = only if has_product else None
    found: set[int] | None = outline.notes["operands"]
    return found
