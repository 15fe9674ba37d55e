"""The variables that have kernels interpreted. The commands read this too early to import NumPy."""

from __future__ import annotations

import os

CHECK, INTERPRET = "TILEWRIGHT_CHECK", "TILEWRIGHT_INTERPRET"
VARIABLES = (CHECK, INTERPRET)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def active() -> list[str]:
    """Those that are set. With none, kernels are compiled."""
    return list(filter(is_set, VARIABLES))


def traces_nans() -> bool:
    return os.environ.get(CHECK) == "nan"
