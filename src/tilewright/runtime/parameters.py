"""A function's parameters: binding arguments to them, and which of them are compile-time."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from typing import Any

from tilewright.errors import ArgumentError, Error
from tilewright.runtime.source import Source
from tilewright.runtime.trees import Tree, leaf_names


class _Missing:
    def __reduce__(self) -> str:
        return "_MISSING"


_MISSING = _Missing()
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def is_const(parameter: Parameter) -> bool:
    """The annotation may be a string."""
    return re.search(r"\bConst\b", str(parameter.annotation)) is not None


def bound_arguments(
    name: str,
    signature: inspect.Signature,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    refusal: type[Error] = ArgumentError,
) -> inspect.BoundArguments:
    """With the defaults."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise refusal(f"`{name}`: {error}") from None
    bound.apply_defaults()
    return bound


class Parameters:
    """Here "values" are one for each parameter, with a tuple for `*args` and a dict for `**kwargs`."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function = function
        self.name = name
        try:
            # A decorator may add or supply arguments, so what it wraps only lends names and annotations.
            self.signature = inspect.signature(function, follow_wrapped=False)
            self.wrapped = inspect.signature(function).parameters
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"`tw.jit` cannot take {function!r}: {error}", "wrap it in a `def`") from None
        self.all = list(self.signature.parameters.values())

    def binder(self, source: Source, result: str, preamble: str) -> Callable[..., Any]:
        """A function with these parameters that returns `result`, an expression of their names.

        Python binds arguments far faster than we could, so let it; mistakes land in extra parameters.
        `preamble` is its first line, in which `{values}` and `{strays}` are tuples of both kinds.
        """
        kinds = (*_POSITIONAL, Parameter.VAR_POSITIONAL, Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)
        declared: dict[Any, list[str]] = {kind: [] for kind in kinds}
        for parameter in self.all:
            default = source.name(_MISSING if parameter.default is Parameter.empty else parameter.default)
            declared[parameter.kind].append(
                parameter.name if parameter.kind in VARIADIC else f"{parameter.name}={default}"
            )
        only, either, rest, keyword, options = declared.values()
        stray = [name for name, own in (("_tw_rest", rest), ("_tw_options", options)) if not own]
        header = [*only, *(["/"] if only else []), *either, f"*{(rest or ['_tw_rest'])[0]}", *keyword]
        header.append(f"**{(options or ['_tw_options'])[0]}")
        check = f"if {' or '.join(stray) or False}: {source.name(self.reject)}({', '.join(stray)})"
        values, strays = (
            f"({''.join(f'{name}, ' for name in names)})" for names in (self.signature.parameters, stray)
        )
        for name in self.signature.parameters:
            if source.defines(name) or name in stray:
                raise ArgumentError(
                    f"a kernel's parameter cannot be named `{name}`, which Tilewright uses", "rename it"
                )
        first = preamble.format(values=values, strays=strays)
        return source.function("call", header, [first, check, f"return {result}"])

    def check_given(self, values: Sequence[Any]) -> None:
        for parameter, value in zip(self.all, values, strict=True):
            if value is _MISSING:
                raise ArgumentError(f"`{self.name}` is missing its argument `{parameter.name}`")

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        return list(bound_arguments(self.name, self.signature, args, kwargs).arguments.values())

    def invoke(self, values: Sequence[Any]) -> Any:
        bound = inspect.BoundArguments(
            self.signature, dict(zip(self.signature.parameters, values, strict=True))
        )
        return self.function(*bound.args, **bound.kwargs)

    def leaves(self, trees: Sequence[Tree | None]) -> Iterator[tuple[str, bool]]:
        """The name of each leaf of the values, and whether it is annotated `Const`."""
        positional = [p for p in self.wrapped.values() if p.kind in _POSITIONAL]
        named: dict[Any, Parameter] = {
            **self.wrapped,
            **dict(enumerate(positional[sum(p.kind in _POSITIONAL for p in self.all) :])),
        }
        for parameter, tree in zip(self.all, trees, strict=True):
            parts = [(self.wrapped.get(parameter.name, parameter), parameter.name, tree)]
            if parameter.kind in VARIADIC and tree:
                parts = [
                    (named[key], named[key].name, child)
                    if key in named
                    else (parameter, f"{parameter.name}[{key!r}]", child)
                    for key, child in zip(tree.keys, tree.children, strict=True)
                ]
            for owner, name, part in parts:
                yield from ((leaf, is_const(owner) or is_const(parameter)) for leaf in leaf_names(part, name))

    def reject(self, *strays: Any) -> None:
        unknown = [name for stray in strays if isinstance(stray, dict) for name in stray]
        problem = f"has no parameter `{unknown[0]}`" if unknown else "was given too many arguments"
        raise ArgumentError(
            f"`{self.name}` {problem}", f"its parameters are {', '.join(self.signature.parameters)}"
        )
