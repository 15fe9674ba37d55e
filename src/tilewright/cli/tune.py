"""`tilewright tune`."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright.cli.observers import with_the_compiler
from tilewright.cli.run import DeviceKind, DeviceOption
from tilewright.cli.script import IsModule, Script, Words
from tilewright.errors import ArgumentError
from tilewright.reporting import text
from tilewright.reporting.units import counted, format_settings
from tilewright.runtime.tuning import BUDGET_SECONDS, VARIABLE, file

if TYPE_CHECKING:
    from tilewright.runtime.origin import Origin
    from tilewright.runtime.tuning.collector import Collector
    from tilewright.runtime.tuning.search import Outcome


def tune(
    words: Words,
    is_module: IsModule = False,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Store all winners here, and not beside each function's source."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=1, help="The time for each function.")] = BUDGET_SECONDS,
    device: DeviceOption = DeviceKind.cpu,
) -> None:
    """Run a program like `run`, then find and store the fastest schedule for each jitted function."""
    if output:
        os.environ[VARIABLE] = str(output.absolute())
    if os.environ.get(VARIABLE) == "0":
        raise ArgumentError(f"{VARIABLE}=0 turns tuning off", "unset it, or pass `--output FILE`")
    if chosen := file.chosen():
        file.require_writable(chosen)
    collectors: list[Collector] = []

    def collect() -> None:
        from tilewright.runtime import events
        from tilewright.runtime.tuning.collector import Collector

        collectors.append(Collector())
        events.OBSERVERS.append(collectors[0])

    with_the_compiler(collect)
    process, status = os.getpid(), Script(words, is_module, device.value).run()
    if status != 128 + signal.SIGINT and os.getpid() == process:
        _report(collectors[0] if collectors else None, seconds, is_chosen=bool(chosen))
    raise typer.Exit(status)


def _report(collector: Collector | None, seconds: float, *, is_chosen: bool) -> None:
    if not collector or not (collector.cases or collector.left_out):
        _say("Nothing to tune: this process ran no compiled function.")
        return
    paths: dict[Path, None] = {}
    for case, outcome in collector.tune(seconds):
        title = f"{_place(case.origin)}, {case.key.dtype} of width {case.key.width}"
        if isinstance(outcome, str):
            _say(f"{title}: not tuned, as {outcome}")
            continue
        paths[case.path] = None
        _say(f"{title}: {_verdict(outcome)}")
        for tuning in outcome.wrong:
            _say(f"  left out {format_settings(tuning)}, whose result differs from the default's")
    for origin, reason in collector.left_out.items():
        _say(f"{_place(origin)}: {reason}")
    hint = f"; set {VARIABLE} to it when you run the program" if is_chosen else ""
    for path in paths:
        _say(f"Stored in {path}{hint}")


def _verdict(outcome: Outcome) -> str:
    found = (
        f"{outcome.speedup:.2f}x with {format_settings(outcome.tuning)}"
        if outcome.tuning
        else "the default stays"
    )
    hints = "; `--seconds` would allow more" if outcome.ran_out_of_time else ""
    hints += "; the machine was busy, so try again when it is idle" if outcome.was_disturbed else ""
    return f"{found} ({counted(outcome.timed, 'schedule')} in {outcome.seconds:.1f} s{hints})"


def _place(origin: Origin) -> str:
    return f"{origin.name} ({os.path.basename(origin.file)}:{origin.line})"


def _say(line: str) -> None:
    text.write(line + "\n", sys.stdout)
