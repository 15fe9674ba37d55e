"""Counts how often a function is staged."""

import logging


class Stagings(logging.Logger):
    """A write to a list would happen in every call. A kernel logs only while it is staged."""

    def __init__(self):
        super().__init__("stagings")
        self.records = []

    def handle(self, record):
        self.records.append(record)

    def __len__(self):
        return len(self.records)
