"""Counts how often a function is staged."""

import logging
import uuid

from tilewright.runtime import program_cache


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
    patch.setattr(program_cache, "compiler_version", lambda: uuid.uuid4().hex)
