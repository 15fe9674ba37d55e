"""`python -m gpu_report.jobs.planted TOOL 0|1` launches a kernel of `planted.cu`, without or with its fault.

It goes the way that ours do: from NVRTC's binary, through the address of the driver's function.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_int, c_size_t, c_uint32, c_void_p
from pathlib import Path

from tilewright.backends.cuda import driver, nvrtc

THREADS = 64


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint32),
    )


def launch(tool: str, is_planted: bool) -> None:
    source = Path(__file__).with_suffix(".cu").read_text()
    binary = nvrtc.cubin(source, driver.architecture_of(0)).run()
    config = _LaunchConfig((1, 1, 1), (THREADS, 1, 1))
    with driver.current(driver.primary_context(0)):
        values = driver.query("cuMemAlloc_v2", c_void_p, c_size_t(4 * THREADS)), c_int(is_planted)
        parameters = (c_void_p * len(values))(*map(ctypes.addressof, values))
        module = driver.query("cuModuleLoadData", c_void_p, binary)
        function = driver.query("cuModuleGetFunction", c_void_p, module, f"tilewright_{tool}".encode())
        start = ctypes.cast(driver.library()["cuLaunchKernelEx"], ctypes.CFUNCTYPE(c_int, *[c_void_p] * 4))
        if code := start(ctypes.byref(config), function, parameters, None):
            sys.exit(f"the launch failed with {driver.error_name(code)}")
        driver.call("cuStreamSynchronize", None)


if __name__ == "__main__":
    launch(sys.argv[1], sys.argv[2] == "1")
