"""The undefined elements of an output when a launch has ended. What was overwritten before did no harm."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tilewright.interpreter.checker import rules
from tilewright.interpreter.checker.definedness import Causes, UndefinedCause
from tilewright.interpreter.checker.findings import Finding, lines_of
from tilewright.interpreter.checker.history import distinct
from tilewright.interpreter.checker.shadow import Shadow
from tilewright.ir.location import Location
from tilewright.ir.rules import Related


def undefined_contents(output: Shadow, causes: Causes) -> Iterator[Finding]:
    if output.undefined is None:
        return
    alike: dict[UndefinedCause, list[int]] = defaultdict(list)
    for number in filter(None, distinct(output.undefined)):
        alike[causes[number]._replace(tile="")].append(number)
    for cause, numbers in alike.items():
        what = (
            f"a value that reaches {output.label}" if cause.store or cause.use else f"part of {output.label}"
        )
        finding = finding_of(cause, f"{what} is undefined", cause.store)
        finding.memory = output.label
        finding.span = output.span(np.flatnonzero(np.isin(output.undefined, numbers)))
        finding.tiles = dict.fromkeys(filter(None, (causes[number].tile for number in numbers)))
        yield finding


def finding_of(cause: UndefinedCause, what: str, location: Location) -> Finding:
    """The finding points at the harmful use, if that has a line, and its notes lead back to the cause."""
    location = location or cause.use or cause.location
    trail = {lines_of(cause.use): Related("it is first used by", cause.use)}
    trail[lines_of(cause.location)] = Related("it comes from", cause.location)
    notes = [line for lines, line in trail.items() if lines and lines != lines_of(location)]
    rule, related = cause.rule or rules.UNDEFINED_VALUE, notes.pop() if notes else None
    return Finding(rule, f"{what}, because {cause.why}", location, related, notes=tuple(notes))
