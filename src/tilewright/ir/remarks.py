"""What staging and the passes say of their decisions. A remark stays on the loop or buffer that it is about.

So one that a later pass undoes is gone with its subject. Nothing that is compiled depends on them.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tilewright.ir.location import Location


class Topic(enum.Enum):
    # Of a grid: why it is not part of the kernel before it.
    APART = enum.auto()
    # Of a grid or a loop: how one of the program's own loops runs, and why.
    PARALLEL = enum.auto()
    SERIAL = enum.auto()
    # Of a loop: that its first iteration has been taken out.
    PEELED = enum.auto()
    # Of a buffer: why a value goes through it.
    STORED = enum.auto()


@dataclass(frozen=True)
class Remark:
    """`text` has `{0}` and `{1}` for `lines`, and `{buffer}`. It is never the user's text."""

    topic: Topic
    # The loop or the value.
    subject: Location
    text: str
    lines: tuple[Location, ...] = ()
    # An `ops.Buffer`, which may have a remark of its own.
    buffer: Any = None


def on_loops(remarks: Iterable[Remark]) -> tuple[Remark, ...]:
    return tuple(remark for remark in remarks if remark.topic in (Topic.PARALLEL, Topic.SERIAL))


def written_grid(location: Location) -> tuple[Remark, ...]:
    return (
        Remark(Topic.APART, location, "a grid is a kernel of its own"),
        Remark(Topic.PARALLEL, location, "it is a grid"),
    )


def written_loop(location: Location) -> tuple[Remark, ...]:
    """Unless it is outside every kernel, where a pass decides."""
    return (Remark(Topic.SERIAL, location, "it is within a tile"),)
