"""`tilewright check`. The program runs in a child, so that there is a report however it ends."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import sys
from typing import Annotated, Any

import typer

from tilewright.cli.run import run
from tilewright.cli.script import IsModule, Words
from tilewright.reporting import journal, text
from tilewright.reporting.document import document
from tilewright.reporting.process import report_to

# A terminal interrupts the program too, so an interrupt is passed on only if it still runs after this long.
GRACE_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1


def check(
    words: Words,
    is_module: IsModule = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON document; the program's output goes to stderr.")
    ] = False,
    nan: Annotated[
        bool, typer.Option("--nan", help="Also find where each NaN in an output was made.")
    ] = False,
) -> None:
    """Run a program like `run`, and report races, undefined values and bad accesses in its kernels."""
    traces_nan = nan or os.environ.get("TILEWRIGHT_CHECK") == "nan"
    os.environ["TILEWRIGHT_CHECK"] = "nan" if traces_nan else "1"
    report_to(path := journal.create())
    if not (child := os.fork()):
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if as_json:
            os.dup2(2, 1)
        run(words, is_module)
    status = _wait_for(child)
    report = journal.consume(path)
    if as_json:
        text.write(json.dumps(document(report, status), indent=2) + "\n", sys.stdout)
    else:
        lines = ["", *map(text.finding, report.records), text.summary(report) + _ending(status), ""]
        text.write("\n".join(lines), sys.stdout)
    raise typer.Exit(1 if report.errors or status else 0)


def _wait_for(child: int) -> int:
    """Its exit status, or the negated number of the signal that ended it."""

    def pass_on(number: int, frame: Any) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGINT if number == signal.SIGALRM else number)

    for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, pass_on)
    signal.signal(signal.SIGINT, lambda *_: signal.setitimer(signal.ITIMER_REAL, GRACE_SECONDS))
    _, status = os.waitpid(child, 0)
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    return os.waitstatus_to_exitcode(status)


def _ending(status: int) -> str:
    if status < 0:
        return f"; the program was ended by a signal ({signal.strsignal(-status)})"
    return f"; the program failed with exit status {status}" if status else ""
