"""The operators that stand for every jitted function in PyTorch's dispatcher, and so in its graphs.

`kernel` writes to no argument. `kernel_` does, and has an overload for each number of results, as PyTorch
cannot functionalise an operator that both writes and returns a list.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.errors import ArgumentError
from tilewright.runtime import torch_internals as internals
from tilewright.runtime.dynamo import hidden_from_dynamo
from tilewright.runtime.signature import different_devices
from tilewright.torch._operators import aliases, autograd
from tilewright.torch._operators.descriptions import Described, describe, look_up
from tilewright.torch._operators.lookup import signature_of
from tilewright.torch._operators.observers import is_transformed, is_unobserved, needs_autograd
from tilewright.torch._operators.operations import BoxedFloat, Operation
from tilewright.torch._operators.signatures import AbstractSignature

LIBRARY = torch.library.Library("tilewright", "FRAGMENT")
# Overloads with up to this many results exist from the start, so that a stored graph finds them.
USUAL_RESULTS = 8


def perform(operation: Operation, inputs: Sequence[Any]) -> tuple[AbstractSignature, Sequence[torch.Tensor]]:
    """Runs an operation through DTensor, autograd and the dispatcher. The first two call this again."""
    signature = signature_of(operation, inputs)
    if signature.written:
        signature, inputs = aliases.merge_aliases(signature, inputs)
    tensors = [inputs[number] for number in signature.operation.tensors]
    if is_transformed():
        return signature, autograd.record(signature, inputs, perform)
    if is_unobserved(tensors):
        if needs_autograd(tensors):
            return signature, autograd.record(signature, inputs, perform, is_direct=True)
        return signature, signature.run(inputs)
    sharding = sys.modules.get("torch.distributed.tensor")
    if sharding and any(isinstance(tensor, sharding.DTensor) for tensor in tensors):
        from tilewright.torch._operators.sharding import perform_on_shards

        return signature, perform_on_shards(signature, inputs, perform)
    return signature, _launch(signature, inputs)


def _launch(signature: AbstractSignature, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
    operation = signature.operation
    read = [inputs[number] for number in operation.tensors if number not in signature.written]
    integers, floats = (
        [inputs[number] for number in kind] for kind in (operation.integers, operation.floats)
    )
    if not all(type(number) is float for number in floats):
        read, floats = [*read, *map(_boxed, floats)], []
    if not signature.written:
        return _PURE(describe(signature), read, integers, floats)  # type: ignore[no-any-return]
    written, count = [inputs[number] for number in signature.written], len(signature.dtypes)
    targets = [x.clone() if aliases.is_lost_by_strides(x) else x for x in written]
    results = _writing(count)(describe(signature), read, integers, floats, targets)
    for tensor, target in zip(written, targets, strict=True):
        if target is not tensor:
            tensor.copy_(target)
    return (results,) if count == 1 else results or ()


def _boxed(number: Any) -> torch.Tensor:
    # PyTorch specialises on a symbolic float, unless a tensor is multiplied by it.
    return (
        number.tensor
        if type(number) is BoxedFloat
        else torch.ones((), dtype=torch.float64, device="cpu") * number
    )


def _inputs(
    described: Described,
    read: Sequence[torch.Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
    written: Sequence[torch.Tensor] = (),
) -> list[Any]:
    if len(read) > (count := described.read_count):
        read = [*read[:count], *map(BoxedFloat, read[count:])]
    given, places = [*read, *floats, *integers, *written], described.places
    if len(given) != len(places):
        name = described.operation.name
        raise ArgumentError(f"`{name}` takes {len(places)} tensors and numbers, not {len(given)}")
    return [given[place] for place in places]


def _run(text: str, *arguments: Any) -> Sequence[torch.Tensor]:
    inputs = _inputs(described := look_up(text), *arguments)
    signature = described.signature(inputs)
    return signature.run(inputs)


def _allocate(text: str, *arguments: Any) -> Sequence[torch.Tensor]:
    inputs = _inputs(described := look_up(text), *arguments)
    signature = described.checked(signature_of(described.operation, inputs))
    names, (first, *others) = signature.operation.names, signature.operation.tensors
    like = inputs[first]
    for number in others:
        if inputs[number].device != like.device:
            raise different_devices(names[number], inputs[number].device, names[first], like.device)
    shapes = zip(signature.result_shapes(inputs), signature.dtypes, strict=True)
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in shapes]


def _define(name: str, parameters: str, returns: str, pack: Callable[[Sequence[torch.Tensor]], Any]) -> Any:
    schema = (
        f"{name}(str kernel, Tensor[] tensors, SymInt[] integers, float[] floats{parameters}) -> {returns}"
    )
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.tilewright, packet), overload or "default")

    @hidden_from_dynamo
    def differentiable(keys: Any, text: str, read: Any, integers: Any, floats: Any, *rest: Any) -> Any:
        written = rest[0] if rest else ()
        if needs_autograd([*read, *written]):
            inputs = _inputs(described := look_up(text), read, integers, floats, written)
            signature = described.checked(signature_of(described.operation, inputs))
            return pack(autograd.record(signature, inputs, perform))
        with internals.BelowAutograd():
            results = operator.redispatch(
                keys & internals.keys_after_autograd, text, read, integers, floats, *rest
            )
        if written:
            torch.autograd.graph.increment_version(written)
        return results

    LIBRARY.impl(name, differentiable, "Autograd", with_keyset=True)
    LIBRARY.impl(
        name, hidden_from_dynamo(lambda *arguments: pack(_run(*arguments))), "CompositeExplicitAutograd"
    )
    torch.library.register_fake(operator, lambda *arguments: pack(_allocate(*arguments)), lib=LIBRARY)
    return operator


@functools.cache
def _writing(count: int) -> Any:
    def pack(results: Sequence[torch.Tensor]) -> Any:
        return None if count == 0 else results[0] if count == 1 else tuple(results)

    returns = f"({', '.join(['Tensor'] * count)})"
    return _define(f"kernel_.returns{count}", ", Tensor(a!)[] written", returns, pack)


_PURE = _define("kernel", "", "Tensor[]", list)
for _count in range(USUAL_RESULTS + 1):
    _writing(_count)
