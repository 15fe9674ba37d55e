"""Proposes a default for each group of sweeps."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from gpu_report.records import PASSED, SKIPPED, Record

# A proposal gains this much in the geometric mean, and costs no case more than this.
MIN_GAIN, MAX_LOSS = 0.03, 0.01
# It also gains this many times what the default differed from itself.
NOISE_FACTOR = 2


def proposals(sweeps: Iterable[Record]) -> Iterator[Record]:
    """A sweep's name begins with its group and a colon."""
    groups: dict[str, list[Record]] = {}
    for sweep in sweeps:
        groups.setdefault(sweep.name.partition(":")[0], []).append(sweep)
    for group, members in groups.items():
        # A schedule that was wrong fails its sweep, whose other times still count.
        if missing := [sweep.name for sweep in members if not sweep.data]:
            yield Record(group, SKIPPED, detail=f"no times for {', '.join(missing)}")
        else:
            yield Record(group, PASSED, data=_proposal([sweep.data for sweep in members]))


def _proposal(sweeps: list[dict[str, Any]]) -> dict[str, Any]:
    speeds: dict[str, list[float]] = {}
    for row in (row for sweep in sweeps for row in sweep["schedules"] if "speed" in row):
        speeds.setdefault(json.dumps(row["settings"], sort_keys=True), []).append(row["speed"])
    noise = max(sweep["noise"] for sweep in sweeps)
    # Only what ran, and was right, in every case.
    candidates = [
        {
            "settings": json.loads(settings),
            "geometric_mean": statistics.geometric_mean(each),
            "lowest": min(each),
        }
        for settings, each in speeds.items()
        if len(each) == len(sweeps) and min(each) >= 1 - MAX_LOSS
    ]
    best = max(candidates, key=lambda candidate: candidate["geometric_mean"], default=None)
    is_clear = best and best["geometric_mean"] >= 1 + max(MIN_GAIN, NOISE_FACTOR * noise)
    return {"cases": len(sweeps), "noise": noise, "proposal": best if is_clear else None}
