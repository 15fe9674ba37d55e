"""The private decorator that models import."""

from typing import Any


def op_wrapper(function: Any) -> Any:
    return function
