"""Everything that Tilewright raises."""

from __future__ import annotations

import contextvars

# While a function is staged, every error is noted here, so that the function cannot hide one by catching it.
RAISED: contextvars.ContextVar[list[Error] | None] = contextvars.ContextVar("raised", default=None)


class Error(Exception):
    """The base of every Tilewright error: what is wrong, where in the user's code, and how to fix it."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.where = ""
        if (raised := RAISED.get()) is not None:
            raised.append(self)

    def __str__(self) -> str:
        parts = [self.message, self.where, f"  hint: {self.hint}" if self.hint else ""]
        return "\n".join(part for part in parts if part)


class ArgumentError(Error):
    """An argument cannot be used: its kind, value, device or memory is wrong."""


class ShapeError(Error):
    """Shapes, axes or indices do not fit together."""


class FailedCheck(ShapeError):
    """One that was found while a kernel ran, so that its outputs may be partly written."""


class DTypeError(Error):
    """An operation is not defined for these dtypes."""


class StagingError(Error):
    """Python code that cannot become part of a kernel."""


class ToolchainError(Error):
    """The compiler, the cache or the GPU driver is missing or failed."""


class InternalError(Error):
    """A fault in Tilewright itself."""

    def __init__(self, message: str, hint: str | None = "this is a bug in Tilewright; please report it"):
        super().__init__(message, hint)
