"""The operator library. It is written in the language, and the compiler knows none of it by name."""

from tilewright.ops._activations import gelu, silu_and_mul, softmax
from tilewright.ops._attention import attention, rope
from tilewright.ops._linear import linear, matmul
from tilewright.ops._norms import fused_add_rmsnorm, layernorm, rmsnorm

__all__ = [
    "attention",
    "fused_add_rmsnorm",
    "gelu",
    "layernorm",
    "linear",
    "matmul",
    "rmsnorm",
    "rope",
    "silu_and_mul",
    "softmax",
]
