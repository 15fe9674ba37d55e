"""IR to IR: from whole tensors to fused kernels."""

from tilewright.passes.pipeline import optimise
from tilewright.passes.target_info import MatmulShape, Row, TargetInfo

__all__ = ["MatmulShape", "Row", "TargetInfo", "optimise"]
