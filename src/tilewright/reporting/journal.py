"""A file to which every process of a program adds a line for each launch, so that no exit loses one."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable

from tilewright.reporting.records import Record, Report


def create() -> str:
    descriptor, path = tempfile.mkstemp(prefix="tilewright-findings-")
    os.close(descriptor)
    return path


def append(path: str, records: Iterable[Record]) -> bool:
    """False if its reader has ended."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    except FileNotFoundError:
        return False
    # One write, so that the lines of several processes do not mix.
    with open(descriptor, "wb", buffering=0) as file:
        file.write(f"\n{json.dumps([vars(record) for record in records])}".encode())
    return True


def consume(path: str) -> Report:
    """Reads it, and removes it."""
    report = Report()
    with open(path, encoding="ascii") as file:
        os.unlink(path)
        for line in file:
            with contextlib.suppress(json.JSONDecodeError):  # its writer was killed
                report.add(map(Record.parsed, json.loads(line)))
                report.launches += 1
    return report
