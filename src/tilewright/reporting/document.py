"""Findings for programs to read. docs/checker.md describes the format."""

from __future__ import annotations

from typing import Any

from tilewright.reporting import text
from tilewright.reporting.records import Record, Report, SourceLine

# It changes when a field is removed or changes its meaning.
VERSION = 1


def document(report: Report, program_status: int) -> dict[str, Any]:
    return {
        "version": VERSION,
        "ok": not report.errors and not program_status,
        "program_status": program_status,
        "launches": report.launches,
        "errors": report.errors,
        "warnings": len(report.records) - report.errors,
        "findings": list(map(_finding, report.records)),
    }


def _finding(record: Record) -> dict[str, Any]:
    return {
        "severity": record.severity,
        "name": record.name,
        "code": record.code or None,
        "kernel": record.kernel,
        "message": record.message,
        **_place(record.lines),
        "other": {"role": record.role, **_place(record.other)} if record.other else None,
        "notes": [{"role": role, **_place(lines)} for role, lines in record.notes],
        "by": text.tiles(record.tiles) or None,
        "memory": record.memory.replace("`", "") or None,
        "bytes": list(record.span) or None,
        "count": record.count,
        "fix": record.fix,
    }


def _place(lines: tuple[SourceLine, ...]) -> dict[str, Any]:
    own = lines[-1]._asdict() if lines else dict.fromkeys(SourceLine._fields)
    return own | {"called_from": [line._asdict() for line in reversed(lines[:-1])]}
