"""Runs a Python under one of `compute-sanitizer`'s tools. Its last line is the verdict."""

from __future__ import annotations

import os
import re
import subprocess

from gpu_report.records import Failure

OPTIONS = {
    # PyTorch's own kernels run at full speed, and the compilers are not followed.
    "--kernel-name": "kns=tilewright_",
    "--target-processes": "application-only",
    # The defaults allow ten seconds for importing PyTorch, and ten sanitizers at once.
    "--launch-timeout": "0",
    "--max-connections": "64",
    "--report-api-errors": "no",
    "--show-backtrace": "device",
    "--print-limit": "5",
}
# "ERROR SUMMARY: 0 errors", or "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)".
SUMMARY = re.compile(r"^=+ [A-Z]+ SUMMARY: (\d+) ", re.M)


def check(tool: str | None, command: list[str]) -> None:
    """With no tool, the command runs alone."""
    status, output = _run(tool, command)
    if tool and (count := _findings(output)):
        raise Failure(f"{tool} counts {count} errors")
    if status:
        raise Failure(f"It ended with status {status}.")


def check_that_it_finds(tool: str, command: list[str]) -> None:
    _, output = _run(tool, command)
    if not (_findings(output) and re.search(rf"^=+ .*tilewright_{tool}", output, re.M)):
        raise Failure(f"{tool} misses a planted fault, so that its silence on other kernels shows nothing")


def _run(tool: str | None, command: list[str]) -> tuple[int, str]:
    options = [word for option in OPTIONS.items() for word in option]
    prefix = ["compute-sanitizer", "--tool", tool, *options] if tool else []
    # Each tensor is an allocation of its own, or an access beyond its end would be inside PyTorch's pool.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else None
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    lines = []
    with subprocess.Popen([*prefix, *command], env=environment, **pipe) as process:
        # As they come, so that the log has them if the time ends.
        for line in process.stdout:
            print(line, end="")
            lines.append(line)
    return process.returncode, "".join(lines)


def _findings(output: str) -> int:
    if not (counts := SUMMARY.findall(output)):
        raise Failure("compute-sanitizer printed no summary")
    return max(map(int, counts))
