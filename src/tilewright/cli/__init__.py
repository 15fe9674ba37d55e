"""The `tilewright` command."""

from __future__ import annotations

import sys

import typer

from tilewright.cli.bench import bench
from tilewright.cli.doctor import doctor
from tilewright.errors import Error


def main() -> None:
    app = typer.Typer(
        help="Tilewright: a kernel language embedded in Python, with its own compiler.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    app.command()(bench)
    app.command()(doctor)
    try:
        app(prog_name="tilewright")
    except Error as error:
        sys.exit(f"error: {error}")
