"""Staging raises Tilewright's errors, which gather the user's lines. They become PyPTO's on the way out."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from tilewright import errors
from tilewright.ascend.pypto import error
from tilewright.ascend.pypto._state import state
from tilewright.staging.trace import is_staging

F = TypeVar("F", bound=Callable[..., Any])
# What programs of different ages call an operation's first parameter.
_FIRST_NAMES = ("input", "input_tensor", "self", "a", "x", "base", "other")


def misuse(message: str, hint: str | None = None) -> Exception:
    return errors.ShapeError(message, hint) if is_staging() else error.FeError(errors.Error(message, hint))


def translated(raised: BaseException) -> error.PyptoError:
    """Of what was raised while a kernel was staged or compiled."""
    if isinstance(raised, error.PyptoError):
        return raised
    if isinstance(raised, errors.FailedCheck):
        return error.PyptoRtError(raised)
    cause = raised.__cause__ if type(raised) is errors.StagingError else None
    if cause is not None and isinstance(raised, errors.Error):
        raised.hint = None  # it speaks of Tilewright's own language
    if isinstance(cause, error.PyptoError):
        return type(cause)(raised)
    if isinstance(raised, errors.ArgumentError | errors.ShapeError | errors.DTypeError):
        return error.FeError(raised)
    if isinstance(raised, errors.ToolchainError | errors.InternalError):
        return error.PassError(raised)
    if isinstance(raised, errors.StagingError) and isinstance(cause, NameError | AttributeError | None):
        return error.RenderedParserError(raised)
    if isinstance(raised, errors.Error):
        is_parsing = isinstance(raised, AttributeError)
        kind = error.FeError if isinstance(cause, TypeError) else error.PyptoGeneralError
        return (error.RenderedParserError if is_parsing else kind)(raised)
    return error.PyptoGeneralError(f"{type(raised).__name__}: {raised}")


def operation(function: F) -> F:
    """Something that only a kernel can do."""
    code = inspect.unwrap(function).__code__
    own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if not is_staging():
            raise misuse(f"`{checked.__name__}` works only inside a kernel", "see `pypto.frontend.jit`")
        if not args and own and own[0] not in kwargs:
            args = tuple(kwargs.pop(name) for name in _FIRST_NAMES if name in kwargs and name not in own)
        if not (around_call := (own_state := state()).around_call):
            return function(*args, **kwargs)
        own_state.around_call = None  # it is not to see the operations that this one is made of
        try:
            return around_call(function, args, kwargs)
        finally:
            own_state.around_call = around_call

    return checked  # type: ignore[return-value]


def left_out(name: str, what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise misuse(f"`pypto.{name}` is not supported by Tilewright, which leaves out {what}")

    return refuse
