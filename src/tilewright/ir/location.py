"""Where in the user's code an op came from."""

from __future__ import annotations

import inspect
import itertools
import traceback
from types import CodeType
from typing import Any, NamedTuple


class Frame(NamedTuple):
    """One instruction of a Python function; lines and columns are looked up only when shown."""

    code: CodeType
    instruction: int
    is_whole_line: bool = False

    def summary(self) -> traceback.FrameSummary:
        positions = itertools.islice(self.code.co_positions(), self.instruction // 2, None)
        line, end_line, column, end_column = next(positions)
        if self.is_whole_line:
            end_line = column = end_column = None
        return traceback.FrameSummary(
            self.code.co_filename,
            line or self.code.co_firstlineno,
            self.code.co_name,
            end_lineno=end_line,
            colno=column,
            end_colno=end_column,
        )


# The chain of inlined calls, outermost first.
Location = tuple[Frame, ...]


def format_definition(function: Any) -> str:
    """The first line of a function, in the same form."""
    code = inspect.unwrap(function).__code__
    frame = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
    return "".join(traceback.StackSummary([frame]).format()).rstrip()


def format_location(location: Location) -> str:
    """The lines of a traceback, with the expression underlined."""
    return "".join(traceback.StackSummary(frame.summary() for frame in location).format()).rstrip()
