"""Which kernel a variant cache belongs to, in terms that its author knows."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Origin:
    """Two are equal if they are the same kernel."""

    name: str
    # The front end that it is written for, as reports name it.
    dialect: str
    file: str
    line: int
    # With the classes and functions around it.
    qualified_name: str = field(compare=False)
    # How calls reach this variant cache, where a kernel has several ways.
    route: str = field(default="directly", compare=False)
    # The function, which tells apart the kernels that one `def` has made.
    definition: Any = field(default=None, compare=False, repr=False)
    # Whether it was defined with `tune=True`.
    tunes: bool = field(default=False, compare=False)
    # Whether its author has chosen its tiles and buffers, which leaves nothing to tune.
    is_hand_scheduled: bool = field(default=False, compare=False)
    # Empty unless it cannot be compiled for a GPU.
    why_cpu_only: str = field(default="", compare=False)
    # How many of the variant cache's first arguments the dialect has added, which the user never sees.
    hidden: int = field(default=0, compare=False)

    @classmethod
    def of(cls, function: Any, dialect: str = "tw") -> Origin:
        name, definition = getattr(function, "__name__", "kernel"), function
        # A backward is placed where its forward is.
        while True:
            function = inspect.unwrap(function)
            inner = function.func if isinstance(function, functools.partial) else None
            if inspect.isfunction(function):
                inner = getattr(function, "forward", None)
            if inner is None:
                break
            function = inner
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        file, line, path = (code.co_filename, code.co_firstlineno, code.co_qualname) if code else ("", 0, "")
        scope, dot, _ = path.replace(".<locals>", "").rpartition(".")
        return cls(name, dialect, file, line, scope + dot + name, definition=definition)
