"""`@operation`, which marks a function that only a kernel can call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from tilewright.ascend.pypto._errors import misuse
from tilewright.ascend.pypto._state import state
from tilewright.staging.trace import is_staging

F = TypeVar("F", bound=Callable[..., Any])
# The names that different versions of PyPTO give to an operation's first parameter.
_FIRST_NAMES = ("input", "input_tensor", "self", "a", "x", "base", "other")


def operation(function: F) -> F:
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
        own_state.around_call = None  # so that it does not see the operations inside this one
        try:
            return around_call(function, args, kwargs)
        finally:
            own_state.around_call = around_call

    return checked  # type: ignore[return-value]
