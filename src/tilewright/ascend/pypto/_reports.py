"""The files that a simulation leaves. There is no timing model, so the times are this process's own."""

from __future__ import annotations

import json
import os
import time
import warnings
from functools import cache
from pathlib import Path
from typing import Any

_events: list[dict[str, Any]] = []


@cache
def _folder_name(process: int) -> str:
    return f"output_{time.strftime('%Y%m%d_%H%M%S')}_0_{process}_0"


def write_timeline(kernel: str, start: float, end: float) -> None:
    """An event for each call that compiled."""
    _events.append(
        {"name": kernel, "ph": "X", "pid": 0, "tid": 0, "ts": start * 1e6, "dur": (end - start) * 1e6}
    )
    folder = Path("output", _folder_name(os.getpid()), "CostModelSimulationOutput")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "merged_swimlane.json").write_text(json.dumps({"traceEvents": _events}))
    except OSError as error:
        warnings.warn(f"the simulation's report was not written: {error}", stacklevel=3)
