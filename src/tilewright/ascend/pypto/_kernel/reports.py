"""The file that a simulation leaves: the modelled timelines of this process's kernels."""

from __future__ import annotations

import os
import time
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tilewright.reporting.chrome_trace import ChromeTrace
from tilewright.reporting.timeline import Timeline
from tilewright.runtime.timelines import MAX_IN_ALL, Listener


@dataclass
class Simulation:
    folder: str
    _trace: ChromeTrace = field(default_factory=ChromeTrace)
    _kernels: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.listener = Listener(self._add)

    @property
    def _path(self) -> Path:
        return Path("output", self.folder, "CostModelSimulationOutput", "merged_swimlane.json")

    def _add(self, timeline: Timeline) -> None:
        self._kernels.add(timeline.kernel)
        self._trace.add_timeline(timeline)
        self._write()

    def _write(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(self._trace.text())
        except OSError as error:
            warnings.warn(f"the simulation's report was not written: {error}", stacklevel=3)

    def mention(self, kernel: str) -> None:
        """Programs look for the file whether or not they have asked for a timeline."""
        hint = "A timeline takes the option `run_mode=RunMode.SIM` or `runtime_debug_mode=1`"
        if kernel not in self._kernels and len(self._kernels) <= MAX_IN_ALL:
            self._add(Timeline(kernel, (), (f"{hint}, and only a process's first launches get one.",)))
        elif not self._path.exists():
            self._write()


@cache
def _simulation(process: int) -> Simulation:
    return Simulation(f"output_{time.strftime('%Y%m%d_%H%M%S')}_0_{process}_0")


def own_simulation() -> Simulation:
    return _simulation(os.getpid())
