"""Handles arguments that share memory with a written one. A graph or a gradient would lose the sharing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewright.errors import ArgumentError
from tilewright.runtime import torch_internals as internals
from tilewright.runtime.tensors import PYTORCH
from tilewright.runtime.writing import both_written, expanded, not_writable
from tilewright.torch._operators.lookup import signature_of
from tilewright.torch._operators.signatures import AbstractSignature


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (base := internals.view_base(tensor)) is None else base


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return base_of(a) is base_of(b) or bool(internals.is_alias_of(a, b))


def _surely_equal(a: Any, b: Any) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return bool(torch.fx.experimental.symbolic_shapes.guard_or_false(a == b))


def _is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or ((a.dtype, a.ndim) == (b.dtype, b.ndim) and shares_storage(a, b) and _lie_alike(a, b))


def _lie_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    steps = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(map(_surely_equal, (a.storage_offset(), *a.shape), (b.storage_offset(), *b.shape))) and all(
        _surely_equal(size, 1) or _surely_equal(left, right) for size, left, right in steps
    )


def is_lost_by_strides(tensor: torch.Tensor) -> bool:
    """Whether functionalisation would miss this view if an operator wrote to it.

    It makes the view again from its base and its strides. That fails if the base has another dtype, or if an
    earlier write has replaced the base by a tensor that is laid out otherwise.
    """
    base: Any = base_of(tensor)
    if base is tensor or not isinstance(base, internals.FunctionalTensor):
        return False
    return base.dtype != tensor.dtype or not _lie_alike(base, base.from_functional())


def merge_aliases(
    signature: AbstractSignature, inputs: Sequence[Any]
) -> tuple[AbstractSignature, Sequence[Any]]:
    """Replaces the arguments that are the same view of written memory by one input."""
    operation = signature.operation
    owners = list(range(len(inputs)))
    for number in operation.tensors:
        tensor = inputs[number]
        owners[number] = next((n for n in signature.written if _is_same_view(inputs[n], tensor)), number)
        if torch.is_grad_enabled() and base_of(tensor) is not base_of(inputs[owners[number]]):
            _check_detached(signature, inputs, owners[number], number)
    kept = list(dict.fromkeys(owners))
    if len(kept) == len(inputs):
        return signature, inputs
    slots = tuple(None if slot is None else kept.index(owners[slot]) for slot in operation.options.slots)
    inputs = [inputs[number] for number in kept]
    return signature_of(operation.varied(slots=slots), inputs), inputs


def _check_detached(signature: AbstractSignature, inputs: Sequence[Any], written: int, other: int) -> None:
    """The two are one view that autograd takes for unrelated. As one input they would share a gradient."""
    names = signature.operation.names
    if inputs[other].requires_grad:
        raise not_writable(names[written], f"it is `{names[other]}` detached, which needs a gradient")
    is_recorded = any(inputs[number].requires_grad for number in signature.operation.tensors)
    if is_recorded and inputs[other].is_floating_point():
        raise ArgumentError(
            f"argument `{names[other]}` is `{names[written]}` detached, which the function writes to",
            f"pass `{names[written]}` itself and use `tw.stop_gradient`, or pass a clone",
        )


def check_recordable(signature: AbstractSignature, inputs: Sequence[Any]) -> None:
    """Raises if autograd cannot record the function's writes.

    A recorded function runs on copies, so the runtime would not see an overlap, and PyTorch would refuse a
    write only after the function has run.
    """
    names = signature.operation.names
    for number in signature.written:
        tensor, base = inputs[number], base_of(inputs[number])
        is_recorded = number not in signature.unrecorded
        if is_recorded and torch.is_grad_enabled() and base.requires_grad and base.is_leaf:
            raise ArgumentError(
                f"cannot write to argument `{names[number]}`: it is, or views, a leaf that needs a gradient",
                "pass a clone of it, or call under `torch.no_grad()`",
            )
        if is_recorded and base is not tensor and internals.creation_meta(tensor).name != "DEFAULT":
            raise ArgumentError(
                f"cannot write to argument `{names[number]}`: autograd does not let this view be changed",
                "take it by slicing, with gradients on, and not by `split`, `chunk` or `unbind`",
            )
        if PYTORCH.is_wrapper(tensor) or tensor.is_meta:
            continue
        if any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
            raise expanded(names[number])
        for other in signature.written:
            if other < number and shares_storage(tensor, inputs[other]):
                # Only addresses are compared, so the memory may be a GPU's.
                a, b = (PYTORCH.abstract(names[n], inputs[n]).as_numpy() for n in (other, number))
                if np.shares_memory(a, b):
                    raise both_written(names[other], names[number])
