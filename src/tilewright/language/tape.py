"""Stages a call so that it can be differentiated, and notes the calls in it that bring their own gradient."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import ArgumentError, ShapeError, StagingError
from tilewright.ir import maps
from tilewright.ir.dtypes import Kind
from tilewright.ir.location import format_definition
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Buffer, Reindex, Value
from tilewright.language import manipulation, promotion, reductions, values
from tilewright.passes.differentiate import Opaque
from tilewright.runtime.trees import contains, flatten, unflatten
from tilewright.staging.blocks import Block
from tilewright.staging.hooks import callee
from tilewright.staging.source import remember_source
from tilewright.staging.storage import Local
from tilewright.staging.trace import current

Function = Callable[..., Any]


@dataclass
class Tape:
    block: Block
    opaque: dict[Value, Opaque] = field(default_factory=dict)
    # The hand-written gradients that were met, for their globals to be watched.
    rules: dict[Function, None] = field(default_factory=dict)


_tape: contextvars.ContextVar[Tape | None] = contextvars.ContextVar("tape", default=None)


def _active() -> Tape | None:
    tape = _tape.get()
    return tape if tape and tape.block is current().block else None


@contextmanager
def recording() -> Iterator[Tape]:
    """A derivative that is itself being differentiated shares its tape."""
    token = _tape.set(tape := _active() or Tape(current().block))
    try:
        yield tape
    finally:
        _tape.reset(token)


def marked(value: Value) -> Value:
    """The same elements as a value that nothing else uses."""
    return current().builder.add(Reindex(value, maps.identity(current().resolve(value.shape))))


def contents(tensor: values.Tensor) -> Value:
    """Like `_read`, but a whole tensor gives the very value that it holds."""
    storage = tensor._storage
    is_plain = isinstance(storage, Local) and not storage.memory and not tensor._margins
    held = getattr(storage, "value", None) if is_plain and storage.is_whole(tensor._view) else None
    return held or tensor._read()


class _Copy(Local):
    """Stands for an argument, which is left as it is."""

    is_written = False

    def write(self, view: IndexMap, value: Value) -> None:
        self.is_written = True
        super().write(view, value)

    def in_memory(self, *, to_write: bool = False) -> Buffer:
        self.is_written |= to_write
        return super().in_memory(to_write=to_write)


def _is_tensor(item: Any) -> bool:
    return isinstance(item, values.Tensor)


def tensors_in(item: Any, is_tensor: Callable[[Any], Any] = _is_tensor) -> list[Any]:
    leaves: list[Any] = []
    flatten(item, leaves, lambda container: True)
    return [leaf for leaf in leaves if is_tensor(leaf)]


def with_tensors(item: Any, tensors: Sequence[Any], is_tensor: Callable[[Any], Any] = _is_tensor) -> Any:
    """`item`, with these in place of its own tensors."""
    leaves, remaining = list[Any](), iter(tensors)
    tree = flatten(item, leaves, lambda container: contains(container, is_tensor))
    return unflatten(tree, (next(remaining) if is_tensor(leaf) else leaf for leaf in leaves))


def bound(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    try:
        arguments = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"`{getattr(function, '__name__', 'kernel')}`: {error}") from None
    arguments.apply_defaults()
    return arguments


def rebound(arguments: inspect.BoundArguments, *how: Any) -> inspect.BoundArguments:
    return inspect.BoundArguments(arguments.signature, with_tensors(dict(arguments.arguments), *how))


class Invocation:
    """A call on copies of its tensors. Those with equal `keys` share one, and it counts as the first's."""

    def __init__(self, function: Function, arguments: inspect.BoundArguments, keys: Sequence[Hashable]):
        self.arguments, self.given = arguments, tensors_in(arguments.arguments)
        self.firsts = [keys.index(key) for key in keys]
        self.inputs = [marked(tensor._read()) for tensor in self.given]
        storages = [_Copy(current(), value.dtype, value.shape, value) for value in self.inputs]
        copies = [values.Tensor(storage) for storage in storages]
        self.copies = [copies[first] for first in self.firsts]
        own = rebound(arguments, self.copies)
        self.returned = function(*own.args, **own.kwargs)
        self.written = [number for number, storage in enumerate(storages) if storage.is_written]
        new = {id(tensor): tensor for tensor in tensors_in(self.returned)}
        self.results = [tensor for tensor in new.values() if all(tensor is not copy for copy in copies)]
        # The new results, and then the arguments that were written.
        self.outputs = [*self.results, *(copies[number] for number in self.written)]

    def arranged(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> Any:
        """What was returned, with these in place of its outputs and of the arguments among it."""
        new = dict(
            zip(map(id, [*self.copies[::-1], *self.outputs]), [*arguments[::-1], *outputs], strict=True)
        )
        return with_tensors(self.returned, [new[id(tensor)] for tensor in tensors_in(self.returned)])

    def for_rule(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> Any:
        """As a hand-written gradient sees them: what was returned, and then what else was written."""
        returned, arranged = tensors_in(self.returned), self.arranged(outputs, arguments)
        pairs = zip(self.outputs, outputs, strict=True)
        rest = [new for output, new in pairs if all(output is not tensor for tensor in returned)]
        if not rest:
            return arranged
        found = (*(arranged if isinstance(arranged, tuple) else [arranged] * (arranged is not None)), *rest)
        return found[0] if len(found) == 1 else found


def with_rule(function: Function, rule: Function | None, /, *args: Any, **kwargs: Any) -> Any:
    """Inline `function`. If it is being differentiated, `rule(grads, results, *args)` stands for it."""
    tape = _active() if rule else None
    if not (tape and rule and tensors_in((args, kwargs))):
        return callee(function)(*args, **kwargs)
    tape.rules[rule] = None
    arguments = bound(function, args, kwargs)
    keys = [(id(tensor._storage), tensor._view) for tensor in tensors_in(arguments.arguments)]
    call = Invocation(callee(function), arguments, keys)
    outputs = [marked(value) for value in [contents(tensor) for tensor in call.outputs]]

    def pull(grads: Sequence[Value | None], results: Sequence[Value]) -> list[Value | None]:
        def zeros(like: Value) -> values.Tensor:
            return values.tensor_of(promotion.spread(promotion.converted(0, like.dtype), like.shape))

        before = [values.tensor_of(value) for value in call.inputs]
        seeds = [values.tensor_of(g) if g else zeros(y) for g, y in zip(grads, results, strict=True)]
        found = apply_rule(
            rule,
            call.for_rule(seeds, [zeros(value) for value in call.inputs]),
            call.for_rule([values.tensor_of(value) for value in results], before),
            rebound(arguments, before),
            _is_tensor,
        )
        return [_gradient(rule, g, x) for g, x in zip(found, before, strict=True)]

    tape.opaque |= dict.fromkeys(outputs, Opaque(tuple(call.inputs), tuple(outputs), pull))
    tensors = [values.tensor_of(value) for value in outputs[: len(call.results)]]
    for number, value in zip(call.written, outputs[len(tensors) :], strict=True):
        call.given[number]._write(value)
    return call.arranged([*tensors, *(call.given[number] for number in call.written)], call.given)


def apply_rule(
    rule: Function,
    grads: Any,
    results: Any,
    arguments: inspect.BoundArguments,
    is_tensor: Callable[[Any], Any],
) -> list[Any]:
    """What a hand-written gradient gives for each tensor among the arguments."""
    given = [*arguments.args, *arguments.kwargs.values()]
    found = (callee(rule) if is_tensor is _is_tensor else rule)(
        grads, results, *arguments.args, **arguments.kwargs
    )
    found = list(found) if isinstance(found, tuple | list) else [found]
    if len(found) > len(given) or any(
        not str(tensor.dtype).removeprefix("torch.").startswith(("int", "uint", "bool"))
        for tensor in tensors_in(given[len(found) :], is_tensor)
    ):
        raise _misuse(StagingError, rule, f"returns {len(found)} gradients for {len(given)} arguments")

    def matched(argument: Any, gradient: Any) -> Iterator[Any]:
        if gradient is None:
            yield from [None] * len(tensors_in(argument, is_tensor))
        elif is_tensor(argument) and is_tensor(gradient):
            yield gradient
        elif isinstance(argument, dict) and isinstance(gradient, dict) and gradient.keys() <= argument.keys():
            for key, item in argument.items():
                yield from matched(item, gradient.get(key))
        elif all(isinstance(x, tuple | list) and len(x) == len(argument) for x in (argument, gradient)):
            for pair in zip(argument, gradient, strict=True):
                yield from matched(*pair)
        elif contains(argument, is_tensor):
            raise _misuse(StagingError, rule, f"returns {gradient!r} as the gradient of {argument!r}")

    pairs = zip(given, found + [None] * len(given), strict=False)
    return [gradient for pair in pairs for gradient in matched(*pair)]


def _gradient(rule: Function, g: values.Tensor | None, x: values.Tensor) -> Value | None:
    """One for the shape that `x` was broadcast to is summed, as in PyTorch."""
    if g is None or x.dtype.kind is not Kind.FLOAT:
        return None
    if not promotion.fits(x, g._extents):
        raise _misuse(ShapeError, rule, f"returns {g!r} as the gradient of {x!r}")
    padded = (1,) * (g.ndim - x.ndim) + x._extents
    axes = tuple(axis for axis, extent in enumerate(padded) if extent == 1 and g._extents[axis] != 1)
    g = reductions.sum(g.astype(x.dtype.compute), axes, keepdims=True) if axes else g
    return manipulation.squeeze(g, tuple(range(g.ndim - x.ndim)))._read()


def _misuse(kind: type[StagingError | ShapeError], rule: Function, problem: str) -> Exception:
    error = kind(
        f"the backward `{getattr(rule, '__name__', rule)}` {problem}",
        "return a gradient of the argument's shape, or `None`, for each argument",
    )
    error.where = format_definition(rule) if hasattr(inspect.unwrap(rule), "__code__") else ""
    return error


class Gradients:
    """What a kernel knows of its own gradient."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.rule: Function | None = None
        # The kernels that compute it, by what they are asked for.
        self.backwards: dict[Hashable, Function] = {}

    def inline(self, /, *args: Any, **kwargs: Any) -> Any:
        return with_rule(self.function, self.rule, *args, **kwargs)

    def register(self, rule: Function, /) -> Function:
        if not callable(rule):
            raise ArgumentError(f"`.backward` takes a function, not {rule!r}", "write it above a `def`")
        remember_source(rule)
        self.rule, self.backwards = rule, {}
        return rule
