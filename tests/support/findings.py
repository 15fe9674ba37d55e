"""Runs kernels under the checker, in this process."""

import contextlib
import os
from unittest import mock

from tilewright.interpreter.checker.findings import collecting


@contextlib.contextmanager
def checking(mode="1"):
    """Yields a list, which has the findings afterwards."""
    found = []
    with mock.patch.dict(os.environ, TILEWRIGHT_CHECK=mode), collecting() as findings:
        try:
            yield found
        finally:
            found += findings
        assert findings.launches


def checked(kernel, *arguments, mode="1", raises=()):
    """The findings of one call, as records."""
    with checking(mode) as found, contextlib.suppress(*raises):
        kernel(*arguments)
    return [finding.record() for finding in found]


def names(records):
    return sorted({record.name for record in records})


def errors(records):
    return [record for record in records if record.is_error]


def sources(record):
    """The text of its own line, and of each further one."""
    chains = [record.lines, *(lines for _, lines in record.notes), record.other]
    return [chain[-1].source for chain in chains if chain]
