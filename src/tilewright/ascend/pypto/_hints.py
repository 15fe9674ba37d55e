"""Tile shapes and options. They are recorded and can be read back, but they change no result."""

from __future__ import annotations

import contextlib
import contextvars
import copy
from collections.abc import Callable, Iterator
from typing import Any

_settings: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("pypto_settings")


def setting(name: str, default: Any = None) -> Any:
    return _settings.get({}).get(name, default)


def _set(name: str, value: Any) -> None:
    merged = setting(name, {}) | value if isinstance(value, dict) else value
    _settings.set(_settings.get({}) | {name: merged})


@contextlib.contextmanager
def options(name: str = "", *in_order: Any, **settings: Any) -> Iterator[None]:
    """Both a context manager and a decorator. What is set inside it ends with it."""
    order = ("codegen", "host", "pass", "runtime", "verify", "operation", "debug")
    token = _settings.set(_settings.get({}))
    try:
        for key, value in (
            dict(zip((f"{kind}_options" for kind in order), in_order, strict=False)) | settings
        ).items():
            if value is not None:
                _set(key, value)
        yield
    finally:
        _settings.reset(token)


def reset_options() -> None:
    _settings.set({})


def set_vec_tile_shapes(*shapes: Any) -> None:
    _set("vec_tile_shapes", shapes)


def get_vec_tile_shapes() -> list[Any]:
    return list(setting("vec_tile_shapes", ()))


def set_cube_tile_shapes(
    m: Any, k: Any, n: Any, enable_split_k: bool = False, *more: Any, **hints: Any
) -> None:
    _set("cube_tile_shapes", (list(m), list(k), list(n), enable_split_k))


def get_cube_tile_shapes() -> tuple[Any, ...]:
    return copy.deepcopy((*setting("cube_tile_shapes", ([0, 0], [0, 0], [0, 0])), False)[:4])


def set_global_config(key: str, value: Any) -> None:
    _set("global_config", {key: value})


def get_global_config(key: str) -> Any:
    return setting("global_config", {}).get(key)


def ignored(*arguments: Any, **options: Any) -> None:
    """Stands for a call that only steers the vendor's compiler or its debugging aids."""


def accessors(kind: str) -> dict[str, Callable[..., Any]]:
    """`set_<kind>_options` and its twin."""

    def setter(**values: Any) -> None:
        _set(f"{kind}_options", {key: value for key, value in values.items() if value is not None})

    return {
        f"set_{kind}_options": setter,
        f"get_{kind}_options": lambda: dict(setting(f"{kind}_options", {})),
    }
