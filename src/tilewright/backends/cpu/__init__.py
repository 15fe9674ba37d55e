"""The CPU back end: C with explicit vectors, on OpenMP threads."""

from tilewright.backends.cpu.target import CpuTarget

__all__ = ["CpuTarget"]
