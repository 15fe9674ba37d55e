"""A profile for people to read. It is plain text, so that a name can hold anything."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from tilewright.reporting.profile import (
    LAUNCH,
    MEMORY,
    FunctionProfile,
    PeakRates,
    Profile,
    SizeProfile,
    Usage,
)
from tilewright.reporting.timeline_text import drawing
from tilewright.reporting.units import counted, format_bytes, format_seconds, format_share

HEADINGS = (
    "function",
    "calls",
    "compile",
    "run",
    "a call",
    "GB/s",
    "of limit",
    "GFLOP/s",
    "of limit",
    "bound by",
)
MAX_CASES, MAX_REASONS, MAX_ARGUMENTS_LENGTH = 3, 3, 44
# A function that reaches less than this of its nearest limit is held back by something else.
FAR = 0.25


def lines(profile: Profile) -> Iterator[str]:
    if table := rows(profile):
        yield from _table(table)
        yield ""
    yield from remarks(profile)
    for limits in profile.limits:
        yield from limit_lines(limits)
    for timeline in profile.timelines:
        yield ""
        yield drawing(timeline).rstrip("\n")
    if profile.timelines:
        yield ""


def rows(profile: Profile) -> list[Sequence[str]]:
    """The headings first, unless there are no others."""
    several = len({function.device for function in profile.functions}) > 1
    found = [row for function in profile.functions for row in _rows(function, several)]
    return [HEADINGS, *found] if found else []


def remarks(profile: Profile) -> Iterator[str]:
    for function in profile.functions:
        yield from (f"`{function.name}` {remark}." for remark in _remarks(function))
    yield from profile.notes


def _rows(function: FunctionProfile, with_device: bool) -> Iterator[Sequence[str]]:
    title = f"{function.name} ({os.path.basename(function.file)}:{function.line})"
    title += f" on {function.device}" if with_device else ""
    yield title, *_cells(function.cases, format_seconds(function.compile_seconds))
    if len(function.cases) > 1:
        shown = function.cases if len(function.cases) <= MAX_CASES + 1 else function.cases[:MAX_CASES]
        for case in shown:
            text = case.arguments
            text = text if len(text) <= MAX_ARGUMENTS_LENGTH else f"{text[: MAX_ARGUMENTS_LENGTH - 3]}..."
            yield f"  {text}", *_cells([case], "")
        if others := function.cases[len(shown) :]:
            yield f"  {len(others)} other sizes", *_cells(others, "")


def _cells(cases: Sequence[SizeProfile], compiling: str) -> Sequence[str]:
    usage = Usage.total(case.usage for case in cases)
    at_most = "<=" if usage.unknowns else ""
    bound = "-"
    if usage.bound:
        name, share = usage.bound
        bound = f"{name} (cache)" if name == MEMORY and cases[0].fits_cache else name
        bound += "?" if usage.unknowns else ""
        bound += "" if name == LAUNCH else f", {share:.0%}"
    return (
        f"{usage.calls:,}",
        compiling,
        format_seconds(usage.seconds) if usage.timed_calls else "-",
        format_seconds(usage.typical_seconds / usage.timed_calls) if usage.timed_calls else "-",
        *_rate(usage.bytes_per_second, usage.memory_share, at_most),
        *_rate(usage.flops_per_second, usage.flop_share, at_most),
        bound,
    )


def _rate(rate: float | None, share: float | None, prefix: str) -> tuple[str, str]:
    if rate is None or share is None:
        return "-", "-"
    return prefix + _billions(rate), format_share(share, prefix)


def _billions(rate: float) -> str:
    return f"{rate / 1e9:,.{0 if rate >= 1e11 else 1 if rate >= 1e9 else 3}f}"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    rows = [[" ".join(row[0].splitlines()), *row[1:]] for row in rows]
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *figures, bound in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, figures, widths), bound])


def _remarks(function: FunctionProfile) -> Iterator[str]:
    usage = function.usage
    if function.compilations > 1:
        reasons = "; ".join(function.reasons[:MAX_REASONS])
        reasons += "; and more" if len(function.reasons) > MAX_REASONS else ""
        yield f"was compiled {function.compilations} times" + (f": {reasons}" if reasons else "")
    if untimed := usage.calls - usage.timed_calls:
        yield f"has {counted(untimed, 'call')} with no time: captured in a graph, or unfinished at the end"
    if usage.unknowns:
        yield f"may do less work than is counted, as {usage.unknowns[0]} is known only at run time"
    if usage.bound and usage.bound[0] != LAUNCH and usage.bound[1] < FAR:
        few = " (few calls, so page faults and cold caches count)" if usage.calls <= 2 else ""
        yield f"is far from every limit{few}; `tilewright explain` shows its schedule"


def limit_lines(limits: PeakRates) -> Iterator[str]:
    *cached, (_, memory) = limits.bandwidths
    size, fastest = max(cached, key=lambda step: (step[1], step[0]), default=(0, memory))
    rates = [f"{name} {_billions(rate)}" for name, rate in limits.flops.items()]
    rates += [f"{name} matmuls {_billions(rate)}" for name, rate in limits.matmul_flops.items()]
    yield f"Limits measured on {limits.device} ({limits.name}):"
    in_cache = f", and {_billions(fastest)} for {format_bytes(size)} in cache" if fastest > memory else ""
    yield f"  GB/s: memory {_billions(memory)}{in_cache}"
    yield f"  GFLOP/s: {', '.join(rates)}"
    yield f"  a launch: {format_seconds(limits.launch_seconds)}"
