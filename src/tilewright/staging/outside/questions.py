"""The builtins that ask what a value is. Of a stand-in or a mirror, they answer as Python would have."""

from __future__ import annotations

import abc
import sys
import types
import typing
from typing import Any

import numpy as np

from tilewright.ir.dtypes import DType
from tilewright.staging.dialect import StandIn
from tilewright.staging.outside.classes import Namespace, agreed, original_class
from tilewright.staging.outside.containers import DictMirror, ListMirror
from tilewright.staging.outside.native import Native, ask, dtype
from tilewright.staging.trace import current


def _torch() -> Any:
    """The module, if the call's tensors are PyTorch's."""
    packages = {kind.__module__ for kind in current().arguments.tensor_classes}
    return sys.modules["torch"] if packages == {"torch"} else None


def library_dtype(own: DType) -> Any:
    """What a tensor's `.dtype` would have been."""
    return own.numpy if np.ndarray in current().arguments.tensor_classes else getattr(_torch(), own.name, own)


def type_of(value: Any) -> Any:
    kind = type(value)
    if kind is DType:
        return current().outside.mirror(type(library_dtype(value)), "")
    if issubclass(kind, StandIn):
        return current().outside.mirror(agreed(value, lambda own: own), "")
    if issubclass(kind, type):
        own = type(original_class(value))
        return Type if own is type else current().outside.mirror(own, "")
    if issubclass(kind, DictMirror | ListMirror):
        return dict if issubclass(kind, dict) else list
    return value.__class__ if issubclass(kind, Native | Namespace | types.ModuleType) else kind


class _TypeType(type):
    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if cls is not Type:
            return super().__call__(*args, **kwargs)
        return type_of(*args) if len(args) == 1 else type(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type) if cls is Type else super().__instancecheck__(instance)


Type: Any = _TypeType("type", (type,), {"_tw_original": type, "__class_getitem__": lambda item: type[item]})


def _isinstance(value: Any, kinds: Any, /) -> bool:
    """Our dtypes also pass for those of the tensors' library."""
    if type(value) is DType and not isinstance(value, kinds):
        return isinstance(current().outside.mirror(library_dtype(value), ""), kinds)
    if type(value) is tuple and id(value) in current().arguments.shapes and (torch := _torch()):
        return isinstance(value, kinds) or torch.Size in map(original_class, _classes(kinds))
    if issubclass(type(value), StandIn):
        is_ours = any(kind in type(value).__mro__ for kind in _classes(kinds))
        return is_ours or agreed(value, lambda own: issubclass(own, kinds))
    return isinstance(value, kinds) | _is_registered(type(value), kinds)


def _issubclass(kind: Any, kinds: Any, /) -> bool:
    return issubclass(kind, kinds) | _is_registered(kind, kinds)


def _classes(kinds: Any) -> list[Any]:
    parts = kinds if isinstance(kinds, tuple) else typing.get_args(kinds)
    return [kind for part in parts for kind in _classes(part)] if parts else [kinds]


def _is_registered(kind: type, kinds: Any) -> bool:
    """An abstract class knows only the original of a mirror, and may come to know it at any time."""
    own, bases = original_class(kind), map(original_class, _classes(kinds))
    abstract = [x for x in bases if isinstance(x, abc.ABCMeta) and not getattr(x, "_is_protocol", False)]
    if own is kind or not abstract or any(base in own.__mro__ for base in abstract):
        return False
    return bool(ask(current().outside, own.__name__, issubclass, own, tuple(abstract)))


def _hasattr(value: Any, name: str, /) -> bool:
    if issubclass(type(value), StandIn):
        return agreed(value, lambda own: hasattr(own, name)) or value._has_own_attribute(name)
    return (
        hasattr(value._tw_value, name) if type(value) is Native and name[:2] == "__" else hasattr(value, name)
    )


def _getattr(value: Any, name: str, /, *default: Any) -> Any:
    if default and issubclass(type(value), StandIn):
        return getattr(value, name) if _hasattr(value, name) else default[0]
    return getattr(value, name, *default)


def _callable(value: Any, /) -> bool:
    return callable(value._tw_value if issubclass(type(value), Native) else value)


def _id(value: Any, /) -> int:
    if issubclass(type(value), StandIn):
        seen = current().arguments.identified
        value = next((other for other in seen if identical(value, other) is True), value)
        seen.append(value)
    return id(current().outside.known_original(value))


def identical(a: Any, b: Any) -> Any:
    """`a is b`, which may be a run-time bool."""
    if a is b:
        return True
    for one, other in ((a, b), (b, a)):
        if issubclass(type(one), StandIn):
            return one._is(other)
        if type(one) is DType and issubclass(type(other), dtype | np.dtype):
            return one == other
    trace = current()
    trace.flow.copies.check_identity(a, b)
    return trace.outside.known_original(a) is trace.outside.known_original(b)


BUILTINS = {
    "type": Type,
    "isinstance": _isinstance,
    "issubclass": _issubclass,
    "hasattr": _hasattr,
    "getattr": _getattr,
    "callable": _callable,
    "id": _id,
}
