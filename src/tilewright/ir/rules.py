"""The kinds of mistake that the checker reports."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from tilewright.ir.location import Location


class Severity(enum.StrEnum):
    """A wrong or lost value, a race, a bad access and a hang are errors; the rest are warnings."""

    ERROR = "error"
    WARNING = "warning"


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Severity
    fix: str
    # Rules that share a cause share a short code.
    code: str = ""


@dataclass(frozen=True)
class Related:
    """Another line that has a part in a mistake."""

    role: str
    location: Location
