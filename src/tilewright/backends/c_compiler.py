"""Finds and runs the system's C compiler."""

from __future__ import annotations

import contextlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tilewright.backends.target import Build
from tilewright.errors import ToolchainError

INSTALL_HINT = "install GCC (`apt install gcc`, `dnf install gcc`) or Clang with libomp, or name one in CC"
# Integers wrap and floats round exactly as they are written.
FLAGS = (
    "-std=gnu11",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fPIC",
    "-pipe",
)


def find_compiler() -> list[str]:
    """The command in `CC`, or else the first of the usual ones."""
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise ToolchainError(f"CC is not a command: {error}", INSTALL_HINT) from None
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
    looked_for = f"`{chosen[0]}`, which CC names," if chosen else "A C compiler (cc, gcc or clang)"
    raise ToolchainError(
        f"{looked_for} was not found, and Tilewright needs one to build kernels", INSTALL_HINT
    )


def shared_library(
    source: str, flags: Sequence[str], machine: str = "", gcc_flags: Sequence[str] = ()
) -> Build:
    """`machine` names whatever `flags` leave to the compiler to detect."""
    compiler = find_compiler()
    # The compiler's file stands for its version: asking it would cost more than a whole cached call.
    binary = Path(compiler[0]).resolve()
    # Flags that CC carries come last, so that they win.
    command = [compiler[0], *FLAGS, *flags, *(gcc_flags if "gcc" in binary.name else ()), *compiler[1:]]
    version = f"{binary} {binary.stat().st_size} {binary.stat().st_mtime_ns}"
    key = (source, shlex.join(command), version, platform.machine(), machine)
    return Build(key, ".so", lambda: _compile(command, source))


def _compile(command: list[str], source: str) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            output = Path(folder, "kernel.so")
            full = [*command, "-shared", "-x", "c", "-", "-o", str(output), "-lm"]
            status, complaints = _run(full, source, folder)
            if status == 0:
                return output.read_bytes()
    except OSError as error:
        raise ToolchainError(
            f"cannot run {command[0]}: {error}", "check CC, TMPDIR and the free disk space"
        ) from error
    hint = "free some space in TMPDIR" if "No space left" in complaints else INSTALL_HINT
    raise ToolchainError(f"{command[0]} failed:\n{complaints[-3000:].rstrip()}", hint)


def _run(command: list[str], source: str, folder: str) -> tuple[int, str]:
    """In a process group and a temporary folder of its own, so that an interrupt leaves nothing behind."""
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"TMPDIR": folder},
        process_group=0,
    ) as compiler:
        try:
            output, _ = compiler.communicate(source.encode())
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(compiler.pid, signal.SIGKILL)
            compiler.wait()
            raise
    return compiler.returncode, output.decode(errors="replace")
