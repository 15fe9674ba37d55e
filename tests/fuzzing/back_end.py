"""Calls a kernel on NumPy arrays. It loads no PyTorch, as `support.backends` does, which takes seconds."""

import numpy as np
from support.emulated_gpu import DRIVER, DeviceArray

import tilewright as tw
from tilewright.language.scans import plans


def scan_as_if_compiled(patch):
    """Otherwise a long `associative_scan` is staged in another form for the interpreter."""
    patch.setattr(plans, "MAX_INTERPRETED", 1 << 62)


class BackEnd:
    """`name` is "interpreter", "cpu" or "emulated-cuda"."""

    def __init__(self, name, patch, architecture=90):
        # Kernels are made anew for each back end, since a warm one would keep its variants.
        self.name, self.architecture, self.kernels = name, architecture, {}
        patch.setenv("TILEWRIGHT_INTERPRET", str(int(name == "interpreter")))
        DRIVER.install(patch, architecture)

    def __call__(self, function, *arguments):
        kernel = self.kernels.setdefault(function, tw.jit(getattr(function, "__wrapped__", function)))
        if self.name != "emulated-cuda":
            return kernel(*arguments)
        return _on_host(kernel(*map(_on_device, arguments)))


def _on_device(x):
    if isinstance(x, tuple):
        return tuple(map(_on_device, x))
    return DeviceArray(x) if isinstance(x, np.ndarray) else x


def _on_host(x):
    return list(map(_on_host, x)) if isinstance(x, tuple | list) else x.array
