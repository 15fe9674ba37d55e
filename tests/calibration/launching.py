"""Compiles a Triton kernel without a GPU, and runs its PTX on the executor as Triton's launcher would."""

from dataclasses import dataclass

import numpy as np
import triton
from support import ptx
from support.ptx.tensor_map import SWIZZLES, tensor_map
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

TYPE_NAMES = {
    **{"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"},
    **{"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5", "int8": "i8", "uint8": "u8", "int32": "i32"},
}


@dataclass
class Descriptor:
    array: np.ndarray
    block: tuple
    # Of shared memory, which only Gluon asks for.
    layout: object = None
    pads_with_nan: bool = False


def _type_of(argument):
    if isinstance(argument, Descriptor):
        layout = f",{argument.layout!r}" if argument.layout else ""
        block = ",".join(map(str, argument.block))
        return f"tensordesc<{TYPE_NAMES[argument.array.dtype.name]}[{block}]{layout}>"
    return f"*{TYPE_NAMES[argument.dtype.name]}" if isinstance(argument, np.ndarray) else "i32"


def _is_aligned(argument):
    if isinstance(argument, Descriptor):
        return False
    return (argument.ctypes.data if isinstance(argument, np.ndarray) else argument) % 16 == 0


def compile_kernel(kernel, architecture, arguments, settings):
    """`settings` are the kernel's constants and Triton's options."""
    constants = {name: value for name, value in settings.items() if name in kernel.arg_names}
    options = {name: value for name, value in settings.items() if name not in constants}
    signature = dict(zip(kernel.arg_names, map(_type_of, arguments), strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    hints = {(n,): [["tt.divisibility", 16]] for n, argument in enumerate(arguments) if _is_aligned(argument)}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, hints)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options)


def _parameters(argument, layouts):
    if not isinstance(argument, Descriptor):
        return [argument]
    array, layout = argument.array, next(layouts)
    options = {"swizzle": SWIZZLES[layout["swizzle"]], "fills_with_nan": argument.pads_with_nan}
    strides = [stride // array.itemsize for stride in array.strides]
    return [tensor_map(array, layout["block_size"], **options), *array.shape, *strides]


def launch(compiled, grid, arguments, *, seed=0, edit=lambda text: text):
    """`edit` can plant a fault in the PTX."""
    facts, layouts = compiled.metadata, iter(compiled.metadata.tensordesc_meta or ())
    parameters = [parameter for argument in arguments for parameter in _parameters(argument, layouts)]
    scratch_pointers = 0, 0
    ptx.Module(edit(compiled.asm["ptx"]))[facts.name](
        *parameters,
        *scratch_pointers,
        memory=[argument.array for argument in arguments if isinstance(argument, Descriptor)],
        grid=(grid[0] * facts.num_ctas, *grid[1:]),
        block=32 * facts.num_warps,
        shared_bytes=facts.shared,
        seed=seed,
        allows_bank_conflicts=True,
    )
