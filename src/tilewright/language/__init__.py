"""What `import tilewright as tw` shows. `__all__` is the public surface; every other name is private."""

from math import e, inf, nan, pi

# The modules that `values` works with import it in turn, and this order lets them.
from tilewright.language.values import Tensor

# isort: split
from tilewright.errors import ArgumentError, DTypeError, Error, ShapeError, StagingError, ToolchainError
from tilewright.ir.dtypes import DType, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float16, bfloat16, float32, float64, float8_e4m3fn, float8_e5m2
from tilewright.ir.dtypes import bool_ as bool
from tilewright.language.elementwise import abs, acos, acosh, asin, asinh, atan, atanh, bitwise_invert, ceil, cos, cosh, erf, exp, exp2, expm1, floor, log, log10, log1p, log2, negative, round, rsqrt, sin, sinh, sqrt, tan, tanh, trunc, add, atan2, bitwise_and, bitwise_or, bitwise_xor, copysign, divide, equal, floor_divide, hypot, less, less_equal, maximum, minimum, multiply, not_equal, pow, remainder, subtract, bitwise_left_shift, bitwise_right_shift, sigmoid, logaddexp, fma, nextafter, where, clip, greater, greater_equal, logical_and, logical_or, logical_xor, logical_not, positive, square, reciprocal, sign, signbit, isnan, isinf, isfinite
from tilewright.language.conversion import asarray, astype, finfo, iinfo, isdtype, result_type
from tilewright.language.creation import arange, empty, empty_like, eye, full, full_like, linspace, ones, ones_like, zeros, zeros_like
from tilewright.language.manipulation import broadcast_arrays, broadcast_to, concat, expand_dims, flip, matrix_transpose, moveaxis, permute_dims, repeat, reshape, roll, squeeze, stack, tile, tril, triu, unstack
from tilewright.language.reductions import all, any, count_nonzero, max, mean, min, prod, std, sum, var
from tilewright.language.kernel import Const, jit

newaxis = None

__all__ = ["ArgumentError", "Const", "DType", "DTypeError", "Error", "ShapeError", "StagingError", "Tensor", "ToolchainError", "abs", "acos", "acosh", "add", "all", "any", "arange", "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "bfloat16", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bool", "broadcast_arrays", "broadcast_to", "ceil", "clip", "concat", "copysign", "cos", "cosh", "count_nonzero", "divide", "e", "empty", "empty_like", "equal", "erf", "exp", "exp2", "expand_dims", "expm1", "eye", "finfo", "flip", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "floor", "floor_divide", "fma", "full", "full_like", "greater", "greater_equal", "hypot", "iinfo", "inf", "int16", "int32", "int64", "int8", "isdtype", "isfinite", "isinf", "isnan", "jit", "less", "less_equal", "linspace", "log", "log10", "log1p", "log2", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "matrix_transpose", "max", "maximum", "mean", "min", "minimum", "moveaxis", "multiply", "nan", "negative", "newaxis", "nextafter", "not_equal", "ones", "ones_like", "permute_dims", "pi", "positive", "pow", "prod", "reciprocal", "remainder", "repeat", "reshape", "result_type", "roll", "round", "rsqrt", "sigmoid", "sign", "signbit", "sin", "sinh", "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum", "tan", "tanh", "tile", "tril", "triu", "trunc", "uint16", "uint32", "uint64", "uint8", "unstack", "var", "where", "zeros", "zeros_like"]
