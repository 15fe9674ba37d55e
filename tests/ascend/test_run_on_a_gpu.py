"""`tilewright run --device cuda`, with PyTorch told of a GPU and the emulated one in its place."""

import os
import subprocess
import sys

from support import ROOT, TESTS

PRETENCE = """
import atexit, sys
import pytest, torch
from support.emulated_gpu import DRIVER, DeviceArray
from tilewright import cli

class OnGpu(DeviceArray):
    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: torch.from_numpy(self.array).dtype)

    def view(self, shape):
        return OnGpu(self.array.reshape(shape))

    @classmethod
    def __torch_function__(cls, function, types, args, kwargs=None):
        return function(*(torch.from_numpy(x.array) if isinstance(x, cls) else x for x in args))

def at_exit():
    print(len(DRIVER.launches), "launches")
    import asc
    try:
        asc.jit(lambda: None)[1]()
    except Exception as error:
        print(error)

DRIVER.install(pytest.MonkeyPatch())
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.Tensor.cuda = lambda tensor: OnGpu(tensor.numpy().copy())
atexit.register(at_exit)
cli.main()
"""


def test_the_pypto_example_runs_there_and_an_asc_kernel_is_refused():
    example = ROOT / "examples" / "pypto_softmax.py"
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", PRETENCE, "run", "--device", "cuda", example]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
    assert "on npu:0, right for 1, 37 and 1000 rows\n3 launches\nan asc kernel runs only on the CPU" in output
