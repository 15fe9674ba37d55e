"""The CUDA back end: CUDA C++ through NVRTC, launched with the driver API."""

from tilewright.backends.cuda.driver import architecture_of
from tilewright.backends.cuda.target import CudaTarget

__all__ = ["CudaTarget", "architecture_of"]
