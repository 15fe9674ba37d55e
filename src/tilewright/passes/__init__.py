"""IR to IR: from whole tensors to fused kernels."""

from tilewright.passes.pipeline import optimise
from tilewright.passes.target_info import Limits, Product, Row

__all__ = ["Limits", "Product", "Row", "optimise"]
