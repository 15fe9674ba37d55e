"""Runs a kernel on NumPy arrays by way of any back end, so that one test serves them all."""

import numpy as np
import pytest
import torch

import tilewright as tw
from support.emulated_gpu import DRIVER, DeviceArray
from tilewright.backends.cpu.machine import available_instruction_sets
from tilewright.runtime.trees import flatten, unflatten

GPU = [pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available()
COMPILED = ["cpu", "emulated-cuda", *GPU]
NARROWER_CPUS = [f"cpu-{isa.name}" for isa in available_instruction_sets()[1:]]


def _mapped(value, function):
    leaves = []
    tree = flatten(value, leaves, lambda container: True)
    return unflatten(tree, map(function, leaves))


class Backend:
    def __init__(self, name, monkeypatch, architecture=90):
        self.name = name
        self.kernels = {}
        self.environment = {
            "TILEWRIGHT_INTERPRET": str(int(name == "interpreter")),
            "TILEWRIGHT_ISA": name.partition("cpu-")[2],
        }
        self.monkeypatch = monkeypatch
        if name == "emulated-cuda":
            DRIVER.install(monkeypatch, architecture)

    def __call__(self, function, *args, **kwargs):
        """Each back end has its own copy of a kernel, since a warm one would keep its variants."""
        for name, value in self.environment.items():
            self.monkeypatch.setenv(name, value)
        if function not in self.kernels:
            self.kernels[function] = tw.jit(getattr(function, "__wrapped__", function))
        kernel = self.kernels[function]
        if self.name == "emulated-cuda":
            args, kwargs = _mapped(
                (args, kwargs), lambda x: DeviceArray(x) if isinstance(x, np.ndarray) else x
            )
            return _mapped(kernel(*args, **kwargs), lambda x: x.array if isinstance(x, DeviceArray) else x)
        if self.name in ("cuda", "torch"):
            return _through_torch(kernel, args, kwargs, "cuda" if self.name == "cuda" else "cpu")
        return kernel(*args, **kwargs)


def _through_torch(kernel, args, kwargs, device):
    """Mirrors the memory behind the arrays, so that views keep their strides, offsets and overlaps."""
    mirrors = {}

    def to_torch(array):
        if not isinstance(array, np.ndarray):
            return array
        base = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        if min(array.strides, default=0) < 0 or base.base is not None or not array.flags.writeable:
            pytest.skip("PyTorch has no such view")
        if id(base) not in mirrors:
            raw = base.reshape(-1, order="A").view(np.uint8)
            mirrors[id(base)] = raw, torch.tensor(raw, device=device)
        dtype, size = getattr(torch, array.dtype.name), array.itemsize
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device=device)
        strides, offset = (
            [step // size for step in array.strides],
            (array.ctypes.data - base.ctypes.data) // size,
        )
        return mirrors[id(base)][1].view(dtype).as_strided(array.shape, strides, offset)

    args, kwargs = _mapped((args, kwargs), to_torch)
    result = kernel(*args, **kwargs)
    for raw, mirror in mirrors.values():
        raw[:] = mirror.cpu().numpy()
    return _mapped(result, lambda x: to_numpy(x) if isinstance(x, torch.Tensor) else x)


def to_numpy(tensor):
    dtype = tw.result_type(tensor.dtype).numpy
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    return (
        tensor.cpu()
        .contiguous()
        .reshape(-1)
        .view(torch.uint8)
        .numpy()
        .view(dtype)
        .reshape(tuple(tensor.shape))
    )
