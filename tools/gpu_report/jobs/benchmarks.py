"""One case of `tilewright bench`."""

from __future__ import annotations

import contextlib
import gc
import io
import json
from pathlib import Path
from typing import Any

import typer

from gpu_report.records import Failure
from tilewright.cli.bench import bench, peers
from tilewright.cli.bench.measure import WORKLOADS
from tilewright.errors import Error


def run(workload: str, options: list[str], peer_files: list[str]) -> dict[str, Any]:
    """The case's entry in the command's JSON."""
    gc.collect()  # what `torch.compile` held of the last case
    words, broken = ["--op", workload, *options, "--device", "cuda", "--no-overheads", "--json"], {}
    # The command would refuse a peer that does not load or does not do this workload.
    for path in map(Path, peer_files):
        try:
            if workload in peers.from_file(path, WORKLOADS, peers.on_a_gpu()).functions:
                words += ["--peer", str(path)]
        except Error as error:
            broken[path.stem] = error.message
    (app := typer.Typer()).command()(bench)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            app(words, standalone_mode=False)
    except Error as error:
        raise Failure(str(error)) from None
    report = json.loads(printed.getvalue())
    [result] = [*report["results"], *report["backward"]]
    return dict(result, is_backward=bool(report["backward"]), skipped=result["skipped"] | broken)
