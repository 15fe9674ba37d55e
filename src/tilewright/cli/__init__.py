"""The `tilewright` command."""

from __future__ import annotations

import sys

import typer

from tilewright.cli import script
from tilewright.cli.check import check
from tilewright.cli.run import run
from tilewright.errors import Error


def main() -> None:
    app = typer.Typer(add_completion=False, no_args_is_help=True)
    app.callback(help="Tilewright: a kernel language embedded in Python, with its own compiler.")(
        lambda: None
    )
    app.command(context_settings=script.CONTEXT_SETTINGS)(run)
    app.command(context_settings=script.CONTEXT_SETTINGS)(check)
    # These import NumPy and PyTorch, and a script may have to set their variables first.
    if sys.argv[1:2] not in (["run"], ["check"]):
        from tilewright.cli.bench import bench
        from tilewright.cli.doctor import doctor

        app.command()(bench)
        app.command()(doctor)
    try:
        # Calling `app` would replace `sys.excepthook`, which belongs to the script.
        typer.main.get_command(app)(prog_name="tilewright")
    except Error as error:
        sys.exit(f"error: {error}")
