"""Which of a patched model's matmuls are ours, and which stay with PyTorch's libraries."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.backends.cpu import machine
from tilewright.torch._models.recognition import PLAIN, is_autocasting, is_supported

# Up to here we read the weights once, where they lie. docs/performance.md has the measurements.
FEW_ROWS = 16


def _slow_in_pytorch() -> tuple[Any, ...]:
    """The dtypes for which it has no matmul that is tuned to this processor."""
    if not torch.cpu._is_avx2_supported():
        return ()
    # With AVX-512, oneDNN takes over bfloat16 and may have instructions for 16 bits that we do not use.
    narrow = () if torch.cpu._is_avx512_supported() else (torch.bfloat16, torch.float16)
    untuned = torch.backends.mkl.is_available() and "AMD" in machine.processor_name()
    return (*narrow, torch.float32) if untuned and narrow else narrow


_SLOW_IN_PYTORCH = _slow_in_pytorch()


def multiplies(weight: Any, x: Any) -> bool:
    """Whether a kernel can."""
    return type(weight) in PLAIN and weight.dtype is x.dtype and weight.layout is torch.strided


def ours_is_faster(x: Any) -> bool:
    # Autocast keeps its narrow copies of the weights, and we would make them on each call.
    if not (is_supported(x) and x.is_cpu and x.ndim) or is_autocasting():
        return False
    if x.dtype in _SLOW_IN_PYTORCH:
        return True
    few = x.numel() <= FEW_ROWS * x.shape[-1]
    if torch.compiler.is_compiling():
        # Asking about a dynamic size would tie the graph to one side of the limit.
        return bool(torch.fx.experimental.symbolic_shapes.statically_known_true(few))
    return bool(few)
