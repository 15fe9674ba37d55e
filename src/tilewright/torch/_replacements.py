"""What `patch` puts in place of each kind of module. A patched class derives from one and from the original.

Each asks again at every call whether its kernel applies, since a model can be moved, hooked or given adapters
after it was patched. If not, the original `forward` runs.
"""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from tilewright import ops
from tilewright.torch import _layer_kernels as kernels
from tilewright.torch import _layers, _rotary
from tilewright.torch._products import ours_is_faster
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
        if ours_is_faster(input, weight):
            return ops.linear(input, weight, self.bias)
        return torch.nn.functional.linear(input, weight, self.bias)


class Conv1D(Replacement):
    """GPT-2's linear layer, whose weight is (inputs, outputs)."""

    def forward(self: Any, x: Any) -> Any:
        weight = self.weight
        if ours_is_faster(x, weight):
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
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        # Autograd keeps the results of separate products, which a backward would otherwise compute again.
        if not torch.is_grad_enabled() and _is_bare(gate, x) and _is_bare(up, x) and _is_bare(down, x):
            return kernels.gated_feed_forward(
                x, gate.weight, gate.bias, up.weight, up.bias, down.weight, down.bias, activation
            )
        return down(kernels.gated(gate(x), up(x), activation))


def _is_bare(layer: Any, x: Any) -> bool:
    """Whether a kernel may do the layer's product without calling it."""
    return type(layer).__bases__[0] is Linear and is_unobserved(layer) and ours_is_faster(x, layer.weight)


class GPT2FeedForward(Replacement):
    @staticmethod
    def _fits(module: Any) -> bool:
        return activation_name(getattr(module, "act", None)) is not None

    def forward(self: Any, hidden_states: Any) -> Any:
        activation = activation_name(self.act)
        if activation is None or not kernels_take(hidden_states):
            return self._original.forward(self, hidden_states)
        return self.dropout(self.c_proj(kernels.activated(self.c_fc(hidden_states), activation)))


class Attention(Replacement):
    _knows = staticmethod(_rotary.has_stock_rotary)

    @staticmethod
    def _methods(kind: Any) -> dict[str, Any]:
        return {"forward": _rotary.with_our_rotary(kind.forward)}


def _family(package: str, prefix: str, norm: type[Replacement]) -> dict[str, type[Replacement]]:
    stem = f"transformers.models.{package}.modeling_{package}.{prefix}"
    return {f"{stem}RMSNorm": norm, f"{stem}MLP": GatedFeedForward, f"{stem}Attention": Attention}


REPLACEMENTS: dict[str, type[Replacement]] = {
    "torch.nn.modules.normalization.RMSNorm": RMSNorm,
    "torch.nn.modules.normalization.LayerNorm": LayerNorm,
    "torch.nn.modules.linear.Linear": Linear,
    "transformers.pytorch_utils.Conv1D": Conv1D,
    "transformers.models.gpt2.modeling_gpt2.GPT2MLP": GPT2FeedForward,
    **_family("llama", "Llama", LlamaNorm),
    **_family("qwen2", "Qwen2", LlamaNorm),
    **_family("qwen3", "Qwen3", LlamaNorm),
    **_family("gemma", "Gemma", GemmaNorm),
    **_family("gemma2", "Gemma2", GemmaNorm),
    **_family("gemma3", "Gemma3", GemmaNorm),
}
