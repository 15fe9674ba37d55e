"""What an observer is told of compilations, and why a kernel was compiled again."""

import numpy as np
import pytest
import torch
from support.emulated_gpu import DRIVER, DeviceArray

import tilewright as tw
from tilewright.runtime import events

SCALE = 2.0


class Recorder(events.Observer):
    def __init__(self):
        self.compilations, self.sizes, self.for_gpu = [], [], []

    def compiled(self, compilation, lower_for):
        self.compilations.append(compilation)
        self.for_gpu += [lower_for("cuda:sm_90")] if compilation.origin.name == "doubled" else []

    def wrap(self, compilation, entry):
        def launch(*arguments):
            if not (status := entry(*arguments)):
                self.sizes.append(compilation.sizes(arguments))
            return status

        return launch

    def why(self):
        return [(str(reason.cause), reason.text) for reason in self.compilations[-1].reasons]


@pytest.fixture
def seen():
    with events.observing(recorder := Recorder()):
        yield recorder


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def test_an_observer_sees_each_compilation_and_each_launch(seen):
    @tw.jit
    def doubled(x, exact=True):
        return x * 2

    assert (doubled(ones(3, 8)) == 2).all() and (doubled(ones(5, 8)) == 2).all()
    [first] = seen.compilations
    assert (first.origin.file, first.origin.line) == (__file__, doubled.__wrapped__.__code__.co_firstlineno)
    assert list(map(str, first.arguments)) == ["x: float32[3, 8]", "exact=True"]
    assert first.reasons == () and first.seconds > 0 and first.lowered.launches == 1
    assert "__global__" in seen.for_gpu[0].source
    assert seen.sizes == [{"n0": 3}, {"n0": 5}]


def scaled(x, out, negate=False):
    if x.shape[0] > 100:
        x = x + 1
    out[...] = (-x if negate else x) * SCALE


SAME = ones(4, 8)
CHANGES = {
    "dtype": ((ones(4, 8, dtype=np.float64), ones(4, 8)), "`x` is float64, not float32"),
    "rank": ((ones(4, 8), ones(1, 4, 8)), "`out` has rank 3, not 2"),
    "width": ((ones(4, 9), ones(4, 9)), "`x` has width 9, not 8"),
    "layout": ((ones(8, 4).T, ones(4, 8)), "`x` has the strides (1, 4), and was contiguous"),
    "aliasing": ((SAME, SAME), "`out` is the same view as `x`"),
    "constant": ((ones(4, 8), ones(4, 8), True), "`negate` is True, not False"),
    "guard": ((ones(200, 8), ones(200, 8)), "`x.shape[0]` is 200, and the guard `x.shape[0] <= 100` fails"),
    "type": ((torch.ones(4, 8), ones(4, 8)), "`x` is of type Tensor, and was of type ndarray"),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_second_compilation_names_its_cause(seen, cause):
    kernel, (arguments, text) = tw.jit(scaled), CHANGES[cause]
    kernel(ones(4, 8), ones(4, 8))
    kernel(*arguments)
    assert seen.why()[0] == (cause, text)
    assert {found for found, _ in seen.why()} == {cause}


def test_a_changed_global_is_named(seen, monkeypatch):
    kernel = tw.jit(scaled)
    kernel(ones(4, 8), ones(4, 8))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    kernel(ones(4, 8), ones(4, 8))
    assert seen.why() == [("global", "`SCALE` has changed")]


def test_a_kernel_that_is_defined_again_says_so(seen):
    kernels = [tw.jit(lambda x: x + 1) for _ in range(2)]
    for kernel in kernels:
        kernel(ones(4, 8))
    assert seen.why() == [("other", "its definition ran again, which makes a new kernel")]


def test_alignment_is_a_cause_on_a_gpu(seen, monkeypatch):
    DRIVER.install(monkeypatch)
    kernel, memory = tw.jit(lambda x: x + 1), ones(64)
    start = -memory.ctypes.data // 4 % 8
    kernel(DeviceArray(memory[start : start + 16]))
    kernel(DeviceArray(memory[start + 1 : start + 17]))
    [(cause, text)] = seen.why()
    assert cause == "alignment" and text.startswith("`x` is aligned to 4 bytes, not ")
