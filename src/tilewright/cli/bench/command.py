"""The command's options, and its suites."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import sys
from collections.abc import Collection
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.progress import track

from tilewright.backends.cpu import machine
from tilewright.cli.bench import report
from tilewright.cli.bench.measure import Case, first_call, measure, warm_call
from tilewright.cli.bench.workloads import FUSIONS, OPERATORS, WORKLOADS, torch
from tilewright.cli.doctor import thread_count
from tilewright.errors import ArgumentError
from tilewright.ir.dtypes import as_dtype

GROUPS = {
    "suite": ["rmsnorm", "layernorm", "softmax", "silu_and_mul"],
    "library": list(OPERATORS),
    "fusions": list(FUSIONS),
}
SHAPES = {
    "cpu": ["1x4096", "256x1024", "1024x4096", "8192x4096"],
    "cuda": ["16x4096", "32768x1024", "32768x4096", "32768x8192", "32768x16384"],
}
DTYPES = {"cpu": ["fp32", "bf16"], "cuda": ["bf16"]}
Names = list[str] | None


def bench(
    device: Annotated[str | None, typer.Option(help="cpu or cuda; the GPU if there is one.")] = None,
    op: Annotated[Names, typer.Option(help=f"Any of {', '.join([*GROUPS, *WORKLOADS])}.")] = None,
    dtype: Annotated[Names, typer.Option(help="Any of fp16, bf16, fp32, fp64.")] = None,
    shape: Annotated[Names, typer.Option(help="ROWSxWIDTH, such as 1024x4096.")] = None,
    rounds: Annotated[
        int, typer.Option(min=1, help="Turns for each contender at least; the median counts.")
    ] = 9,
    compile: Annotated[bool, typer.Option(help="Time torch.compile too, which takes seconds a case.")] = True,
    overheads: Annotated[bool, typer.Option(help="Time a warm call and a first call too.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Time the operators beside a copy, PyTorch eager and torch.compile (or NumPy), values checked first.

    Repeat --op, --dtype and --shape, or separate their values with commas.
    """
    has_gpu = bool(torch and torch.cuda.is_available())
    [device] = _chosen("device", [device or ("cuda" if has_gpu else "cpu")], SHAPES)[:1]
    if device == "cuda" and not has_gpu:
        raise ArgumentError("PyTorch sees no GPU, or is not installed", "see `tilewright doctor`")
    cases = _cases(device, op or ["suite"], dtype or DTYPES[device], shape or SHAPES[device])

    progress = Console(stderr=True)
    # What peers print must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        shown = track(cases, "Checking and timing", console=progress, transient=True, auto_refresh=False)
        measurements = [measure(case, rounds, compile) for case in shown]
        fixed = {"warm_call": warm_call(device, rounds), "first_call": first_call()} if overheads else {}
    data = report.as_data(_machine(device), measurements, fixed)
    if as_json:
        print(json.dumps(data, indent=2))
    else:
        report.show(data, Console())


def _split(values: list[str]) -> list[str]:
    return [part for value in values for part in value.split(",")]


def _chosen(option: str, values: list[str], known: Collection[str]) -> list[str]:
    for value in _split(values):
        if value not in known:
            raise typer.BadParameter(f"{value!r} is not one of {', '.join(known)}", param_hint=f"--{option}")
    return _split(values)


def _cases(device: str, ops: list[str], dtypes: list[str], shapes: list[str]) -> list[Case]:
    names = [name for op in _chosen("op", ops, [*GROUPS, *WORKLOADS]) for name in GROUPS.get(op, [op])]
    full_names = {alias: name for name, short in report.SHORT_DTYPES.items() for alias in (short, name)}
    cases = []
    for name, dtype, shape in itertools.product(names, _chosen("dtype", dtypes, full_names), _split(shapes)):
        sizes, multiple = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", shape), WORKLOADS[name].width_multiple
        if not sizes or int(sizes[2]) % multiple:
            problem = (
                f"{name} needs a width that {multiple} divides" if sizes else f"{shape!r} is not ROWSxWIDTH"
            )
            raise typer.BadParameter(problem, param_hint="--shape")
        cases.append(Case(name, as_dtype(full_names[dtype]), (int(sizes[1]), int(sizes[2])), device))
    return list(dict.fromkeys(cases))


def _machine(device: str) -> dict[str, Any]:
    peer = {"torch": torch.__version__} if torch else {"numpy": np.__version__}
    if device == "cuda":
        return {"device": torch.cuda.get_device_name(), **peer}
    vectors = machine.instruction_set().name
    return {"device": machine.processor_name(), "vectors": vectors, "threads": thread_count(), **peer}
