"""Which parts of PyTorch have to see a call."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

from tilewright.runtime.tensors import PYTORCH

_functorch, _dispatch_modes = torch._C._functorch, torch.utils._python_dispatch


def needs_autograd(tensors: Sequence[torch.Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def is_transformed() -> bool:
    """By a transform that takes an `autograd.Function`. `functionalize` takes operators instead."""
    if not torch._C._are_functorch_transforms_active():
        return False
    return bool(_functorch.peek_interpreter_stack().key() != _functorch.TransformType.Functionalize)


def is_unobserved(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the dispatcher would only pass the call on, which takes longer than a small kernel."""
    for tensor in tensors:
        if tensor.is_meta or tensor._is_zerotensor() or PYTORCH.is_wrapper(tensor):
            return False
    return not (_dispatch_modes._is_in_torch_dispatch_mode or torch._C._are_functorch_transforms_active())
