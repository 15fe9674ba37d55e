"""The backward of a kernel, for whichever framework keeps track of gradients. It is private.

A call's *tensors* are numbered in the order of the kernel's parameters, and depth first within tuples, lists
and dicts. Its *outputs* are the distinct new tensors that it returns, in the same order, and then the
arguments that it writes, by number. An argument that is returned is not a new tensor.

    plan = plan_gradient(kernel, wanted, args, kwargs)  # before the forward runs; it may raise
    ...                                                 # copy what is both written and saved, and run it
    gradients = plan.backward(grads, results, *args, **kwargs)

- `grads` is a tuple with an entry for each output: a tensor of its shape, or `None` for zero. For a written
  argument it is the gradient of the final contents.
- `results` is a tuple with an entry for each output too: the output if `plan.saved_outputs` has its number,
  and otherwise `None`.
- `args` and `kwargs` are the forward's, holding what they held *before* it ran. A tensor that is not in
  `plan.saved` is never read, so any with its shape, dtype and device will do, such as an expanded scalar.
- It returns a tuple with a new tensor for each of `wanted`, of that argument's shape and dtype, and writes to
  nothing. For a written argument it is the gradient of the initial contents.

`plan.backward` is an ordinary kernel, so it has a plan of its own, which gives second derivatives.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.autodiff.differentiate import Derivative, NotDifferentiable
from tilewright.autodiff.speculation import speculated
from tilewright.autodiff.terms import Emitter
from tilewright.errors import ArgumentError, DTypeError, StagingError
from tilewright.ir import ops
from tilewright.ir.dtypes import DType, Kind, as_dtype
from tilewright.ir.index import Shape, dense_strides
from tilewright.ir.ops import Buffer, Space, Value
from tilewright.language import creation, detaching, indexing, kernel, tape
from tilewright.language.backward import apply_rule, fitted_gradient
from tilewright.language.tape import Function, Invocation, tensors_in
from tilewright.language.values import Tensor, tensor_of
from tilewright.passes.simplify.local import simplify
from tilewright.runtime.dispatch import dispatcher_of
from tilewright.runtime.signature import Specialisation, specialise
from tilewright.runtime.tensors import library_of
from tilewright.runtime.variant import outdated_test
from tilewright.staging.blocks import Nesting, Region, Segment, finished
from tilewright.staging.guards import are_same
from tilewright.staging.storage import Local, Memory
from tilewright.staging.trace import current

__all__ = ["NotDifferentiable", "Plan", "plan_gradient"]

_LANGUAGE = ("tilewright", "tilewright.language")


@dataclass(frozen=True)
class Plan:
    """It holds for calls with the same shapes, dtypes, ints, constants and repeated tensors."""

    # A `tw.jit` function, and the same one for all plans that can share it. Only where the kernel's own
    # `@kernel.backward` uses the framework's functions is it plain Python, and `is_kernel` false.
    backward: Callable[..., tuple[Any, ...]]
    is_kernel: bool
    # The numbers of the tensors that the forward writes. Of a tensor that is passed twice, the first.
    written: tuple[int, ...]
    # The numbers of the tensors, and of the outputs, whose contents the backward reads.
    saved: tuple[int, ...]
    saved_outputs: tuple[int, ...]
    # For each output, whether it is a float that depends on a wanted tensor.
    differentiable: tuple[bool, ...]
    # Whether a global or a closure variable that the kernel reads has changed since.
    is_outdated: Callable[[], bool]


def plan_gradient(forward: Any, wanted: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]) -> Plan:
    """How to get the gradients of the tensors numbered `wanted`. It may raise `NotDifferentiable`.

    Of a tensor, only `.shape` and `.dtype` are read, so it may be fake. One object that is passed twice and
    written is one tensor: its gradient goes to the first number, and the others get zeros. This stages the
    kernel, which takes milliseconds, so keep the plan.
    """
    arguments = tape.bound(forward.__wrapped__, args, kwargs)
    given = tensors_in(arguments.arguments, library_of)
    for number in wanted:
        if as_dtype(given[number].dtype).kind is not Kind.FLOAT:
            raise DTypeError(f"a tensor of {given[number].dtype} has no gradient")
    shapes = [np.broadcast_to(np.zeros((), as_dtype(x.dtype).numpy), tuple(x.shape)) for x in given]
    arguments = tape.rebound(arguments, shapes, library_of)
    identities = [id(tensor) for tensor in given]
    firsts = tuple(map(identities.index, identities))

    def plan_for(shared: tuple[int, ...]) -> Plan:
        try:
            return _plan(forward, tuple(wanted), shared, arguments)
        except (StagingError, DTypeError):  # the second from PyTorch's `.view(shape)`
            if not _may_use_framework(forward._gradients.rule):
                raise
        return _plain_plan(forward, tuple(wanted), shared, arguments)

    plan = plan_for(tuple(range(len(given))))
    changed = {firsts[number] for number in plan.written}
    shared = tuple(first if first in changed else number for number, first in enumerate(firsts))
    return plan if shared == tuple(range(len(given))) else plan_for(shared)


def _plan(
    forward: Any, wanted: tuple[int, ...], firsts: tuple[int, ...], arguments: inspect.BoundArguments
) -> Plan:
    found: dict[str, Any] = {}
    rules: dict[Function, None] = {}

    def probe(*args: Any, **kwargs: Any) -> Any:
        with tape.recording() as recorded:
            reverse = _Reverse(forward, wanted, firsts, args, kwargs, recorded)
            results = [_elsewhere(f"output{number}", y) for number, y in enumerate(reverse.outputs)]
            grads = [_elsewhere(f"grad{number}", y) for number, y in enumerate(reverse.outputs)]
            gradients = reverse.gradients(grads, results)
        rules.update(recorded.rules)
        found.update(reverse=reverse, results=results)
        return gradients

    staged, is_outdated = _staged(forward, probe, arguments)
    read = {buffer.name for buffer in ops.read_buffers(simplify(staged.program.body))}

    def among_read(tensors: Sequence[Any]) -> tuple[int, ...]:
        return tuple(number for number, x in enumerate(tensors) if x._storage.buffer.name in read)

    reverse = found["reverse"]
    return Plan(
        _backward(forward, wanted, firsts),
        True,
        tuple(reverse.call.written),
        among_read(reverse.call.given),
        among_read(found["results"]),
        tuple(y in reverse.derivative.active and y.dtype.kind is Kind.FLOAT for y in reverse.outputs),
        is_outdated,
    )


def _staged(
    forward: Any, probe: Function, arguments: inspect.BoundArguments
) -> tuple[Specialisation, Callable[[], bool]]:
    dispatcher = kernel.dispatcher_for(_standing_for(forward, probe, arguments.signature))
    variant_cache, leaves = dispatcher.variant_cache(list(arguments.arguments.values()))
    call = variant_cache.describe(leaves)
    call.kind()
    staged = specialise(variant_cache.name, call, variant_cache.stage, 1, any_width=False)
    return staged, outdated_test(staged.staged)


def _may_use_framework(rule: Function | None) -> bool:
    """Whether a backward that cannot be staged is meant to run as it is, and is not just mistaken."""
    if not isinstance(rule, types.FunctionType) or hasattr(rule, "_gradients"):
        return False
    named = map(rule.__globals__.get, rule.__code__.co_names)
    packages = {item.__name__.partition(".")[0] for item in named if isinstance(item, types.ModuleType)}
    return not _names_the_language(rule) or not packages.isdisjoint(("torch", "numpy"))


def _names_the_language(rule: types.FunctionType) -> bool:
    """As `tw.sum` does. `tw.ops` can be called from plain Python too."""
    codes = [rule.__code__]
    for code in codes:
        codes += (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        for load, attribute in itertools.pairwise(dis.get_instructions(code)):
            item = rule.__globals__.get(load.argval) if load.opname == "LOAD_GLOBAL" else None
            is_language = isinstance(item, types.ModuleType) and item.__name__ in _LANGUAGE
            if is_language and attribute.argval != "ops":
                return True
    return False


def _plain_plan(
    forward: Any, wanted: tuple[int, ...], firsts: tuple[int, ...], arguments: inspect.BoundArguments
) -> Plan:
    """Nothing is known of what such a backward reads, so it gets everything."""
    rule, calls = forward._gradients.rule, list[Invocation]()

    def probe(*args: Any, **kwargs: Any) -> None:
        calls.append(Invocation(forward, tape.bound(forward.__wrapped__, args, kwargs), firsts))

    is_outdated, call = _staged(forward, probe, arguments)[1], calls[-1]

    def backward(grads: Any, results: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        arguments = tape.bound(forward.__wrapped__, args, kwargs)
        given = tensors_in(arguments.arguments, library_of)
        grads = [_fitted(rule, None, y) if g is None else g for g, y in zip(grads, results, strict=True)]
        seen = call.for_rule(grads, [None] * len(given)), call.for_rule(results, given)
        found = apply_rule(rule, *seen, arguments, library_of)
        return tuple(_fitted(rule, found[number], given[number]) for number in wanted)

    saved = tuple(range(len(call.given))), tuple(range(len(call.outputs)))
    differentiable = tuple(y.dtype.kind is Kind.FLOAT for y in call.outputs)
    return Plan(backward, False, tuple(call.written), *saved, differentiable, is_outdated)


def _fitted(rule: Function, g: Any, x: Any) -> Any:
    """A gradient of the shape and dtype of `x`."""
    is_right = g is not None and (g.shape, g.dtype) == (x.shape, x.dtype)
    return g if is_right else _fitting(rule, g, x)


@kernel.jit
def _fitting(rule: Function, g: Tensor | None, x: Tensor) -> Tensor:
    value = fitted_gradient(rule, g, x)
    return tensor_of(value).astype(x.dtype) if value else creation.zeros_like(x)


def _elsewhere(name: str, like: Value) -> Tensor:
    """Stands for an argument that the backward will have."""
    shape = current().resolve(like.shape)
    buffer = Buffer(name, like.dtype, shape, dense_strides(shape), Space.ARGUMENT, like.dtype.itemsize)
    return Tensor(Memory(current(), buffer))


def _standing_for(forward: Any, function: Any, signature: inspect.Signature) -> Any:
    """Gives `function` the kernel's parameters, and shows staging what it is going to run."""
    function.__signature__, function.forward = signature, forward
    function.__module__, function.__name__ = forward.__module__, f"{forward.__name__}_backward"
    return function


def _backward(forward: Any, wanted: tuple[int, ...], firsts: tuple[int, ...]) -> Any:
    known = forward._gradients.backwards
    if (wanted, firsts) in known:
        return known[wanted, firsts]
    rules: dict[Function, None] = {}

    def backward(grads: Any, results: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        with tape.recording() as recorded:
            gradients = _Reverse(forward, wanted, firsts, args, kwargs, recorded).gradients(grads, results)
        rules.update(recorded.rules)
        return gradients

    signature = inspect.signature(forward.__wrapped__, follow_wrapped=False)
    names = ["grads", "results"]
    while any(name in signature.parameters for name in names):
        names = [f"{name}_" for name in names]
    leading = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    signature = signature.replace(parameters=[*leading, *signature.parameters.values()])
    dispatcher = dispatcher_of(forward)
    tunes = bool(dispatcher and dispatcher.origin.tunes)
    return known.setdefault(
        (wanted, firsts), kernel.jit(_standing_for(forward, backward, signature), tune=tunes)
    )


class _Reverse:
    """Inlines the forward, on copies of its arguments."""

    def __init__(
        self,
        forward: Any,
        wanted: Sequence[int],
        firsts: Sequence[int],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        recorded: tape.Tape,
    ) -> None:
        trace = current()
        start = len(recorded.block.items)
        trace.enter(recorded.block)
        self.call = Invocation(forward, tape.bound(forward.__wrapped__, args, kwargs), firsts)
        self.outputs = [tape.contents(tensor) for tensor in self.call.outputs]
        # An argument that is written only with gradients off keeps the history that it has.
        for number in range(len(self.call.results), len(self.outputs)):
            if not self.call.outputs[number]._storage.has_recorded_write:
                self.outputs[number] = detaching.detached(self.outputs[number])
        items = recorded.block.items
        _silence(items[start:])
        items[start:] = [_unbranched(item, recorded) for item in items[start:]]

        def allocate(dtype: DType, shape: Shape) -> Buffer:
            return ops.local_buffer(trace.fresh("gradient"), dtype, shape, trace.block.space)

        self.derivative = Derivative(
            finished(recorded.block),
            [self.call.inputs[number] for number in wanted],
            recorded.opaque,
            recorded.conditions,
            Emitter(trace.builder, trace.assumptions, allocate),
        )

    def gradients(self, grads: Sequence[Any], results: Sequence[Any]) -> tuple[Tensor, ...]:
        if not len(grads) == len(results) == len(self.outputs):
            raise ArgumentError(f"the backward needs a gradient and a result for {len(self.outputs)} outputs")

        def given(tensors: Sequence[Any], widen: bool) -> list[tuple[Value, Value]]:
            return [
                (
                    y,
                    indexing.fitted(
                        x, y.dtype.compute if widen else y.dtype, current().resolve(y.shape), "it"
                    ),
                )
                for y, x in zip(self.outputs, tensors, strict=True)
                if x is not None
            ]

        saved = {y: x for y, x in given(results, widen=False) if y in self.derivative.costly}
        with _no_further_writes():
            return tuple(map(_returned, self.derivative.pull(given(grads, widen=True), saved)))


@contextlib.contextmanager
def _no_further_writes() -> Iterator[None]:
    """A backward stages the forward's writes to Python objects again, so it cannot make only its own."""

    def writes() -> list[Any]:
        return [item for record, items in current().outside.changes() for item in (record, *items)]

    before = writes()
    yield
    if before and not are_same(writes(), before):
        raise StagingError(
            "a kernel and its backward cannot both change objects that outlive the call",
            "change them outside the kernel",
        )


def _returned(value: Value) -> Tensor:
    """A buffer that a scatter has filled can itself be the result."""
    trace = current()
    storage = Local(trace, value.dtype, value.shape, value)
    if isinstance(value, ops.Load) and value.buffer.is_local and storage.is_whole(value.map):
        storage.memory = Memory(trace, value.buffer)
    return Tensor(storage)


def _unbranched(item: Segment | Region, recorded: tape.Tape) -> Segment | Region:
    if isinstance(item, Segment) or item.blocks[0].nesting is not Nesting.BRANCH:
        return item
    branch = item.make(*map(finished, item.blocks), location=item.location)
    assert isinstance(branch, ops.If)
    flat = speculated(branch, recorded.conditions)
    return item if flat is None else Segment(recorded.block, current().segment.number, flat)


def _silence(items: Sequence[Segment | Region]) -> None:
    """The forward has printed already."""
    for item in items:
        if isinstance(item, Segment):
            item.ops[:] = [op for op in item.ops if not isinstance(op, ops.Print)]
        else:
            _silence([inner for block in item.blocks for inner in block.items])
