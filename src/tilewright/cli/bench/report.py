"""A benchmark's results, as data and as a table."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tilewright.cli.bench.measure import Measurement

FORMAT_VERSION = 1
SHORT_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


def _microseconds(seconds: dict[str, float]) -> dict[str, float]:
    return {name: round(value * 1e6, 3) for name, value in seconds.items()}


def as_data(
    machine: dict[str, Any], measurements: Sequence[Measurement], overheads: dict[str, dict[str, float]]
) -> dict[str, Any]:
    results = [
        {
            "op": m.case.workload,
            "dtype": m.case.dtype.name,
            "shape": list(m.case.shape),
            "bytes": m.bytes_moved,
            "microseconds": _microseconds(m.seconds),
            "host_microseconds": _microseconds(m.host_seconds),
            "gb_per_second": m.bytes_moved / m.seconds["tilewright"] / 1e9,
            "speedup": m.speedup,
            "share_of_copy": m.share_of_copy,
            "skipped": m.skipped,
        }
        for m in measurements
    ]
    speedups = [m.speedup for m in measurements]
    return {
        "version": FORMAT_VERSION,
        "machine": machine,
        "results": results,
        "speedup": {"geometric_mean": statistics.geometric_mean(speedups), "lowest": min(speedups)},
        "overhead_microseconds": {name: _microseconds(seconds) for name, seconds in overheads.items()},
    }


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def show(report: dict[str, Any], console: Console) -> None:
    results = report["results"]
    timed = list(dict.fromkeys(name for result in results for name in result["microseconds"]))
    hosts = list(dict.fromkeys(name for result in results for name in result["host_microseconds"]))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    table.add_column("op", no_wrap=True)
    headings = ["dtype", "shape", *(f"{name}\nµs" for name in timed), "GB/s", "of a\ncopy", "over best\npeer"]
    for heading in [*headings, *(f"host µs\n{name}" for name in hosts)]:
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        table.add_row(
            result["op"],
            SHORT_DTYPES[result["dtype"]],
            "x".join(map(str, result["shape"])),
            *(_figure(result["microseconds"].get(name)) for name in timed),
            _figure(result["gb_per_second"]),
            f"{result['share_of_copy']:.0%}",
            f"[{'green' if result['speedup'] >= 1 else 'red'}]{result['speedup']:.2f}x",
            *(_figure(result["host_microseconds"].get(name)) for name in hosts),
        )
    # A narrow terminal wraps the lines, which is better than figures cut short.
    console.width = max(
        console.width, console.measure(table, options=console.options.update_width(1000)).maximum
    )
    lines = [", ".join(f"{name}: {value}" for name, value in report["machine"].items())]
    console.print(*lines, markup=False, highlight=False)
    console.print(table)

    speedup, overheads = report["speedup"], report["overhead_microseconds"]
    lines = [
        f"Over best peer: geometric mean {speedup['geometric_mean']:.2f}x, lowest {speedup['lowest']:.2f}x"
    ]
    lines += dict.fromkeys(f"Not timed: {name}: {why}" for r in results for name, why in r["skipped"].items())
    if warm := overheads.get("warm_call"):
        ours, add = warm["tilewright"], warm["add"]
        lines.append(f"A warm call with out=: {ours:.2f} µs, {ours / add:.2f}x add(x, y, out=z)")
    if first := overheads.get("first_call"):
        empty, full = first["empty_cache"] / 1e3, first["full_cache"] / 1e3
        lines.append(f"The first call: {empty:.0f} ms with an empty cache, {full:.0f} ms with a full one")
    console.print("", *lines, sep="\n", markup=False, highlight=False)
