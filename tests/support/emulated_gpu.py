"""A CUDA driver and a tensor library for a GPU that is not there.

Everything that ships runs as it is: dispatch, the entry point, its launch code and the kernels' text. Only
NVRTC is swapped for the host's C++ compiler, and the driver for the functions below.
"""

import ctypes
import os
import re
import subprocess
import tempfile
import types
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support.emulated_blas import Blas
from tilewright.backends.cuda import blas, driver, nvrtc
from tilewright.backends.target import Build
from tilewright.ir.dtypes import DTYPES
from tilewright.runtime.tensors import NUMPY
from tilewright.runtime.tensors.dlpack import Exporter, tensor_address

EMULATION = Path(__file__).with_name("emulation.h")
INVALID_VALUE, INVALID_CONTEXT = 1, 201
ERROR_NAMES = {
    1: b"CUDA_ERROR_INVALID_VALUE",
    201: b"CUDA_ERROR_INVALID_CONTEXT",
    700: b"ILLEGAL_ADDRESS",
    702: b"DEADLOCK",
    710: b"CUDA_ERROR_ASSERT",
    716: b"MISALIGNED",
    999: b"BANK_CONFLICT",
}
Hook = CFUNCTYPE(None)


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", POINTER(c_int)),
        ("attribute_count", c_uint32),
    )


@dataclass
class Launch:
    device: int
    stream: int
    blocks: int
    threads: int
    dependent: bool
    shared_bytes: int


def host_build(source, architecture):
    exported = re.sub(r"^(tilewright_\w+)\(.*?^}\n", r"\g<0>EXPORT(\1)\n", source, flags=re.M | re.S)
    text = EMULATION.read_text() + exported

    def run():
        with tempfile.TemporaryDirectory() as folder:
            flags = [
                "-std=c++17",
                "-O0",
                "-w",
                "-ffp-contract=off",
                "-fno-strict-aliasing",
                "-shared",
                "-fPIC",
            ]
            output = Path(folder, "kernel.so")
            command = [os.environ.get("CXX", "c++"), *flags, "-x", "c++", "-", "-o", output]
            subprocess.run(command, input=text.encode(), check=True)
            return output.read_bytes()

    return Build((text,), ".emulated", run)


class Driver:
    """Two sm_90 devices; the context of device `n` is the number `n + 1`."""

    def __init__(self):
        self.contexts = []
        self.functions = [None]
        self.launches = []
        # Work of an earlier kernel that has not ended when the next one is launched.
        self.unfinished = None
        self.blas = Blas(self)
        self.shared_limits = {}
        self.is_capturing = False
        # Copies to the host, which arrive when it waits, and how often it has.
        self.copies = []
        self.waits = 0
        self.callbacks = {
            "cuStreamIsCapturing": CFUNCTYPE(c_int, c_void_p, POINTER(c_int))(self._capture_status),
            "cuMemcpyDtoHAsync_v2": CFUNCTYPE(c_int, c_void_p, c_uint64, c_uint64, c_void_p)(self._copy),
            "cuStreamSynchronize": CFUNCTYPE(c_int, c_void_p)(self._synchronise),
            "cuCtxGetCurrent": CFUNCTYPE(c_int, POINTER(c_void_p))(self._get_context),
            "cuCtxPushCurrent_v2": CFUNCTYPE(c_int, c_void_p)(
                lambda context: self.contexts.append(context) or 0
            ),
            "cuCtxPopCurrent_v2": CFUNCTYPE(c_int, c_void_p)(lambda _: self.contexts.pop() and 0),
            "cuLaunchKernelEx": CFUNCTYPE(c_int, POINTER(LaunchConfig), c_void_p, c_void_p, c_void_p)(
                self._launch
            ),
        }

    def install(self, monkeypatch):
        monkeypatch.setattr(driver, "library", lambda: self)
        monkeypatch.setattr(blas, "library", lambda: self.blas)
        monkeypatch.setattr(nvrtc, "cubin", host_build)

    def __getitem__(self, name):
        return self.callbacks[name]

    def __getattr__(self, name):
        if name in self.callbacks:
            return self.callbacks[name]
        answer = {
            "cuDeviceGetCount": lambda: 2,
            "cuDeviceGet": lambda number: number,
            "cuDeviceGetAttribute": lambda attribute, device: {75: 9, 76: 0}[attribute],
            "cuDevicePrimaryCtxRetain": lambda device: device.value + 1,
            "cuModuleLoadData": self._load,
            "cuModuleGetFunction": self._function,
        }[name]
        return lambda result, *arguments: setattr(result._obj, "value", answer(*arguments)) or 0

    def cuInit(self, flags):
        return 0

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return 0

    def cuFuncSetAttribute(self, function, attribute, value):
        self.shared_limits[function.value] = value
        return 0 if attribute == 8 and value <= 227 << 10 else INVALID_VALUE

    def _capture_status(self, stream, status):
        status[0] = self.is_capturing
        return 0 if self.contexts else INVALID_CONTEXT

    def _copy(self, to, source, size, stream):
        self.copies.append((to, source, size))
        return 0 if self.contexts else INVALID_CONTEXT

    def _synchronise(self, stream):
        self.waits += 1
        while self.copies:
            ctypes.memmove(*self.copies.pop())
        return 0

    def cuGetErrorName(self, code, name):
        name._obj.value = ERROR_NAMES[code]

    def _load(self, image):
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(image)
            file.flush()
            self.functions.append(ctypes.CDLL(file.name))
        return len(self.functions) - 1

    def _function(self, module, name):
        self.functions.append((self.functions[module.value][f"launch_{name.decode()}"], self.contexts[-1]))
        return len(self.functions) - 1

    def _get_context(self, result):
        result[0] = self.contexts[-1] if self.contexts else None
        return 0

    def _launch(self, config, handle, parameters, extra):
        config, (function, context) = config.contents, self.functions[handle]
        if self.contexts[-1:] != [context]:
            return INVALID_CONTEXT
        blocks, threads, shared = config.grid[0], config.block[0], config.shared_bytes
        if not blocks or threads % 32 or threads > 1024 or shared > self.shared_limits.get(handle, 48 << 10):
            return INVALID_VALUE
        dependent = config.attribute_count == 1 and (config.attributes[0], config.attributes[2]) == (6, 1)
        self.launches.append(Launch(context - 1, config.stream or 0, blocks, threads, dependent, shared))
        unfinished, self.unfinished = self.unfinished, None
        return function(
            c_void_p(parameters), blocks, threads, shared, Hook(unfinished) if unfinished else None
        )


class DeviceArray:
    """A NumPy array that DLPack reports to be on a GPU."""

    def __init__(self, array, device=0):
        self.array = array
        self.device = device

    def __dlpack__(self, **options):
        if not self.array.flags.writeable and not options:
            raise BufferError("read-only")
        capsule = Exporter(NUMPY.inspect("", self.array).as_numpy()).__dlpack__()
        (c_int * 2).from_address(tensor_address(capsule) + 8)[:] = self.__dlpack_device__()
        return capsule

    def __dlpack_device__(self):
        return 2, self.device

    def __int__(self):
        return int(self.array)

    def __float__(self):
        return float(self.array)

    def __bool__(self):
        return bool(self.array)

    def __setitem__(self, key, value):
        self.array[key] = value

    def __array_namespace__(self):
        return NAMESPACE


def _empty(shape, *, dtype, device):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xFF  # NaN in every float dtype
    return DeviceArray(array, device)


NAMESPACE = types.SimpleNamespace(
    empty=_empty,
    asarray=lambda x, copy: DeviceArray(x.array.copy(), x.device),
    **{name: dtype.numpy for name, dtype in DTYPES.items()},
)
DRIVER = Driver()
