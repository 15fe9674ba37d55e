"""`tilewright check`. The program runs in a child, so that there is a report however it ends."""

from __future__ import annotations

import json
import os
import sys
from typing import Annotated

import typer

from tilewright.cli.child import ending, run_in_child
from tilewright.cli.run import run
from tilewright.cli.script import IsModule, Words
from tilewright.reporting import journal, text
from tilewright.reporting.document import document
from tilewright.reporting.process import report_to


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

    def program() -> None:
        if as_json:
            os.dup2(2, 1)
        run(words, is_module)

    status = run_in_child(program)
    report = journal.consume(path)
    if as_json:
        text.write(json.dumps(document(report, status), indent=2) + "\n", sys.stdout)
    else:
        summary = "; ".join(filter(None, [text.summary(report), ending(status)]))
        lines = ["", *map(text.finding, report.records), summary, ""]
        text.write("\n".join(lines), sys.stdout)
    raise typer.Exit(1 if report.errors or status else 0)
