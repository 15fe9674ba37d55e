"""Compiles the kernels that try Hopper's instructions on the executor."""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from support import ptx
from tilewright.backends.cuda import nvrtc

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
    "s32": np.int32,
}


def size_of(name):
    return np.dtype(DTYPES[name]).itemsize


@functools.cache
def module(file, definitions="", *changes, assembles=False):
    """Each change is a text and its replacement. With `assembles`, NVIDIA's assembler must accept it too."""
    source = definitions + "".join(
        Path(__file__).with_name(name).read_text() for name in ("hopper.cuh", file)
    )
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    if assembles:
        nvrtc.compile_source(source, nvrtc.options_for(90), "CUBIN")
    return ptx.Module(nvrtc.compile_source(source, ("--gpu-architecture=compute_90a",), "PTX")[0])


def _operand_lists(**counts):
    """For each array of registers, its list in PTX and its constraints. The first array is also written."""
    numbers, lists, constraints = itertools.count(), [], []
    for name, count in counts.items():
        constraints.append(", ".join(f'"{"r" if lists else "+r"}"({name}[{r}])' for r in range(count)))
        lists.append("{" + ", ".join(f"%{next(numbers)}" for _ in range(count)) + "}")
    return lists, constraints


@dataclass(frozen=True)
class Wgmma:
    # PTX's types of D, A and B.
    types: str = "f32.f16.f16"
    n: int = 64
    # "K" or "MN", for the axis that is contiguous in shared memory. A may be in "registers" instead.
    a_order: str = "K"
    b_order: str = "K"
    negates_a: bool = False
    saturates: bool = False

    @property
    def k(self):
        return 32 // size_of(self.types.split(".")[1])

    def definitions(self):
        sums, operands, _ = self.types.split(".")
        words, has_fragment = self.n * size_of(sums) // 8, self.a_order == "registers"
        (d, a), (written, read) = _operand_lists(d=words, a=4 * has_fragment)
        left, right, flag = (f"%{words + 4 * has_fragment + n}" for n in range(3))
        arguments = [d, a if has_fragment else left, right, "p"]
        if sums != "s32":
            arguments += ["-1" if self.negates_a else "1", "1"]
        if size_of(operands) == 2:
            arguments += [
                str(int(order == "MN")) for order in (self.a_order, self.b_order) if order != "registers"
            ]
        name = (
            f"wgmma.mma_async.sync.aligned.m64n{self.n}k{self.k}{'.satfinite' * self.saturates}.{self.types}"
        )
        text = f"{{ .reg .pred p; setp.ne.b32 p, {flag}, 0; {name} {', '.join(arguments)}; }}"
        inputs = ", ".join(filter(None, [read, '"l"(left), "l"(right), "r"(flag)']))
        statement = f'asm volatile("{text}" : {written} : {inputs})'
        return f"#define D_WORDS {words}\n#define MATMUL(d, a, left, right, flag) {statement}\n"

    def module(self, *changes, assembles=False):
        return module("hopper_matmuls.cu", self.definitions(), *changes, assembles=assembles)


def mma_kernel(types, k):
    """`types` are those of D, A and B, and C is as D."""
    sums, operands, _ = types.split(".")
    words = {"d": size_of(sums), "a": k * size_of(operands) // 8, "b": k * size_of(operands) // 16}
    (d, a, b), (written, *read) = _operand_lists(**words)
    text = f"mma.sync.aligned.m16n8k{k}.row.col.{types}.{sums} {d}, {a}, {b}, {d};"
    definitions = "".join(f"#define {name.upper()}_WORDS {count}\n" for name, count in words.items())
    definitions += f'#define MATMUL(d, a, b) asm("{text}" : {written} : {", ".join(read)})\n'
    return module("hopper_matmuls.cu", definitions, assembles=True)["one_mma"]


def small_integers(shape, name, seed=0):
    """Every type holds these exactly, and the sums of their products too."""
    values = np.random.default_rng([seed, *shape]).integers(-4, 5, shape)
    return (40 * abs(values) if name == "u8" else values).astype(DTYPES[name])


def operands_for(types, m, n, k):
    shapes = zip([(m, n), (m, k), (n, k)], types.split("."), strict=True)
    return [small_integers(shape, name, seed) for seed, (shape, name) in enumerate(shapes)]


def exact(c, a, b):
    return c.astype(np.float64) + a.astype(np.float64) @ b.astype(np.float64).T
