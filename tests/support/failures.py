"""What a check that fails while a kernel runs looks like on each back end."""

import contextlib
import linecache
import re

import pytest

import tilewright as tw
from support.emulated_gpu import DRIVER


@contextlib.contextmanager
def failing(run, on_the_host, on_a_gpu):
    """Both are patterns for the message and the user's line."""
    if run.name == "cuda":
        pytest.skip("an assertion ends the use of a card for the whole process")
    if "cuda" not in run.name:
        with pytest.raises(tw.ShapeError, match=f"(?s){on_the_host}"):
            yield
        return
    with pytest.raises(tw.ShapeError, match="device-side assertion"):
        yield
    failed = DRIVER.assertions.pop()
    assert re.search(f"(?s){on_a_gpu}", failed.assertion), failed.assertion
    # The driver prints this file and line first. They are those of the kernel's own frame in the message.
    frame = re.search(r'File "(.*)", line (\d+), in .*\n\s*(.*)', failed.assertion)
    line = linecache.getline(failed.file, failed.line).strip()
    assert frame.groups() == (failed.file, str(failed.line), line)
