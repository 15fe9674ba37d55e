"""`asc.adv`, the library of functions that are made of several instructions."""

from tilewright.ascend.asc._errors import refuse_others
from tilewright.ascend.asc.adv import _math
from tilewright.ascend.asc.adv._math import QuantConfig, axpy, exp, quant, swiglu
from tilewright.ascend.asc.adv._matmul import Matmul, register_matmul
from tilewright.ascend.asc.adv._matmul_setup import MatmulConfig, MatmulType
from tilewright.ascend.asc.adv._rows import RmsNormTiling, SoftmaxTiling, rmsnorm, softmax
from tilewright.ascend.asc.adv._tiling import TCubeTiling

__all__ = [
    "Matmul", "MatmulConfig", "MatmulType", "QuantConfig", "RmsNormTiling", "SoftmaxTiling", "TCubeTiling",
    "axpy", "exp", "quant", "register_matmul", "rmsnorm", "softmax", "swiglu",
]  # fmt: skip
__all__ += _math.FUNCTIONS
globals().update(_math.FUNCTIONS)
__getattr__ = refuse_others("asc.adv")
