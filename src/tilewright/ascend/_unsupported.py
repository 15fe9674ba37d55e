"""The error for a name of the vendor's that Tilewright does not have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.errors import Error


class UnsupportedName(Error, AttributeError):
    """Also an `AttributeError`, so that a program can ask with `hasattr`."""


def refuse_other_names(module: str, hint: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that stands in for part of the vendor's `module`."""

    def refuse(name: str) -> Any:
        raise UnsupportedName(f"`{module}.{name}` is not supported by Tilewright", hint)

    return refuse
