"""Every name here is a function that refuses."""

from typing import Any

from tilewright.ascend.pypto._errors import left_out


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return left_out(f"distributed.{name}", "programs for several cards")
