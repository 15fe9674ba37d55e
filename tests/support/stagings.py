"""Counts how often a function is staged."""

import logging

from tilewright.runtime import variant_cache
from tilewright.runtime.lowered import Lowered


class Stagings(logging.Logger):
    """A write to a list would happen in every call. A kernel logs only while it is staged."""

    def __init__(self):
        super().__init__("stagings")
        self.records = []

    def handle(self, record):
        self.records.append(record)

    def __len__(self):
        return len(self.records)


def forget_generated_code(patch):
    """Tests change the compiler's settings in memory, which the cache of generated code cannot see."""
    patch.setattr(
        variant_cache, "generated", lambda program, target: (target, Lowered(program, target)._generated)
    )
