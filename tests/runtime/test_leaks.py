"""Warm calls leak no memory and no reference. `make leaks` makes a million of each; slow kinds get fewer."""

import ctypes
import gc
import os
import sys

import numpy as np
import pytest
import torch
from support.arrays import bfloat16
from support.asc_harness import global_tensor
from support.pypto_kernels import Rows, jit

import tilewright as tw
from tilewright import ops
from tilewright.ascend import asc

CALLS = int(os.environ.get("LEAK_CALLS", 10_000))
LIBC = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc's count of heap bytes")


class HeapFacts(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def usage(watched):
    """Bytes from malloc, Python's own small blocks, and references."""
    gc.collect()
    sys._clear_type_cache()  # it holds up to 4096 names
    LIBC.mallinfo2.restype = HeapFacts
    counts = LIBC.mallinfo2().counts
    return np.array([counts[4] + counts[7], sys.getallocatedblocks(), *map(sys.getrefcount, watched)])


def growth(function, arguments, calls):
    watched = [*arguments, *(x.dtype for x in arguments if isinstance(x, np.ndarray)), None, True, False]
    for _ in range(100):
        function(*arguments)
    before = usage(watched)
    for _ in range(calls):
        function(*arguments)
    return usage(watched) - before


def is_steady(heap, blocks, *references):
    """The allowances are for caches and free lists, and do not grow with the number of calls."""
    return heap < 16_384 and blocks < 100 and max(map(abs, references)) < 20


def refused(function):
    def call(*arguments):
        try:
            function(*arguments)
        except tw.Error:
            return
        raise AssertionError("it was not refused")

    return call


def into(x, weight, out):
    return ops.rmsnorm(x, weight, out=out)


def with_gradients(x, weight):
    return torch.autograd.grad(ops.rmsnorm(x, weight).sum(), (x, weight))


gather = tw.jit(lambda x, index: x[index])
with_workspace = tw.jit(lambda x, scale: {"centred": (x - tw.mean(x, axis=0)) @ x.mT, "scale": scale * 2})


@jit
def in_pypto(x: Rows, out: Rows):
    out[:] = x + 1.0


@asc.jit
def in_asc(x, out):
    global_tensor(out).set_value(asc.get_block_idx(), global_tensor(x).get_value(0))


def numpy(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


# What is called, on what, and how many times fewer.
CASES = {
    "numpy": (ops.rmsnorm, (numpy(4, 8), numpy(8)), 1),
    "numpy, out=": (into, (numpy(4, 8), numpy(8), numpy(4, 8)), 1),
    "numpy, read-only bfloat16": (ops.softmax, (np.broadcast_to(numpy(8, dtype=bfloat16), (4, 8)),), 1),
    "torch": (ops.rmsnorm, (torch.ones(4, 8), torch.ones(8)), 1),
    "torch, out=": (into, (torch.ones(4, 8), torch.ones(8), torch.ones(4, 8)), 1),
    "a workspace and a dict": (with_workspace, (numpy(4, 8), 0.5), 1),
    "an overlap that is copied": (lambda x, weight: into(x[1:], weight, x[:-1]), (numpy(4, 8), numpy(8)), 20),
    "a failed check": (refused(gather), (numpy(4, 8), np.array([9])), 20),
    "an expanded output": (refused(into), (torch.ones(4, 8), torch.ones(8), torch.ones(8).expand(4, 8)), 20),
    "a wrong shape": (refused(ops.rmsnorm), (numpy(4, 8), numpy(7)), 50),
    "gradients": (with_gradients, (torch.ones(4, 8).requires_grad_(), torch.ones(8).requires_grad_()), 20),
    "pypto": (in_pypto, (torch.ones(4, 8), torch.ones(4, 8)), 10),
    "asc": (lambda x, out: in_asc[2](x, out), (numpy(8), numpy(8)), 10),
}


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """The objects of PyTorch and of earlier tests would make each collection slow."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("case", CASES)
def test_calls_leave_nothing_behind(case):
    function, arguments, fewer = CASES[case]
    grown = growth(function, arguments, calls := CALLS // fewer)
    print(f"{calls} calls: {grown[0]} bytes, {grown[1]} blocks, references {grown[2:]}")
    assert is_steady(*grown)


@pytest.mark.parametrize(
    "leak",
    [lambda x: LIBC.malloc(1), lambda x: ctypes.pythonapi.Py_IncRef(ctypes.py_object(x))],
    ids=["a byte", "a reference"],
)
def test_the_least_leak_is_seen(leak):
    assert not is_steady(*growth(leak, [numpy(1)], 1000))
