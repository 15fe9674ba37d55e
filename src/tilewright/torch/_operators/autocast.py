"""Autocast at a kernel's border. Within the kernel, staging applies it to matmuls and to the operators.

An argument that is nothing but a matmul's operand is converted before the call, so that a result which takes
its dtype from it follows too, as with `torch.nn.functional.linear`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.errors import Error
from tilewright.ir import ops
from tilewright.staging.modes import Modes
from tilewright.torch._operators.lookup import outline_of
from tilewright.torch._operators.operations import Abstract, Operation
from tilewright.torch._operators.signatures import Outline

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


def planned(operation: Operation, inputs: Sequence[Any]) -> tuple[Operation, dict[int, torch.dtype]]:
    """The operation to run, and the dtypes to convert inputs to."""
    modes = operation.options.modes
    assert modes.products
    dtype = getattr(torch, modes.products.name)
    eligible = [number for number in operation.tensors if inputs[number].dtype in _ELIGIBLE]
    # A kernel may insist on one dtype for its operands, or on float32 for some argument.
    for numbers in (eligible, ()):
        with contextlib.suppress(Error):
            outline = outline_of(operation, abstract(inputs, dict.fromkeys(numbers, dtype)))
            # With autocast switched off inside the kernel, a matmul needs its operands as they were given.
            operands = set() if outline.staged.modes.switches_autocast else _operands(outline)
            casts = {number: dtype for number in eligible if number in operands}
            use = outline_of(operation, abstract(inputs, casts)).staged.modes
            if use.follows_autocast or use.asked or use.switches_autocast:
                return operation, casts
            return operation.varied(modes=Modes(modes.device, None, modes.grad, modes.inference)), casts
    return operation, {}


def abstract(inputs: Sequence[Any], casts: dict[int, torch.dtype]) -> list[Any]:
    return [Abstract(x.shape, casts[number]) if number in casts else x for number, x in enumerate(inputs)]


def _operands(outline: Outline) -> set[int]:
    """The inputs that only matmuls read."""
    if "operands" not in outline.notes:
        sources: dict[ops.Op, set[ops.Buffer]] = {}
        multiplied: set[ops.Buffer] = set()
        otherwise = ops.written_buffers(outline.program.body)
        for op in ops.walk(outline.program.body):
            reached = set[ops.Buffer]().union(*(sources.get(operand, ()) for operand in op.operands))
            if isinstance(op, ops.Read):
                sources[op] = {op.buffer}
            if isinstance(op, ops.Reindex | ops.Cast | ops.Choose):
                sources[op] = reached
            else:
                (multiplied if isinstance(op, ops.Matmul) else otherwise).update(reached)
        only = {number for number, buffer in outline.buffers.items() if buffer in multiplied - otherwise}
        outline.notes["operands"] = only
    found: set[int] = outline.notes["operands"]
    return found
