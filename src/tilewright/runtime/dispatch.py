"""Sends a call to the variant cache for its arguments' types."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from tilewright.runtime.dynamo import outside_graphs
from tilewright.runtime.lowered import Lowered
from tilewright.runtime.methods import plain
from tilewright.runtime.origin import Origin
from tilewright.runtime.parameters import VARIADIC, Parameters, is_const
from tilewright.runtime.signature import Stage, role_of
from tilewright.runtime.source import Source
from tilewright.runtime.tensors import library_of
from tilewright.runtime.trees import Tree, contains, flatten, is_container, unflatten
from tilewright.runtime.unpacking import unpacker
from tilewright.runtime.variant_cache import VariantCache


class _Cache(dict[Any, Any]):
    """A copy of it, as in a pickle, starts empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()


class Dispatcher:
    """`call` has the function's own parameters. While `is_staging()`, it just runs the function.

    `preamble` writes the first line of `call`, and each variant cache gets `intercept` with this dispatcher.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        stage: Stage,
        is_staging: Callable[[], bool],
        preamble: Callable[[Dispatcher, Source], str],
        intercept: Callable[[Dispatcher, VariantCache], Callable[..., Any]],
    ) -> None:
        self.function = function
        self.intercept = intercept
        self.origin = Origin.of(function)
        self.name = self.origin.name
        self.parameters = Parameters(function, self.name)
        self.stage = stage
        self.is_staging = is_staging
        self.variant_caches: dict[Hashable, VariantCache] = _Cache()
        self.trees: dict[VariantCache, list[Tree | None]] = _Cache()
        self.unpackers: dict[VariantCache, Callable[..., Any]] = _Cache()
        # Kept for `intercept`, so that it lives as long as the kernel.
        self.operations: dict[Hashable, Any] = _Cache()
        self.routes: dict[tuple[type, ...], Callable[..., Any]] = _Cache()

        source, names = Source(), [parameter.name for parameter in self.parameters.all]
        types = "".join(f"{source.name(type)}({name}), " for name in names)
        route = f"{source.name(self.routes.get)}(({types}), {source.name(self.route)})"
        self.call = self.parameters.binder(source, f"{route}({', '.join(names)})", preamble(self, source))

    @outside_graphs
    def lower(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Lowered:
        variant_cache, leaves = self.variant_cache(self.parameters.bind(args, kwargs))
        return variant_cache.lower(leaves, target)

    @outside_graphs
    def route(self, *values: Any) -> Any:
        self.parameters.check_given(values)
        if self.is_staging():
            pairs = zip(self.parameters.all, values, strict=True)
            return self.parameters.invoke([_fixed(value) if is_const(p) else value for p, value in pairs])
        variant_cache, leaves = self.variant_cache(values)
        if not any(map(is_container, values)):
            self.routes[tuple(map(type, values))] = variant_cache.call
        elif any(map(library_of, leaves)):
            if variant_cache not in self.unpackers:
                self.unpackers[variant_cache] = unpacker(
                    self.trees[variant_cache], leaves, variant_cache.call, self.route
                )
            self.routes[tuple(map(type, values))] = self.unpackers[variant_cache]
        return variant_cache.call(*leaves)

    def variant_cache(self, values: Sequence[Any]) -> tuple[VariantCache, list[Any]]:
        leaves: list[Any] = []
        trees: list[Tree | None] = []
        spread = {id(v) for p, v in zip(self.parameters.all, values, strict=True) if p.kind in VARIADIC}
        for value in values:
            trees.append(
                flatten(value, leaves, lambda item: id(item) in spread or contains(item, library_of))
            )
        key = (*trees, *map(type, leaves))
        if key not in self.variant_caches:
            named = list(self.parameters.leaves(trees))
            roles = [role_of(leaf, const) for leaf, (_, const) in zip(leaves, named, strict=True)]

            def invoke(flat: Sequence[Any], convert: Callable[[Any, str], Any]) -> Any:
                remaining, pairs = iter(flat), zip(self.parameters.all, trees, strict=True)
                return self.parameters.invoke([convert(unflatten(t, remaining), p.name) for p, t in pairs])

            names, intercept = [name for name, _ in named], functools.partial(self.intercept, self)
            variant_cache = VariantCache(
                self.origin, self.stage, names, roles, leaves, invoke, intercept=intercept
            )
            self.trees[variant_cache] = trees
            self.variant_caches.setdefault(key, variant_cache)
        return self.variant_caches[key], leaves

    def values(self, variant_cache: VariantCache, leaves: Iterable[Any]) -> list[Any]:
        """The inverse of `variant_cache`."""
        remaining = iter(leaves)
        return [unflatten(tree, remaining) for tree in self.trees[variant_cache]]


def dispatcher_of(kernel: object) -> Dispatcher | None:
    found = getattr(getattr(kernel, "lower", None), "__self__", None)
    return found if isinstance(found, Dispatcher) and found.call is plain(kernel) else None


def _fixed(value: Any) -> Any:
    """A run-time number, which passes for its Python type, as a real one of that type."""
    return value.__class__(value) if value.__class__ in (bool, int, float) else value
