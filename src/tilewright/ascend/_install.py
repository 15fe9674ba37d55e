"""Puts Tilewright in the place of the vendor's packages, for one process and its workers."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from tilewright.ascend import _callers, _demand
from tilewright.ascend._imports import PREFIX, VENDOR_PACKAGES, VendorNames
from tilewright.errors import ArgumentError, Error, ToolchainError
from tilewright.runtime.import_hooks import when_imported

_finder = VendorNames()
_kernel_device = "cpu"


def install(device: str = "cpu") -> None:
    """Makes `pypto`, `asc`, `torch_npu` and `torchair` importable, and gives PyTorch the `npu` device.

    Kernels run on `device`, "cpu" or "cuda". A further call changes only that choice.
    """
    offer(device)
    _demand.note(installed=True)


def offer(device: str) -> None:
    """Like `install`, for a program that may have nothing to do with Ascend and must then notice nothing."""
    global _kernel_device
    if device not in ("cpu", "cuda"):
        raise ArgumentError(f"kernels cannot run on the device {device!r}", 'choose "cpu" or "cuda"')
    _refuse_vendor_modules()
    first = _finder not in sys.meta_path
    if first:
        # Before PyTorch is imported, since it loads the vendor's `torch_npu` if it finds one.
        sys.meta_path.insert(0, _finder)
    if device == "cuda" and not _pytorch_sees_a_gpu():
        if first:
            sys.meta_path.remove(_finder)
        raise ToolchainError(
            "kernels cannot run on the device 'cuda': PyTorch sees no GPU",
            "install PyTorch with CUDA support and an NVIDIA driver, or choose the device 'cpu'",
        )
    _kernel_device = device
    if first:
        sys.meta_path.insert(0, _demand.ProgramModules())
        when_imported("torch", _demand.offer_device)
        when_imported("multiprocessing.spawn", _install_in_workers)
        # The server would import the main module before `_Installation` reaches it.
        when_imported("multiprocessing.forkserver", lambda server: server.set_forkserver_preload([]))


def kernel_device() -> str:
    """Where kernels run, "cpu" or "cuda". The memory of `npu` tensors is the host's either way."""
    return _kernel_device


def _refuse_vendor_modules() -> None:
    for name in VENDOR_PACKAGES:
        module = sys.modules.get(name)
        if module is not None and module is not sys.modules.get(PREFIX + name):
            raise Error(
                f"another `{name}` is already imported, from {getattr(module, '__file__', 'no file')}",
                f"call `tilewright.ascend.install()` before importing `{name}` and `torch`, "
                "or start the program with `tilewright run`",
            )


def _pytorch_sees_a_gpu() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return bool(torch.cuda.is_available())


class _Installation:
    """Unpickling it sets a process up like this one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_like, (_kernel_device, dataclasses.asdict(_demand.demand), _callers.program_packages)


def _install_like(device: str, demand: dict[str, bool], program_packages: set[str]) -> None:
    offer(device)
    _callers.program_packages.update(program_packages)
    _demand.note(**demand)


def _install_in_workers(spawn: Any) -> None:
    """A spawned worker unpickles this data, and then imports the main module again."""
    preparation_data = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**preparation_data(name), "tilewright": _Installation()}
