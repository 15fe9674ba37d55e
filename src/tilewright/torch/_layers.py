"""Modules that stand in for `torch.nn`'s, and are subclasses of them."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from tilewright import ops
from tilewright.ops import _modules as kernels


def _widened_by_autocast(operator: str) -> tuple[str, ...]:
    """The devices on which autocast runs a norm in float32. They differ between versions of PyTorch."""
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    return tuple(name for name in ("cpu", "cuda") if has_rule(f"aten::{operator}", f"Autocast{name.upper()}"))


_WIDE_RMS_NORM, _WIDE_LAYER_NORM = _widened_by_autocast("rms_norm"), _widened_by_autocast("layer_norm")
is_autocasting = torch._C._is_any_autocast_enabled


def _autocast(x: Any, devices: tuple[str, ...]) -> Any:
    """`x` as autocast hands it to a norm."""
    widens = x.device.type in devices and torch.is_autocast_enabled(x.device.type)
    return x.float() if widens and x.dtype in (torch.float16, torch.bfloat16) else x


class RMSNorm(nn.RMSNorm):  # type: ignore[misc]
    """`torch.nn.RMSNorm` as one kernel."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if is_autocasting():
            x = _autocast(x, _WIDE_RMS_NORM)
        return kernels.rms_norm(x, self.weight, self.eps, self.normalized_shape)


class LayerNorm(nn.LayerNorm):  # type: ignore[misc]
    """`torch.nn.LayerNorm` as one kernel."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_autocasting():
            input = _autocast(input, _WIDE_LAYER_NORM)
        return kernels.layer_norm(input, self.weight, self.bias, self.eps, self.normalized_shape)


class Linear(nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear` as one kernel."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return ops.linear(input, self.weight, self.bias)
