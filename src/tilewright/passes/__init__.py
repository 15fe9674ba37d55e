"""IR to IR: from whole tensors to fused kernels."""

from tilewright.passes.limits import Limits, Row
from tilewright.passes.pipeline import optimise

__all__ = ["Limits", "Row", "optimise"]
