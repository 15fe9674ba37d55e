"""Takes a call that PyTorch wants to see through autocast, sharding, autograd and the dispatcher."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from tilewright.errors import ArgumentError, StagingError
from tilewright.runtime.constants import NotConstant, freeze
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.signature import Role, frozen_constants
from tilewright.runtime.tensors import PYTORCH, symbolic_type
from tilewright.runtime.trees import contains, flatten, unflatten
from tilewright.runtime.variant_cache import VariantCache
from tilewright.torch import _aliases, _autograd, _modes, _operators
from tilewright.torch._operations import Operation
from tilewright.torch._outlines import Outline

_NATIVE = {
    Role.TENSOR: (torch.Tensor,),
    Role.INTEGER: (int, torch.SymInt),
    Role.FLOAT: (float, torch.SymFloat),
}
_dispatch_modes = torch.utils._python_dispatch


def interceptor(dispatcher: Dispatcher, variant_cache: VariantCache) -> Callable[..., Any]:
    constants = [leaf for leaf, role in enumerate(variant_cache.roles) if role is Role.CONSTANT]
    # The dispatcher owns them, and drops one when an object among its constants has gone.
    operations: weakref.WeakValueDictionary[Hashable, Operation] = weakref.WeakValueDictionary()
    # It follows from the types of the leaves, which a variant cache fixes.
    is_native = False

    def intercept(*leaves: Any) -> Any:
        nonlocal is_native
        try:
            key = tuple([freeze(leaves[leaf]) for leaf in constants])
        except NotConstant:
            leaves = tuple(with_static_constants(variant_cache, leaves))
            key = tuple(frozen_constants(variant_cache.names, variant_cache.roles, leaves))
        if (operation := operations.get(key)) is None:
            operation = Operation.of(dispatcher, variant_cache, leaves)
            kinds = zip(operation.first_leaves, operation.roles, strict=True)
            is_native = all(_is_native(leaves[leaf], role) for leaf, role in kinds)
            operations[key] = operation
        inputs = [leaves[leaf] for leaf in operation.first_leaves]
        if not is_native:
            inputs = list(map(_converted, operation.names, operation.roles, inputs))
        if torch._C._is_tracing() or True in [inputs[number].is_nested for number in operation.tensors]:
            return NotImplemented  # the runtime refuses it
        operation, casts = _modes.bound(operation, inputs)
        if not is_native:
            inputs = _recordable(operation, inputs, leaves)
        if torch._C._is_any_autocast_enabled() and not operation.options.modes.products:
            tensors = [inputs[number] for number in operation.tensors]
            if is_unobserved(tensors) and not _autograd.is_needed(tensors):
                return NotImplemented  # so it gets a variant of its own
        outline, results = perform(operation, _modes.converted(inputs, casts))
        if outline.staged.effects:
            write_to_objects(outline)
        return outline.returned(leaves, results)

    return intercept


def write_to_objects(outline: Outline) -> None:
    """Makes the kernel's writes to Python objects, once for each call by the user."""
    assert outline.staged.effects
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if tracing and tracing.get_proxy_mode():
        raise untraceable_writes(outline)
    outline.staged.effects()


def untraceable_writes(outline: Outline) -> StagingError:
    return StagingError(
        f"`{outline.operation.name}` changes a Python object, which a graph cannot do in each call",
        "change it outside the kernel",
    )


def with_static_constants(variant_cache: VariantCache, leaves: Sequence[Any]) -> list[Any]:
    """A symbolic number is given its value where the kernel is compiled for that."""

    def static(value: Any) -> Any:
        items: list[Any] = []
        tree = flatten(value, items, lambda container: contains(container, symbolic_type))
        return unflatten(tree, (kind(item) if (kind := symbolic_type(item)) else item for item in items))

    return [
        static(x) if role is Role.CONSTANT else x for x, role in zip(leaves, variant_cache.roles, strict=True)
    ]


def _is_native(value: Any, role: Role) -> bool:
    return isinstance(value, torch.Tensor) if role is Role.TENSOR else type(value) in _NATIVE[role]


def _converted(name: str, role: Role, value: Any) -> Any:
    if _is_native(value, role):
        return value
    if role is not Role.TENSOR:
        return int(value) if role is Role.INTEGER else float(value)
    try:
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else torch.from_dlpack(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ArgumentError(
            f"PyTorch has to record this call, but cannot take argument `{name}`: {error}",
            "pass a PyTorch tensor",
        ) from None


def _recordable(operation: Operation, inputs: list[Any], leaves: Sequence[Any]) -> list[Any]:
    """Another library's array carries no gradient, and no version to show a change before the backward."""
    foreign = [n for n in operation.tensors if inputs[n] is not leaves[operation.first_leaves[n]]]
    if not (foreign and _autograd.is_needed([inputs[number] for number in operation.tensors])):
        return inputs
    written = (outline := operation.outline(inputs)).written
    for number in written:
        if number in foreign and number not in outline.unrecorded and inputs[number].is_floating_point():
            raise ArgumentError(
                f"cannot write to argument `{operation.names[number]}`: it would lose the gradient",
                "pass a PyTorch tensor, or call under `torch.no_grad()`",
            )
    places = {inputs[number].data_ptr() for number in written if number in foreign}
    return [x.clone() if n in foreign and x.data_ptr() not in places else x for n, x in enumerate(inputs)]


def perform(operation: Operation, inputs: Sequence[Any]) -> tuple[Outline, Sequence[torch.Tensor]]:
    outline = operation.outline(inputs)
    if outline.written:
        outline, inputs = _aliases.merged(outline, inputs)
    tensors = [inputs[number] for number in outline.operation.tensors]
    if _autograd.is_transformed():
        return outline, _autograd.record(outline, inputs)
    if is_unobserved(tensors):
        if _autograd.is_needed(tensors):
            return outline, _autograd.record(outline, inputs, is_direct=True)
        return outline, outline.operation.run(outline, inputs)
    sharding = sys.modules.get("torch.distributed.tensor")
    if sharding and any(isinstance(tensor, sharding.DTensor) for tensor in tensors):
        from tilewright.torch._sharding import perform_on_shards

        return outline, perform_on_shards(outline, inputs)
    return outline, _operators.launch(outline, inputs)


def is_unobserved(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the dispatcher would only pass the call on, which takes longer than a small kernel."""
    for tensor in tensors:
        if tensor.is_meta or tensor._is_zerotensor() or PYTORCH.is_wrapper(tensor):
            return False
    return not (_dispatch_modes._is_in_torch_dispatch_mode or torch._C._are_functorch_transforms_active())
