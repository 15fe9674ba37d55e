"""What a job is, what became of it, and the file in which a stage keeps that."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VERSION = 1
PASSED, FAILED, CRASHED, HUNG, SKIPPED, NOT_REACHED = STATUSES = (
    "passed",
    "failed",
    "crashed",
    "hung",
    "skipped",
    "not reached",
)
BAD = (FAILED, CRASHED, HUNG)
# The characters that are kept of a text, for the first records that went badly and for all others. They keep
# a stage's file to a few megabytes even if every test fails.
MAX_DETAILED, LONG_TEXT, SHORT_TEXT = 150, 8000, 300


class ReportError(Exception):
    """It ends the command, with only its message."""


class Skip(Exception):
    """A job raises it with the reason why it does not apply."""


class Failure(Exception):
    """A job raises it if its message says all, and a traceback would not help."""


@dataclass(frozen=True)
class Job:
    name: str
    # A function with its module, such as "gpu_report.jobs.tests.run". It returns the record's data.
    function: str
    arguments: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Record:
    name: str
    status: str
    seconds: float = 0.0
    detail: str = ""
    # What the worker printed meanwhile.
    output: str = ""
    data: Any = None


@dataclass
class StageReport:
    stage: str
    # If so, it ran on the executor, and no figure in it is a measurement.
    is_rehearsal: bool
    machine: dict[str, Any]
    allowed_seconds: float
    seconds: float = 0.0
    is_finished: bool = False
    records: list[Record] = field(default_factory=list)

    @property
    def bad(self) -> list[Record]:
        return [record for record in self.records if record.status in BAD]

    def add(self, record: Record) -> None:
        length = LONG_TEXT if record.status in BAD and len(self.bad) < MAX_DETAILED else SHORT_TEXT
        output = "" if record.status in (PASSED, SKIPPED) else _clipped(record.output, length)
        self.records.append(
            dataclasses.replace(record, detail=_clipped(record.detail, length), output=output)
        )

    def save(self, folder: Path) -> None:
        text = json.dumps({"version": VERSION, **dataclasses.asdict(self)}, indent=1)
        replace_text(folder / f"{self.stage}.json", text + "\n")

    @staticmethod
    def read(path: Path) -> StageReport:
        try:
            fields = json.loads(path.read_text())
            if (version := fields.pop("version")) != VERSION:
                raise ReportError(f"{path} has version {version}, and this report reads version {VERSION}")
            return StageReport(**fields | {"records": [Record(**record) for record in fields["records"]]})
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ReportError(f"{path} is not a stage's report: {error!r}") from None


def replace_text(path: Path, text: str) -> None:
    """A reader, or a command that is killed meanwhile, sees the old text or the new."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, errors="replace")
    partial.replace(path)


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}\n[...]\n{text[-length // 2 :]}"
