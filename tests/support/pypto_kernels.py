"""What the tests of the PyPTO dialect share. Importing the dialect by its full name sets up no device."""

import functools
import inspect

import torch

from support.stagings import Stagings
from tilewright.ascend import pypto

jit = functools.partial(pypto.frontend.jit, runtime_options={"run_mode": pypto.RunMode.NPU})
# Annotations: every axis static, and the first one dynamic.
Fixed = pypto.Tensor()
Rows = pypto.Tensor([pypto.DYNAMIC, ...])
# What an output holds where a kernel has not written.
UNTOUCHED = 77


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def integers(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def shuffled(count, dtype=torch.int32):
    return torch.randperm(count, generator=torch.Generator().manual_seed(count)).to(dtype)


def assert_same(actual, expected):
    expected = torch.as_tensor(expected, dtype=None if torch.is_tensor(expected) else actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def results(function, *tensors):
    """What `function` makes of the tensors in a kernel: valid parts, in tensors of the whole shapes."""
    stagings = Stagings()

    def apply(given):
        made = function(*given)
        return made if isinstance(made, list | tuple) else [made]

    def describe(*given):
        stagings.info([(x.shape, x.dtype.value) for x in apply(given)])

    def store(*given):
        for x, out in zip(apply(given[: len(tensors)]), given[len(tensors) :], strict=True):
            pypto.assemble(x, [0] * x.dim, out)

    kernel_of(describe, len(tensors)).lower(*tensors)
    outs = [
        torch.full(shape, UNTOUCHED).to(getattr(torch, dtype)) for shape, dtype in stagings.records[-1].msg
    ]
    kernel_of(store, len(tensors) + len(outs))(*tensors, *outs)
    return outs


def kernel_of(function, count, annotation=Fixed):
    """`function` takes `*tensors`, which a kernel cannot."""
    kind = inspect.Parameter.POSITIONAL_ONLY
    function.__signature__ = inspect.Signature(
        [inspect.Parameter(f"x{n}", kind, annotation=annotation) for n in range(count)]
    )
    return jit(function)
