"""Builds the small Python functions that a warm call runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any


class Source:
    def __init__(self) -> None:
        self._objects: dict[str, Any] = {"__name__": __name__}
        self._names: dict[int, str] = {}

    def name(self, value: object) -> str:
        """A global of the function, bound to `value`."""
        name = self._names.setdefault(id(value), f"_tw{len(self._names)}")
        self._objects[name] = value
        return name

    def borrow(self, module: ModuleType, name: str) -> str:
        """A global that Dynamo can follow, which looks for it in the module that the function claims."""
        self._objects |= {"__name__": module.__name__, name: getattr(module, name)}
        return name

    def defines(self, name: str) -> bool:
        return name in self._objects and name != "__name__"

    def function(self, name: str, parameters: Iterable[str], body: Iterable[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def {name}({', '.join(parameters)}):", *body])
        namespace = dict(self._objects)
        exec(compile(text, f"<tilewright {name}>", "exec"), namespace)
        function: Callable[..., Any] = namespace.pop(name)  # or the two would wait for the collector
        return function
