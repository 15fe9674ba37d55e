"""How the program's processes tell the command what they do, at once, so that a crash loses nothing."""

from __future__ import annotations

import os
import struct
from dataclasses import dataclass

from tilewright.reporting import journal

# A launch: its site, process, thread and start, the host's seconds and the device's. On a GPU the first
# record has NaN for the device's, and a second, with NaN for the host's, follows when the work has ended.
LAUNCH = struct.Struct("<qqqddd")


@dataclass(frozen=True)
class Compiled:
    """`function` is the name, dialect, file, line and device."""

    function: tuple[str, str, str, int, str]
    arguments: str
    process: int
    thread: int
    start: float
    seconds: float
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Site:
    """A variant at one set of sizes, and the work of one call. A count with no bound is infinite."""

    number: int
    function: tuple[str, str, str, int, str]
    arguments: str
    launches: float
    bytes: float
    flops: float
    matmul_flops: float
    weighted_operations: float
    unknowns: tuple[str, ...]
    # The widest float that it computes in, and its matmuls' operands.
    arithmetic: str
    matmuls: str | None


class Log:
    """Launches are many, and go in a file of their own."""

    def __init__(self) -> None:
        self._journal = journal.create()
        self._launches = journal.create("launches")

    def add(self, item: object) -> None:
        journal.append_object(self._journal, item)

    def add_launch(self, *fields: float) -> None:
        journal.append_bytes(self._launches, LAUNCH.pack(*fields))

    def consume(self) -> tuple[list[object], bytes]:
        with open(self._launches, "rb") as file:
            os.unlink(self._launches)
            launches = file.read()
        return journal.consume_objects(self._journal), launches[: len(launches) // LAUNCH.size * LAUNCH.size]
