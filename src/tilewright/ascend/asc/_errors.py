"""Errors that are also of the kinds that pyasc raises, since programs catch those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tilewright import errors
from tilewright.ascend._unsupported import UnsupportedName, refuse_other_names

TIERS = "docs/asc.md lists what is"


class WrongType(errors.DTypeError, TypeError):
    pass


class WrongValue(errors.ArgumentError, ValueError):
    pass


class WrongOption(errors.ArgumentError, RuntimeError):
    pass


class FailedAssertion(errors.StagingError, AssertionError):
    pass


def unsupported(what: str) -> NoReturn:
    raise UnsupportedName(f"{what} is not supported by Tilewright", TIERS)


def refuse_others(module: str) -> Callable[[str], Any]:
    return refuse_other_names(module, TIERS)


class Partial:
    """An object that has only some of the members that it has in pyasc."""

    def __getattr__(self, name: str) -> Any:
        unsupported(f"`{type(self).__name__}.{name}`")


def translated(error: errors.Error) -> errors.Error:
    """Converts an exception that Python raised during staging to the kind that pyasc raises."""
    cause = error.__cause__
    if type(error) is not errors.StagingError or cause is None:
        return error
    kinds: dict[type, type[errors.Error]] = {
        TypeError: WrongType,
        AssertionError: FailedAssertion,
        ValueError: WrongValue,
    }
    result = kinds.get(type(cause), errors.StagingError)(error.message)
    result.where = error.where
    return result
