"""Loads PTX text and launches its kernels on host memory."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_uint32, c_uint64, c_void_p

import numpy as np

from support.ptx.build import library_path

# The start and the size of an allocation.
Span = tuple[int, int]
Shape = int | Sequence[int]
MAX_STEPS = 1 << 30


class _Report(ctypes.Structure):
    _fields_ = (*((name, c_char_p) for name in ("kind", "message", "assertion", "file")), ("line", c_int))


class LaunchOptions(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("cluster", c_uint32 * 3),
        ("dynamic_shared_bytes", c_uint32),
        ("seed", c_uint64),
        ("max_steps", c_uint64),
        ("is_dependent", c_bool),
        ("allows_bank_conflicts", c_bool),
    )


class Fault(Exception):
    """`kind` is one of those in `types.h`. A failed assertion also has its `assertion`, `file` and `line`."""

    def __init__(self, report: _Report) -> None:
        self.kind, message, self.assertion, self.file = (
            text.decode(errors="replace")
            for text in (report.kind, report.message, report.assertion, report.file)
        )
        self.line = report.line
        super().__init__(f"{self.kind}: {message}")


@functools.cache
def _library() -> ctypes.CDLL:
    library, report = ctypes.CDLL(str(library_path())), POINTER(_Report)
    for name, (result, *parameters) in {
        "ptx_load": (c_void_p, c_char_p, report),
        "ptx_unload": (None, c_void_p),
        "ptx_kernel": (c_void_p, c_void_p, c_char_p),
        "ptx_parameter_bytes": (c_uint64, c_void_p, c_uint64),
        "ptx_static_shared_bytes": (c_uint64, c_void_p),
        "ptx_launch": (c_bool, *[c_void_p] * 5, c_uint64, report),
    }.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def span_of(array: np.ndarray) -> Span:
    """From its lowest element to its highest."""
    low, high = np.lib.array_utils.byte_bounds(array)
    return low, high - low if array.size else 0


def _dimensions(shape: Shape) -> tuple[int, ...]:
    return (*(shape if isinstance(shape, Sequence) else [shape]), 1, 1)[:3]


class Module:
    """An unknown instruction or modifier raises a `Fault` here, even if no thread would reach it."""

    def __init__(self, text: str | bytes) -> None:
        report = _Report()
        self.handle = _library().ptx_load(text.encode() if isinstance(text, str) else text, report)
        if not self.handle:
            raise Fault(report)
        weakref.finalize(self, _library().ptx_unload, self.handle)

    def __getitem__(self, name: str) -> Kernel:
        if not (handle := _library().ptx_kernel(self.handle, name.encode())):
            raise KeyError(name)
        return Kernel(self, handle)


class Kernel:
    def __init__(self, module: Module, handle: int) -> None:
        self.module, self.handle = module, handle
        sizes = (_library().ptx_parameter_bytes(handle, at) for at in itertools.count())
        self.parameter_bytes: list[int] = list(itertools.takewhile(bool, sizes))
        self.static_shared_bytes: int = _library().ptx_static_shared_bytes(handle)

    def __call__(self, *arguments: object, memory: Iterable[np.ndarray] = (), **options: Shape) -> None:
        """An array is passed by address, and an `int`, a NumPy scalar or `bytes` by value.

        The kernel may touch those arrays and the ones in `memory`. The options are those of `launch`.
        """
        values = []
        for argument, size in zip(arguments, self.parameter_bytes, strict=True):
            value = argument.ctypes.data if isinstance(argument, np.ndarray) else argument
            if isinstance(value, int):
                value = value.to_bytes(size, "little", signed=value < 0)
            value = value.tobytes() if isinstance(value, np.generic) else bytes(value)
            if len(value) != size:
                raise ValueError(f"parameter {len(values)} has {size} bytes, not {len(value)}")
            values.append(value)
        spans = [span_of(array) for array in (*arguments, *memory) if isinstance(array, np.ndarray)]
        self.launch((c_char_p * len(values))(*values), spans, **options)

    def launch(
        self,
        parameters: int | ctypes.Array | None,
        memory: Sequence[Span],
        *,
        grid: Shape = 1,
        block: Shape = 32,
        cluster: Shape = 0,
        shared_bytes: int = 0,
        seed: int = 0,
        max_steps: int = MAX_STEPS,
        is_dependent: bool = False,
        allows_bank_conflicts: bool = False,
    ) -> None:
        """`parameters` points at a pointer to each value, as for `cuLaunchKernel`.

        Without `cluster`, it is the one that the kernel declares. A cluster whose warps execute more than
        `max_steps` instructions is taken to hang. A dependent launch must not use global memory before
        `griddepcontrol.wait`. Bank conflicts are looked for in `ldmatrix` and `stmatrix`.
        """
        shapes = map(_dimensions, (grid, block, cluster))
        options = LaunchOptions(*shapes, shared_bytes, seed, max_steps, is_dependent, allows_bank_conflicts)
        spans, report = np.array(memory, np.uint64), _Report()
        arguments = ctypes.byref(options), parameters, spans.ctypes.data, len(memory), report
        if not _library().ptx_launch(self.module.handle, self.handle, *arguments):
            raise Fault(report)
