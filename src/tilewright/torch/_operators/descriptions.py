"""The text by which a graph names an operation. It is stored in exported programs and keys PyTorch's caches.

It is JSON, and holds all that a graph relies on: the function, its constants, and what it returns and writes.
What the function computes is looked up when it runs, so no cache of PyTorch's can hold a stale one.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import importlib
import inspect
import itertools
import json
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from tilewright.errors import ArgumentError, StagingError
from tilewright.ir.dtypes import DType, as_dtype
from tilewright.runtime.dispatch import Dispatcher, dispatcher_of
from tilewright.runtime.methods import plain
from tilewright.runtime.parameters import is_const
from tilewright.runtime.signature import Role, role_of
from tilewright.runtime.trees import Tree, attributes_of, is_dataclass, unflatten
from tilewright.runtime.variant_cache import bounded
from tilewright.staging.modes import Modes
from tilewright.torch._operators.lookup import signature_of
from tilewright.torch._operators.operations import BLANKS, Operation, Options
from tilewright.torch._operators.replay import Frozen
from tilewright.torch._operators.signatures import AbstractSignature

VERSION = 1
_CONTAINERS = {"tuple": tuple, "list": list}


class Described:
    """An operation, and what a graph expects of it."""

    def __init__(
        self, operation: Operation, fields: dict[str, Any], traced: AbstractSignature | None
    ) -> None:
        self.operation, self.traced, self._objects = operation, traced, operation.objects()
        self.written = tuple(fields.get("writes", ()))
        self.results = [(dtype, len(shape)) for dtype, *shape in fields["results"]]
        read = [number for number in operation.tensors if number not in self.written]
        order = [*read, *operation.floats, *operation.integers, *self.written]
        # Where each input is among an operator's arguments.
        self.read_count, self.places = len(read), sorted(range(len(order)), key=order.__getitem__)
        self._checked: dict[Hashable, AbstractSignature] = {}

    def signature(self, inputs: Sequence[Any]) -> AbstractSignature:
        """For a real call, which raises unless the function is going to do as the graph expects."""
        key = self.operation.key(inputs)
        signature = self._checked.get(key)
        if signature is None or signature.is_outdated():
            operation = self.operation
            if operation.options.is_pinned and self.traced and self.traced.is_outdated():
                operation = Frozen.at(self.traced)
            bounded(self._checked)[key] = signature = self.checked(signature_of(operation, inputs))
            if self.traced and not self.traced.predicts(signature, inputs):
                del self._checked[key]
                raise self._changed()
        return signature

    def checked(self, signature: AbstractSignature) -> AbstractSignature:
        results = [(buffer.dtype.name, len(buffer.shape)) for buffer in signature.program.results]
        if (signature.written, results) != (self.written, self.results):
            raise self._changed()
        return signature

    def _changed(self) -> StagingError:
        return StagingError(
            f"`{self.operation.name}` does not return or write what it did when this graph was traced",
            "trace it again; if that depends on a size, make the size static",
        )


_known: dict[str, Described] = {}


def describe(signature: AbstractSignature) -> str:
    if "description" not in signature.notes:
        signature.notes["description"] = _register(signature)
    text: str = signature.notes["description"]
    return text


def look_up(text: str) -> Described:
    return _known.get(text) or _known.setdefault(text, _load(text))


def _register(signature: AbstractSignature) -> str:
    operation, options = signature.operation, signature.operation.options
    inputs = [_Input(role, number) for number, role in enumerate(operation.roles)]
    try:
        arguments = zip(operation.dispatcher.parameters.all, operation.values(inputs), strict=True)
        fields: dict[str, Any] = {
            "kernel": _name_of(operation.dispatcher.call),
            "arguments": {parameter.name: _encoded(value) for parameter, value in arguments},
        }
    except _NoName:
        fields = {"kernel": operation.name, "local": signature.digest}
    results = zip(signature.program.results, signature.shapes, strict=True)
    fields["results"] = [[buffer.dtype.name, *map(str, shape)] for buffer, shape in results]
    use, modes = signature.staged.modes, options.modes
    has_modes = modes.matmul_dtype or use.asked or use.switches_autocast
    optional = {"writes": signature.written, "modes": has_modes and _encoded(tuple(modes))}
    fields |= {key: value for key, value in optional.items() if value} | {"version": VERSION}
    # A function that is defined again gets the name of one that older graphs still call.
    for serial in itertools.count():
        text = json.dumps(fields | ({"serial": serial} if serial else {}), separators=(",", ":"))
        known = _known.setdefault(text, Described(operation, fields, signature))
        if known.traced is signature or (known.operation is operation and not options.is_pinned):
            break
    return text


def _load(text: str) -> Described:
    try:
        fields = json.loads(text)
        version, name = fields["version"], fields["kernel"]
    except (ValueError, KeyError, TypeError):
        raise ArgumentError(f"{text!r} does not describe a jitted function") from None
    if version != VERSION:
        raise ArgumentError(f"`{name}` was exported in format {version}, not {VERSION}", "upgrade Tilewright")
    if "local" in fields:
        raise ArgumentError(
            f"`{name}` was traced in another process, and it or an argument has no name by which to find it",
            "define it, and the functions that it is passed, at the top level of a module",
        )
    dispatcher = dispatcher_of(_named(name))
    if dispatcher is None:
        raise ArgumentError(f"`{name}` is not a `tw.jit` function")
    return Described(_bound(dispatcher, fields), fields, None)


def _bound(dispatcher: Dispatcher, fields: dict[str, Any]) -> Operation:
    stored, parameters = fields["arguments"], dispatcher.parameters.signature.parameters
    required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    changed = ArgumentError(
        f"`{dispatcher.name}` has other parameters than when it was exported", "export it again"
    )
    if not required <= stored.keys() <= parameters.keys():
        raise changed

    # The inputs are met in the order of the leaves. A number that the function has gained since, by way of a
    # default, is not among them.
    slots: list[int | None] = []
    values = []
    for name, parameter in parameters.items():
        if name not in stored and role_of(parameter.default, is_const(parameter)) is not Role.CONSTANT:
            slots.append(None)
        values.append(_decoded(stored[name], slots) if name in stored else parameter.default)
    variant_cache, leaves = dispatcher.variant_cache(values)
    if len(slots) != sum(role is not Role.CONSTANT for role in variant_cache.roles):
        raise changed
    remaining = iter(slots)
    slots = [None if role is Role.CONSTANT else next(remaining) for role in variant_cache.roles]
    # In the first release, autocast reached matmuls only, and a node named their dtype.
    modes = Modes(matmul_dtype=as_dtype(fields["products"]) if "products" in fields else None)
    modes = Modes(*_decoded(fields["modes"], [])) if "modes" in fields else modes
    return Operation(dispatcher, variant_cache, leaves, Options(tuple(slots), modes))


@dataclasses.dataclass(frozen=True)
class _Input:
    role: Role
    number: int


class _NoName(Exception):
    """The value means nothing to another process."""


def _encoded(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is _Input:
        return [value.role.name.lower(), value.number]
    if kind in _CONTAINERS.values():
        return [kind.__name__, *map(_encoded, value)]
    if kind is dict:
        return ["dict", *(_encoded(item) for item in value.items())]
    if kind is DType:
        return ["dtype", value.name]
    if kind is torch.dtype:
        return ["name", str(value).replace(".", ":")]
    if isinstance(value, enum.Enum):
        return ["name", f"{_name_of(kind)}.{value.name}"]
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return ["record", _name_of(kind), _encoded(value._asdict())]  # type: ignore[attr-defined]
    if is_dataclass(value):
        return ["object", _name_of(kind), _encoded(attributes_of(value))]
    return ["name", _name_of(value)]


def _decoded(value: Any, inputs: list[int | None]) -> Any:
    match value:
        case ["tensor" | "integer" | "float" as role, number]:
            inputs.append(number)
            return BLANKS[Role[role.upper()]]
        case ["dtype", name]:
            return as_dtype(name)
        case ["name", name]:
            return _named(name)
        case ["record", name, fields]:
            return _named(name)(**_decoded(fields, inputs))
        case ["object", name, attributes]:
            found = _decoded(attributes, inputs)
            return unflatten(Tree(_named(name), tuple(found), (None,) * len(found)), iter(found.values()))
        case [container, *items]:
            return {**_CONTAINERS, "dict": dict}[container](_decoded(item, inputs) for item in items)
    return value


def _name_of(value: Any) -> str:
    """From the outermost package that has it, which is the public one."""
    packages, name = str(getattr(value, "__module__", "")).split("."), getattr(value, "__qualname__", "?")
    for count in range(1, len(packages) + 1):
        module = ".".join(packages[:count])
        found = sys.modules.get(module)
        for part in (name := name.removesuffix(".__func__")).split("."):
            found = inspect.getattr_static(found, part, None)
        if found is value or plain(found) is value:
            return f"{module}:{name}"
    raise _NoName


def _named(name: str) -> Any:
    """It imports nothing of the user's, as loading a graph should run no code that they did not ask for."""
    module, _, path = name.partition(":")
    if module.partition(".")[0] == "tilewright":
        importlib.import_module(module)
    try:
        return functools.reduce(getattr, path.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        raise ArgumentError(
            f"a graph needs `{name}`, which is not loaded", f"import `{module}` first"
        ) from None
