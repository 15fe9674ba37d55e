"""Tells whether a module is just what its library ships. Nothing here imports transformers."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

_ACTIVATIONS = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.PytorchGELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.QuickGELUActivation": "gelu_sigmoid",
}
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
has_global_hooks = nn.modules.module._has_any_global_hook


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def is_from(function: Any, module_name: str) -> bool:
    """A function is judged by its globals, since a wrapper copies `__module__`."""
    home = function.__globals__.get("__name__") if inspect.isfunction(function) else type(function).__module__
    return bool(home == module_name)


def has_plain_weights(module: Any) -> bool:
    """Not quantised, pruned, sharded or computed from other parameters."""
    weights = (getattr(module, name, None) for name in ("weight", "bias"))
    return all(
        w is None or (type(w) is nn.Parameter and w.dtype in FLOATS and w.layout == torch.strided)
        for w in weights
    )


def is_unobserved(module: Any) -> bool:
    """Whether calling the module does nothing but run its class's `forward`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def activation_name(module: Any) -> str | None:
    """What a kernel calls this activation, if it may be computed without calling the module."""
    kind = type(module)
    if kind is nn.GELU:
        name = {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
    else:
        name = _ACTIVATIONS.get(full_name(kind))
    return name if name and is_unobserved(module) and not has_global_hooks() else None


def kernels_take(x: Any) -> bool:
    """A patched model may be moved anywhere, or given anything that the original took."""
    return (
        isinstance(x, torch.Tensor)
        and (x.is_cpu or x.is_cuda)
        and x.dtype in FLOATS
        and x.layout == torch.strided
        and not x.is_nested
    )
