"""A compiled PyTorch program must give what eager mode does, and share memory in the same way."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support.graphs import as_graph
from support.guarded_memory import GuardedMemory
from support.pretended_gpu import send_tensors

from fuzzing import graph_kernels
from fuzzing.cases import Unsettled
from fuzzing.data import array_maker
from tilewright.torch._backend import entry, repeats

TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-9}


class Outcome(NamedTuple):
    results: list
    arguments: list
    gradients: list
    # For each result, the first argument or result that has the same memory.
    sharing: list


def _tensor(array):
    """A copy with the same strides."""
    like = torch.from_numpy(array)
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).copy_(like)


def run(function, arrays, settings):
    torch.manual_seed(0)
    arguments = list(map(_tensor, arrays))
    # The others can still be written.
    leaves = (
        [x.requires_grad_() for x in arguments[::2] if x.is_floating_point()]
        if "gradients" in settings
        else []
    )
    if "aliases" in settings:
        a, _, w, _, t, *rest = arguments
        arguments = [a, t[-1], w, a[0], t, *rest]
    results = list(function(*arguments))
    if ends := [x for x in results if x.requires_grad]:
        torch.autograd.backward(ends, [torch.arange(x.numel()).view(x.shape).cos().to(x.dtype) for x in ends])
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    storages = [x.untyped_storage().data_ptr() if x.numel() else object() for x in (*arguments, *results)]
    tensors = ([x.detach() for x in group] for group in (results, arguments, gradients))
    return Outcome(*tensors, list(map(storages.index, storages))[len(arguments) :])


def _assert_close(got, want):
    tolerance = max(TOLERANCES.get(x.dtype, 0) for x in (*want.results, *want.arguments))
    for part in ("results", "arguments", "gradients"):
        for number, (x, y) in enumerate(zip(getattr(got, part), getattr(want, part), strict=True)):
            slack = tolerance * (1 + float(y.abs().max())) if y.numel() else 0
            torch.testing.assert_close(x, y, rtol=0, atol=slack, msg=f"{part}[{number}]: {{}}".format)
    assert got.sharing == want.sharing, f"results share memory as {got.sharing}, not {want.sharing}"


def _without_dynamo(function, backend):
    """Dynamo would take most of the time."""
    return lambda *tensors: backend(as_graph(function, tensors), tensors)(*tensors)


class Judge:
    def __init__(self, module, load):
        self.module, self.load, self.settings = module, load, set(module.SETTINGS)
        self.run = functools.partial(run, settings=self.settings)
        try:
            self.expected = [self.run(module.kernel, arrays) for arrays in self._calls()]
        except RuntimeError:  # its writer has not tried the backward of what earlier layers keep
            raise Unsettled from None

    def _calls(self):
        return self.module.calls(array_maker(GuardedMemory("start")))

    def _compare(self, function, backend):
        torch._dynamo.reset()
        if "dynamo" in self.settings:
            compiled = torch.compile(function, backend=backend, dynamic="dynamic" in self.settings)
        else:
            compiled = _without_dynamo(function, backend)
        for arrays, want in zip(self._calls(), self.expected, strict=True):
            _assert_close(self.run(compiled, arrays), want)

    def check(self, backend, memory):
        with pytest.MonkeyPatch.context() as patch:
            if "short layers" in self.settings:
                patch.setattr(repeats, "MIN_STEPS", 2)
                patch.setattr(repeats, "MAX_GRADIENT_BYTES", 0)
            if backend.name == "emulated-cuda":
                send_tensors(patch, backend.architecture)
                memory.side = "start"  # PyTorch aligns what it allocates
            try:
                self._compare(self.load(own=graph_kernels.jitted()).kernel, entry.backend)
            except Exception:
                self._require_settled()
                raise

    def _require_settled(self):
        """PyTorch's own tracing must get it right, and a small change of the arguments must not matter."""
        try:
            self._compare(self.module.kernel, torch._dynamo.lookup_backend("aot_eager"))
            for seed, (arrays, want) in itertools.product(
                range(4), zip(self._calls(), self.expected, strict=True)
            ):
                _assert_close(self.run(self.module.kernel, [_nudged(x, seed) for x in arrays]), want)
        except Exception:
            raise Unsettled from None


def _nudged(array, seed):
    if array.dtype.kind == "f":
        array *= 1 + np.random.default_rng(seed).integers(-8, 9, array.shape) * np.finfo(array.dtype).eps
    return array
