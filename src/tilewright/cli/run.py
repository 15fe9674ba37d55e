"""`tilewright run`."""

from __future__ import annotations

import enum
from typing import Annotated

import typer

from tilewright.cli.script import IsModule, Script, Words


class DeviceKind(enum.StrEnum):
    cpu = "cpu"
    cuda = "cuda"


DeviceOption = Annotated[DeviceKind, typer.Option(help="Where PyPTO kernels run.")]


def run(
    words: Words,
    is_module: IsModule = False,
    device: DeviceOption = DeviceKind.cpu,
) -> None:
    """Run a program as python would, with pypto, asc, torch_npu and the npu device available."""
    raise typer.Exit(Script(words, is_module, device.value).run())
