"""The operator library. It is written in the language, and the compiler knows none of it by name."""

from tilewright.ops._activations import gelu, silu_and_mul, softmax
from tilewright.ops._attention import attention, rope
from tilewright.ops._linear import linear, matmul
from tilewright.ops._losses import cross_entropy
from tilewright.ops._norms import fused_add_rmsnorm, layernorm, rmsnorm
from tilewright.ops._serving import gelu_and_mul, qk_norm, rmsnorm_quant

__all__ = [
    "attention",
    "cross_entropy",
    "fused_add_rmsnorm",
    "gelu",
    "gelu_and_mul",
    "layernorm",
    "linear",
    "matmul",
    "qk_norm",
    "rmsnorm",
    "rmsnorm_quant",
    "rope",
    "silu_and_mul",
    "softmax",
]
