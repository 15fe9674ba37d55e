"""Replacements for the attention modules of Llama and its relatives.

Decoding one token is mostly overhead, so the usual case of it is two kernel calls around the cache's update.
Every other call runs the module's own `forward`, with our rotary embedding.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from tilewright.ops import _modules as kernels
from tilewright.torch import _products, _rotary
from tilewright.torch._recognition import full_name, has_global_hooks, is_from
from tilewright.torch._replacements import GemmaNorm, LlamaNorm, Replacement, bare_linear, is_bare

# Older releases of transformers call the cache `past_key_values`.
_READ = {"hidden_states", "position_embeddings", "attention_mask", "cache", "past_key_values"}
_KNOWN = frozenset(_READ | {"position_ids", "cache_position", "use_cache"})
_NO_NORMS = (None, None, 0.0, "")


class Attention(Replacement):
    _knows = staticmethod(_rotary.has_stock_rotary)

    @staticmethod
    def _methods(kind: Any) -> dict[str, Any]:
        return {"_general_forward": _rotary.with_our_rotary(kind.forward)}

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args or torch.is_grad_enabled() or torch.compiler.is_compiling()):
            result = _decode(self, kwargs)
            if result is not None:
                return result, None
        return self._general_forward(*args, **kwargs)

    def _head_norms(self, x: Any) -> tuple[Any, ...] | None:
        """The weights for queries and keys, their eps and their family, or `None` if they must be called."""
        return _NO_NORMS


class NormedAttention(Attention):
    def _head_norms(self: Any, x: Any) -> tuple[Any, ...] | None:
        q, k = self.q_norm, self.k_norm
        for kind, eps, family in ((LlamaNorm, "variance_epsilon", "llama"), (GemmaNorm, "eps", "gemma")):
            if is_bare(q, kind) and is_bare(k, kind) and getattr(q, eps) == getattr(k, eps):
                weights = q.weight, k.weight
                fit = all(_products.multiplies(weight, x) for weight in weights)
                return (*weights, getattr(q, eps), family) if fit else None
        return None


def _decode(module: Any, given: dict[str, Any]) -> Any:
    """The output for one new token of each sequence, or `None`, with nothing changed, for any other call."""
    x: Any = given.get("hidden_states")
    angles, mask = given.get("position_embeddings"), given.get("attention_mask")
    cache: Any = given.get("cache", given.get("past_key_values"))
    if not (_products.ours_is_faster(x) and x.ndim == 3 and angles and _is_plain(module, given, cache)):
        return None
    (batch, length, _), (cos, sin), size = x.shape, angles, module.head_dim
    if length != 1 or batch > _products.FEW_ROWS or cos.dtype != x.dtype or cos.shape[1:] != (1, size):
        return None
    if not (mask is None or (type(mask) is torch.Tensor and mask.ndim == 4 and mask.shape[1:3] == (1, 1))):
        return None
    q, k, v, o = (
        bare_linear(module._modules.get(name), x) for name in ("q_proj", "k_proj", "v_proj", "o_proj")
    )
    norms = module._head_norms(x)
    if not (q and k and v and o and norms):
        return None

    queries, keys, values = kernels.rotated_heads(x, *q, *k, *v, cos, sin, *norms)
    # Queries that share their keys read them once, if that leaves work for every thread.
    together = batch * keys.shape[1] >= torch.get_num_threads()
    keys, values = cache.update(keys, values, module.layer_idx)
    if mask is not None:
        mask = mask[..., : keys.shape[2]]
    return kernels.attend_and_project(queries, keys, values, mask, module.scaling, *o, together)


def _is_plain(module: Any, given: dict[str, Any], cache: Any) -> bool:
    """Whether the module would update a growing cache and call PyTorch's attention, and no more."""
    home = sys.modules[module._original.__module__]
    return bool(
        all(value is None or value is False for name, value in given.items() if name not in _KNOWN)
        and full_name(type(cache)) == "transformers.cache_utils.DynamicCache"
        and module.config._attn_implementation == "sdpa"
        and is_from(home.ALL_ATTENTION_FUNCTIONS["sdpa"], "transformers.integrations.sdpa_attention")
        and is_from(home.apply_rotary_pos_emb, home.__name__)
        and vars(module).get("attn_logit_softcapping") is None
        and not (module.training and module.attention_dropout)
        and not has_global_hooks()
    )
