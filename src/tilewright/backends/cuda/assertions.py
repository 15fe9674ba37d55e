"""Prints device-side assertions, which name the user's line."""

from __future__ import annotations

from tilewright.backends.code import string_literal
from tilewright.ir.location import Location, format_location


def assertion(failed: str, message: str, location: Location) -> str:
    """CUDA reports one line, which is the kernel's own; the message has those of its helpers too."""
    file, line, function = "", 0, ""
    if location:
        frame = location[0].summary()
        file, line, function = frame.filename, frame.lineno or 0, frame.name
    message, file, function = (
        string_literal(text.encode(errors="backslashreplace").decode())
        for text in (f"{message}\n{format_location(location)}\n", file, function)
    )
    return f"if ({failed}) tw_fail({message}, {file}, {line}, {function});"
