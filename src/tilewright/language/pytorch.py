"""A jitted function's way to `tilewright.torch`, which loads when PyTorch first wants to see a call."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from tilewright.runtime import hooks
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.dynamo import hidden_from_dynamo
from tilewright.runtime.source import Source
from tilewright.runtime.variant_cache import VariantCache

try:
    from torch.compiler import is_dynamo_compiling as _tw_is_traced
except ImportError:
    _tw_is_traced = None

# By `id`, as a number is all that Dynamo can take from a generated function at no cost to other calls.
DISPATCHERS: weakref.WeakValueDictionary[int, Dispatcher] = weakref.WeakValueDictionary()


def preamble(dispatcher: Dispatcher, source: Source) -> str:
    """The line that takes Dynamo out of the generated function that binds the arguments."""
    DISPATCHERS[id(dispatcher)] = dispatcher
    if _tw_is_traced is None:
        return ""
    test, traced = (source.borrow(sys.modules[__name__], name) for name in ("_tw_is_traced", "_tw_traced"))
    return f"if {test}(): return {traced}({id(dispatcher)}, {{values}}, {{strays}})"


def register_copy(call: Callable[..., Any], dispatcher: Dispatcher, earlier_id: int) -> None:
    """The code of an unpickled entry function still has the `id` of its original's dispatcher."""
    DISPATCHERS[id(dispatcher)] = dispatcher
    constants = (id(dispatcher) if value == earlier_id else value for value in call.__code__.co_consts)
    call.__code__ = call.__code__.replace(co_consts=tuple(constants))


# Dynamo inlines this where it can. Where it cannot, it is to leave the whole call alone.
@hidden_from_dynamo
def _tw_traced(identity: int, values: tuple[Any, ...], strays: tuple[Any, ...]) -> Any:
    return hooks.pytorch_dynamo().traced(identity, values, strays)


def is_traced() -> bool:
    return _tw_is_traced is not None and bool(_tw_is_traced())


@hidden_from_dynamo
def traced_definition(function: Callable[..., Any]) -> Any:
    return hooks.pytorch_dynamo().defined(function)


def intercept(dispatcher: Dispatcher, variant_cache: VariantCache) -> Callable[..., Any]:
    return hooks.pytorch_calls().interceptor(dispatcher, variant_cache)  # type: ignore[no-any-return]
