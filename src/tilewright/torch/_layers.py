"""Modules that stand in for `torch.nn`'s, and are subclasses of them."""

from __future__ import annotations

import torch
from torch import nn

from tilewright import ops
from tilewright.ops import _modules as jitted


class RMSNorm(nn.RMSNorm):  # type: ignore[misc]
    """`torch.nn.RMSNorm` as one kernel."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return jitted.rms_norm(x, self.weight, self.eps, self.normalized_shape)


class LayerNorm(nn.LayerNorm):  # type: ignore[misc]
    """`torch.nn.LayerNorm` as one kernel."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return jitted.layer_norm(input, self.weight, self.bias, self.eps, self.normalized_shape)


class Linear(nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear` as one kernel."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return ops.linear(input, self.weight, self.bias)
