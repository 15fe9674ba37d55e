"""Binds a call's arguments, and sends it to the family of variants for their types."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from inspect import Parameter
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.runtime.family import Family
from tilewright.runtime.lowered import Lowered, target_named
from tilewright.runtime.signature import Stage, role_of, specialise
from tilewright.runtime.source import Source
from tilewright.runtime.tensors import library_of
from tilewright.runtime.trees import Tree, contains, flatten, leaf_names, unflatten

_MISSING = type("Missing", (), {})()
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_KINDS = sorted(
    (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY, *_VARIADIC)
)


class Dispatcher:
    """`call` has the function's own parameters. While `is_staging()`, it just runs the function."""

    def __init__(self, function: Callable[..., Any], stage: Stage, is_staging: Callable[[], bool]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", "kernel")
        self.stage = stage
        self.is_staging = is_staging
        self.signature = inspect.signature(function)
        self.parameters = list(self.signature.parameters.values())
        self.families: dict[Hashable, Family] = {}
        self.routes: dict[tuple[type, ...], Callable[..., Any]] = {}
        self.call = self._binder()

    def lower(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Lowered:
        family, leaves = self._family(self._bound(args, kwargs))
        call = family.describe(leaves)
        call.kind()
        chosen = target_named(call.device if target is None else target)
        staged = specialise(self.name, call, self.stage, chosen.device.vector_alignment, any_width=False)
        return Lowered(staged.program, chosen)

    def _binder(self) -> Callable[..., Any]:
        """Python binds arguments far faster than we could, so let it; mistakes land in extra parameters."""
        source = Source()
        declared: dict[Any, list[str]] = {kind: [] for kind in _KINDS}
        for parameter in self.parameters:
            default = _MISSING if parameter.default is Parameter.empty else parameter.default
            text = (
                parameter.name if parameter.kind in _VARIADIC else f"{parameter.name}={source.name(default)}"
            )
            declared[parameter.kind].append(text)
        only, either, rest, keyword, options = declared.values()
        stray = ["_tw_rest"] * (not rest) + ["_tw_options"] * (not options)
        header = [*only, *["/"] * bool(only), *either, f"*{(rest or ['_tw_rest'])[0]}", *keyword]
        header.append(f"**{(options or ['_tw_options'])[0]}")
        values = "".join(f"{parameter.name}, " for parameter in self.parameters)
        types = "".join(f"{source.name(type)}({parameter.name}), " for parameter in self.parameters)
        body = [
            f"if {' or '.join(stray) or False}: {source.name(self._reject)}({', '.join(stray)})",
            f"return {source.name(self.routes.get)}(({types}), {source.name(self._route)})({values})",
        ]
        return source.function("call", header, body)

    def _reject(self, *strays: Any) -> None:
        unknown = [name for stray in strays if isinstance(stray, dict) for name in stray]
        problem = f"has no parameter `{unknown[0]}`" if unknown else "was given too many arguments"
        raise ArgumentError(
            f"`{self.name}` {problem}", f"its parameters are {', '.join(self.signature.parameters)}"
        )

    def _bound(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"`{self.name}`: {error}") from None
        bound.apply_defaults()
        return list(bound.arguments.values())

    def _invoke(self, values: Sequence[Any]) -> Any:
        bound = inspect.BoundArguments(
            self.signature, dict(zip(self.signature.parameters, values, strict=True))
        )
        return self.function(*bound.args, **bound.kwargs)

    def _route(self, *values: Any) -> Any:
        for parameter, value in zip(self.parameters, values, strict=True):
            if value is _MISSING:
                raise ArgumentError(f"`{self.name}` is missing its argument `{parameter.name}`")
        if self.is_staging():
            return self._invoke(values)
        family, leaves = self._family(values)
        # A container may hold tensors on one call and constants on the next, so it is looked into each time.
        if not any(isinstance(value, tuple | list | dict) for value in values):
            self.routes[tuple(map(type, values))] = family.call
        return family.call(*leaves)

    def _family(self, values: Sequence[Any]) -> tuple[Family, list[Any]]:
        leaves: list[Any] = []
        trees: list[Tree | None] = []
        for parameter, value in zip(self.parameters, values, strict=True):
            spread = value if parameter.kind in _VARIADIC else None
            trees.append(flatten(value, leaves, lambda item: item is spread or contains(item, library_of)))  # noqa: B023
        key = (*trees, *map(type, leaves))
        if key not in self.families:
            named = [
                (name, re.search(r"\bConst\b", str(parameter.annotation)) is not None)
                for parameter, tree in zip(self.parameters, trees, strict=True)
                for name in leaf_names(tree, parameter.name)
            ]
            roles = [role_of(leaf, is_const) for leaf, (_, is_const) in zip(leaves, named, strict=True)]

            def invoke(flat: Sequence[Any]) -> Any:
                remaining = iter(flat)
                return self._invoke([unflatten(tree, remaining) for tree in trees])

            names = [name for name, _ in named]
            self.families.setdefault(key, Family(self.name, self.stage, names, roles, leaves, invoke))
        return self.families[key], leaves
