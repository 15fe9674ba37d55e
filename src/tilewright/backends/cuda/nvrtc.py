"""Compiles CUDA C++ with NVRTC, which needs no GPU."""

from __future__ import annotations

from typing import Any

from tilewright import platforms
from tilewright.backends.target import Build
from tilewright.errors import ToolchainError

INSTALL_HINT = (
    "install the `cuda` extra: `pip install 'cuda-bindings>=13' cuda-pathfinder 'nvidia-cuda-nvrtc>=13'`"
)


def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # the bindings raise several kinds when the library is missing
        raise ToolchainError(f"NVRTC was not found: {error}", platforms.cuda_hint(INSTALL_HINT)) from None
    return nvrtc


def version() -> str:
    return ".".join(map(str, _bindings().nvrtcVersion()[1:]))


def options_for(architecture: int) -> tuple[str, ...]:
    # `wgmma` and `setmaxnreg` are behind the suffix. It ties a cubin to one architecture, as we do anyway.
    return f"--gpu-architecture=sm_{architecture}{'a' * (architecture >= 90)}", "--fmad=false", "--std=c++17"


def cubin(source: str, architecture: int) -> Build:
    options = options_for(architecture)
    return Build((source, *options, version()), ".cubin", lambda: compile_source(source, options, "CUBIN")[0])


def compile_source(source: str, options: tuple[str, ...], product: str) -> tuple[bytes, str]:
    """The `product`, which is "CUBIN" or "PTX", and the compiler's log."""
    nvrtc = _bindings()

    def fetch(part: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, content)
        return bytes(content)

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch("ProgramLog").decode(errors="replace").rstrip("\0\n ")
        if failure:
            raise ToolchainError(f"NVRTC {version()} failed with {options[0]}:\n{log[-3000:]}")
        return fetch(product), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
