"""What `patch` puts in place of each kind of module. A patched class derives from one and from the original.

Each asks again at every call whether its kernel applies, since a model can be moved, hooked or given adapters
after it was patched. If not, the original `forward` runs.
"""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from tilewright import ops
from tilewright.ops import _modules as kernels
from tilewright.torch import _layers
from tilewright.torch._products import multiplies, ours_is_faster
from tilewright.torch._recognition import (
    activation_name,
    has_plain_weights,
    is_from,
    is_unobserved,
    kernels_take,
)


class Replacement:
    _original: ClassVar[Any]
    # A public module that the patched class is also an instance of.
    _drop_in: ClassVar[type | None] = None

    @staticmethod
    def _knows(kind: Any) -> bool:
        """Whether the class is as its library wrote it."""
        return is_from(kind.forward, kind.__module__)

    @staticmethod
    def _fits(module: Any) -> bool:
        return has_plain_weights(module)

    @staticmethod
    def _methods(kind: Any) -> dict[str, Any]:
        return {}

    def _get_name(self) -> str:
        return f"tilewright.{type(self).__name__}"


class RMSNorm(Replacement):
    _drop_in = _layers.RMSNorm

    def forward(self: Any, x: Any) -> Any:
        return (_layers.RMSNorm if kernels_take(x) else self._original).forward(self, x)


class LayerNorm(Replacement):
    _drop_in = _layers.LayerNorm

    def forward(self: Any, input: Any) -> Any:
        return (_layers.LayerNorm if kernels_take(input) else self._original).forward(self, input)


class Linear(Replacement):
    _drop_in = _layers.Linear

    def forward(self: Any, input: Any) -> Any:
        weight = self.weight
        if ours_is_faster(input) and multiplies(weight, input):
            return ops.linear(input, weight, self.bias)
        return torch.nn.functional.linear(input, weight, self.bias)


class Conv1D(Replacement):
    """GPT-2's linear layer, whose weight is (inputs, outputs)."""

    def forward(self: Any, x: Any) -> Any:
        weight = self.weight
        if ours_is_faster(x) and multiplies(weight, x):
            return kernels.transposed_linear(x, weight, self.bias)
        return self._original.forward(self, x)


class LlamaNorm(Replacement):
    def forward(self: Any, hidden_states: Any) -> Any:
        if kernels_take(hidden_states):
            return kernels.llama_norm(hidden_states, self.weight, self.variance_epsilon)
        return self._original.forward(self, hidden_states)


class GemmaNorm(Replacement):
    @staticmethod
    def _fits(module: Any) -> bool:
        norm = getattr(getattr(module, "_norm", None), "__func__", None)
        return has_plain_weights(module) and is_from(norm, type(module).__module__)

    def forward(self: Any, x: Any) -> Any:
        if kernels_take(x):
            return kernels.gemma_norm(x, self.weight, self.eps)
        return self._original.forward(self, x)


class GatedFeedForward(Replacement):
    @staticmethod
    def _fits(module: Any) -> bool:
        return activation_name(getattr(module, "act_fn", None)) is not None

    def forward(self: Any, x: Any) -> Any:
        activation = activation_name(self.act_fn)
        if activation is None or not kernels_take(x):
            return self._original.forward(self, x)
        # Autograd keeps the results of separate products, which a backward would otherwise compute again.
        if not torch.is_grad_enabled() and ours_is_faster(x):
            layers = self._modules
            gate, up, down = (
                bare_linear(layers.get(name), x) for name in ("gate_proj", "up_proj", "down_proj")
            )
            if gate and up and down:
                return kernels.gated_feed_forward(x, *gate, *up, *down, activation)
        return self.down_proj(kernels.gated(self.gate_proj(x), self.up_proj(x), activation))


def is_bare(module: Any, kind: type[Replacement]) -> bool:
    """Whether a kernel may do the module's work without calling it."""
    return type(module).__bases__[:1] == (kind,) and is_unobserved(module)


def bare_linear(layer: Any, x: Any) -> tuple[Any, Any] | None:
    """Its weight and bias, if it need not be called."""
    if not is_bare(layer, Linear):
        return None
    # Several times faster than `layer.weight`.
    parameters = layer._parameters
    weight = parameters.get("weight")
    return (weight, parameters["bias"]) if multiplies(weight, x) and "bias" in parameters else None


class GPT2FeedForward(Replacement):
    @staticmethod
    def _fits(module: Any) -> bool:
        return activation_name(getattr(module, "act", None)) is not None

    def forward(self: Any, hidden_states: Any) -> Any:
        activation = activation_name(self.act)
        if activation is None or not kernels_take(hidden_states):
            return self._original.forward(self, hidden_states)
        return self.dropout(self.c_proj(kernels.activated(self.c_fc(hidden_states), activation)))
