"""IR to IR: from whole tensors to fused kernels."""

from tilewright.passes.limits import Limits, Product, Row
from tilewright.passes.pipeline import optimise

__all__ = ["Limits", "Product", "Row", "optimise"]
