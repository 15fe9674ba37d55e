"""The operator library. It is written in the language, and the compiler knows none of it by name."""

from tilewright.ops._activations import gelu, silu_and_mul, softmax
from tilewright.ops._norms import fused_add_rmsnorm, layernorm, rmsnorm

__all__ = ["fused_add_rmsnorm", "gelu", "layernorm", "rmsnorm", "silu_and_mul", "softmax"]
