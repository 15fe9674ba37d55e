"""The command. The program runs in a child, so that there is a report however it ends."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tilewright.ascend._imports import when_imported
from tilewright.cli.child import end_likewise, ending, run_in_child
from tilewright.cli.profile.log import Log
from tilewright.cli.run import Device, run
from tilewright.cli.script import IsModule, Words
from tilewright.errors import ArgumentError
from tilewright.reporting import profile_text, text
from tilewright.reporting.profile import Profile
from tilewright.reporting.units import counted, format_seconds


def profile(
    words: Words,
    is_module: IsModule = False,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a Chrome trace, which Perfetto opens.")
    ] = None,
    device: Annotated[Device, typer.Option(help="Where PyPTO kernels run.")] = Device.cpu,
) -> None:
    """Run a program like `run`, and report each kernel's time, its rates, and what bounds it."""
    if trace:
        _require_writable(trace, words[0])
    log = Log()

    def record(_: object) -> None:
        from tilewright.cli.profile.recorder import Recorder

        Recorder(log).start()

    def program() -> None:
        # Not before the program asks for the compiler, as it may set variables for NumPy or PyTorch first.
        when_imported("tilewright.runtime.family", record)
        run(words, is_module, device)

    status = run_in_child(program)
    # Only now, since the child must not inherit NumPy or a GPU's context.
    from tilewright.cli.profile import summary

    recording = summary.Recording.read(log)
    found = summary.summarise(recording, status)
    text.write("\n".join(["", *profile_text.lines(found), _last_line(found), ""]), sys.stdout)
    if trace:
        try:
            trace.write_text(summary.trace_of(recording).text())
        except OSError as error:
            raise ArgumentError(f"cannot write the trace {trace}: {error.strerror}") from None
    end_likewise(status)


def _require_writable(path: Path, script: str) -> None:
    if not path.parent.is_dir():
        raise ArgumentError(f"cannot write the trace {path}: there is no folder {path.parent}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ArgumentError(f"cannot write the trace {path}: it is a folder, or read-only")
    if path.suffix == ".py" or path.resolve() == Path(script).resolve():
        raise ArgumentError(f"the trace would overwrite {path}", "write `--trace FILE.json SCRIPT`")


def _last_line(found: Profile) -> str:
    usages = [kernel.usage for kernel in found.kernels]
    calls, running = sum(usage.calls for usage in usages), sum(usage.seconds for usage in usages)
    compiling = sum(kernel.compile_seconds for kernel in found.kernels)
    totals = f"{counted(calls, 'call')} of {counted(len(usages), 'kernel')} took {format_seconds(running)}"
    totals += f", and compiling {format_seconds(compiling)}"
    return "; ".join(
        filter(None, [f"tilewright: {totals if usages else 'no compiled kernel ran'}", ending(found.status)])
    )
