"""What the machine is and has."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import subprocess

import torch

from gpu_report.records import Failure
from tilewright.backends.cuda import nvrtc

PACKAGES = (
    "torch",
    "triton",
    "numpy",
    "apache-tvm-ffi",
    "cuda-bindings",
    "transformers",
    "liger-kernel",
    "jax",
)


def facts() -> dict[str, str | int]:
    if not torch.cuda.is_available():
        raise Failure(f"PyTorch {torch.__version__} sees no GPU. `make gpu-rehearsal` needs none.")
    major, minor = torch.cuda.get_device_capability()
    return {
        "GPU": torch.cuda.get_device_name(),
        "architecture": f"sm_{major}{minor}",
        "cores": len(os.sched_getaffinity(0)),
        "Python": platform.python_version(),
        "NVRTC": nvrtc.version(),
        **{name: _version(name) for name in PACKAGES},
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def command(*words: str) -> str:
    """Its output."""
    ended = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if ended.returncode:
        raise Failure(f"{ended.stdout}\nIt ended with status {ended.returncode}.")
    return ended.stdout
