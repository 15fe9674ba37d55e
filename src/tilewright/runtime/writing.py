"""Which arguments a kernel may write to, and what becomes of an input that overlaps one of them."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.entry import overlapping_inputs
from tilewright.errors import ArgumentError, Error
from tilewright.runtime.signature import CallArguments


def not_writable(name: str, reason: str) -> Error:
    return ArgumentError(
        f"cannot write to argument `{name}`: {reason}", "pass a tensor with memory of its own"
    )


def expanded(name: str) -> Error:
    return not_writable(name, "it is expanded, so that several of its elements share one place")


def both_written(name: str, other: str) -> Error:
    return not_writable(name, f"it overlaps `{other}`, which is written too")


def check_writable(call: CallArguments, written: Sequence[int]) -> None:
    for tensor in (call.tensors[leaf] for leaf in written):
        if tensor.protection:
            raise not_writable(tensor.name, tensor.protection)


def separate(call: CallArguments, written: Sequence[int], status: int) -> None:
    """Copy the input that overlaps an output."""
    output, other = (call.input_leaves[number] for number in overlapping_inputs(status))
    name, tensor = call.tensors[output].name, call.tensors[other]
    if output == other:
        raise expanded(name)
    if tensor.view in {call.tensors[leaf].view for leaf in written}:
        raise both_written(name, tensor.name)
    call.replace(other, tensor.copied("it overlaps an output"))
