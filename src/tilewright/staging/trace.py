"""The function that is being staged: where its ops go, and how its errors are reported."""

from __future__ import annotations

import contextvars
import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType

from tilewright.errors import Error, StagingError
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.builder import Builder
from tilewright.ir.index import Expr, Shape
from tilewright.ir.location import Frame, Location, format_location

_PACKAGE = Path(__file__).parent.parent
_current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def _is_user_code(code: CodeType) -> bool:
    """The operator library is written in the language, so it counts."""
    file = code.co_filename
    return file.startswith(f"{_PACKAGE / 'ops'}/") or not file.startswith((f"{_PACKAGE}/", "<tilewright "))


class Trace:
    def __init__(self, assumptions: Assumptions, base: FrameType) -> None:
        self.assumptions = assumptions
        self.builder = Builder(self._locate)
        self._numbers = itertools.count()
        self._base = base
        self._is_user: dict[CodeType, bool] = {}

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def resolve(self, shape: Shape) -> Shape:
        return tuple(map(self.assumptions.resolve, shape))

    def show(self, shape: Shape | Expr) -> str:
        """Sizes as they are in the call being staged."""
        value = self.assumptions.value
        return str(value(shape) if isinstance(shape, Expr) else tuple(map(value, shape)))

    def _locate(self) -> Location:
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self._base:
            code = frame.f_code
            if code not in self._is_user:
                self._is_user[code] = _is_user_code(code)
            if self._is_user[code]:
                frames.append(Frame(code, frame.f_lasti))
            frame = frame.f_back
        return tuple(reversed(frames))


def is_staging() -> bool:
    return _current.get() is not None


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise StagingError("this works only inside a kernel", "decorate the calling function with `@tw.jit`")
    return trace


@contextmanager
def tracing(assumptions: Assumptions, base: FrameType) -> Iterator[Trace]:
    """Whatever the code called from `base` raises comes out as an `Error` that shows the user's lines."""
    token = _current.set(trace := Trace(assumptions, base))
    try:
        yield trace
    except Error as error:
        error.where = error.where or _user_lines(error)
        raise
    except Exception as cause:
        wrapped = StagingError(
            f"{type(cause).__name__}: {cause}",
            "inside a kernel, tensors and run-time numbers work with operators and `tw` functions only",
        )
        wrapped.where = _user_lines(cause)
        raise wrapped from cause
    finally:
        _current.reset(token)
        del trace._base


def _user_lines(error: BaseException) -> str:
    frames, entry = [], error.__traceback__
    while entry:
        if _is_user_code(entry.tb_frame.f_code):
            frames.append(Frame(entry.tb_frame.f_code, entry.tb_lasti))
        entry = entry.tb_next
    return format_location(tuple(frames))
