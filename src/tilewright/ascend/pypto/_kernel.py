"""A kernel: checks a call against its annotations, and compiles it once for each set of constants."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import errors
from tilewright.ascend import npu
from tilewright.ascend.pypto import _hints, _reports
from tilewright.ascend.pypto._cells import Alias, Cell, Variable
from tilewright.ascend.pypto._dialect import Pypto
from tilewright.ascend.pypto._enums import CompStage, Dimension, RunMode, TileOpFormat, native
from tilewright.ascend.pypto._failures import translated
from tilewright.ascend.pypto._tensor import Tensor, data_type_of, holding
from tilewright.ascend.pypto.error import FeError, ParserError, PyptoError, PyptoRtError
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import Shape
from tilewright.ir.location import format_definition
from tilewright.ir.program import Input, TensorInput
from tilewright.language import values
from tilewright.runtime.family import Family
from tilewright.runtime.lowered import Lowered
from tilewright.runtime.signature import Call, Returned, Role, Staged
from tilewright.staging.dependencies import watch
from tilewright.staging.hooks import callee
from tilewright.staging.source import remember_source
from tilewright.staging.stage import stage
from tilewright.staging.storage import Memory
from tilewright.staging.trace import Trace, is_staging

# Seconds that the last call that compiled took.
compile_seconds = 0.0


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: Tensor

    def dynamic_axes(self, tensor: Any) -> list[int]:
        """Raises if the tensor does not fit."""
        wanted, sizes = self.annotation._declared, list(tensor.shape)
        listed = [size for size in wanted if size is not ...]
        fixes_rank = listed and all(type(size) is int and size >= 0 for size in wanted)
        unequal = any(
            type(size) is int and 0 <= size != own for size, own in zip(listed, sizes, strict=False)
        )
        if unequal or len(sizes) < len(listed) or (fixes_rank and len(sizes) != len(listed)):
            raise errors.ArgumentError(f"argument `{self.name}` has shape {sizes}, but is annotated {wanted}")
        dtype, own = self.annotation._dtype, data_type_of(tensor)
        if native(dtype or own) is not native(own):
            raise errors.ArgumentError(f"argument `{self.name}` is {own}, but is annotated {dtype}")
        return [
            axis
            for axis, size in enumerate(listed)
            if size is Dimension.DYNAMIC or (type(size) is int and size < 0)
        ]


class Kernel:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any], scope: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        remember_source(function)
        self._function, self._options, self._scope = function, options, scope
        self._families: dict[Hashable, Family] = {}
        self._compilations = 0

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._function)

    @functools.cached_property
    def _parameters(self) -> list[Parameter]:
        found: list[Parameter] = []
        for number, parameter in enumerate(self._signature.parameters.values()):
            annotation = parameter.annotation
            if isinstance(annotation, str):
                with contextlib.suppress(*[Exception] * ("ensor" not in annotation)):
                    annotation = eval(annotation, inspect.unwrap(self._function).__globals__, self._scope)
            annotation = Tensor() if annotation is Tensor else annotation
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise ParserError(self._shown("a kernel cannot take `*args` or `**kwargs`"))
            if isinstance(annotation, Tensor):
                if number > len(found):
                    raise ParserError(
                        self._shown(f"the tensor `{parameter.name}` must come before the constants")
                    )
                found.append(Parameter(parameter.name, annotation))
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if is_staging():
            callee(self._function)(*args, **kwargs)
            return
        start, before = time.perf_counter(), self._compilations
        try:
            family, tensors = self._prepare(args, kwargs)
            host = self._options.get("host_options") or _hints.setting("host_options", {})
            if host.get("compile_stage", CompStage.ALL_COMPLETE) in (CompStage.ALL_COMPLETE, None):
                npu.launch(_run, family, *tensors)
            else:
                family.lower(tensors)
        except PyptoError:
            raise
        except Exception as error:
            if isinstance(error, errors.FailedCheck):
                raise PyptoRtError(error) from None
            if isinstance(error, errors.Error) and not error.where:
                error.where = format_definition(self._function)
            raise translated(error) from error.__cause__
        if self._compilations != before:
            global compile_seconds
            compile_seconds = time.perf_counter() - start
            if self._run_mode(args) == RunMode.SIM:
                _reports.write_timeline(self._function.__name__, start, time.perf_counter())

    def _lower(self, *args: Any, target: str = "cpu", **kwargs: Any) -> Lowered:
        family, tensors = self._prepare(args, kwargs)
        return family.lower(tensors, target)

    def _run_mode(self, args: Sequence[Any]) -> RunMode:
        on_card = "ASCEND_HOME_PATH" in os.environ or any(getattr(x, "is_npu", False) for x in args)
        given = self._options.get("runtime_options") or _hints.setting("runtime_options", {})
        return RunMode(given.get("run_mode", RunMode.NPU if on_card else RunMode.SIM))

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Family, list[Any]]:
        parameters, constants = self._parameters, {}
        if kwargs or len(args) != len(parameters) or len(args) != len(self._signature.parameters):
            try:
                bound = self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise FeError(self._shown(f"`{self._function.__name__}`: {error}")) from None
            bound.apply_defaults()
            constants = dict(bound.arguments)
            # Older programs annotate nothing, and wrap each tensor with `from_torch`.
            wrapped = [Parameter(name, x) for name, x in constants.items() if isinstance(x, Tensor)]
            parameters = parameters or wrapped
            args = [constants.pop(parameter.name) for parameter in parameters]
        tensors, formats = zip(*map(self._tensor, parameters, args), strict=True) if args else ((), ())
        first: dict[Hashable, int] = {}
        places = (first.setdefault((x.data_ptr(), x.numel(), x.dtype), n) for n, x in enumerate(tensors))
        owners = tuple(n if not tensors[n].numel() else owner for n, owner in enumerate(places))
        key = (owners, formats, *(_printed(name, value) for name, value in constants.items()))
        if parameters is not self._parameters:
            key += tuple(repr(parameter.annotation._declared) for parameter in parameters)
        if key not in self._families:
            plan = _Plan(self, parameters, constants, owners, formats)
            names, roles = [parameter.name for parameter in parameters], [Role.TENSOR] * len(tensors)
            family = Family(self._function.__name__, plan.stage, names, roles, tensors, tuple, any_width=True)
            self._families.setdefault(key, family)
        return self._families[key], list(tensors)

    def _tensor(self, parameter: Parameter, given: Any) -> tuple[Any, TileOpFormat]:
        tensor = given._source if isinstance(given, Tensor) else given
        if not isinstance(tensor, torch.Tensor) or not tensor.is_contiguous():
            what = (
                "one with other strides" if isinstance(tensor, torch.Tensor) else f"a {type(given).__name__}"
            )
            raise FeError(
                self._shown(f"argument `{parameter.name}` must be a contiguous torch tensor, not {what}")
            )
        is_nz = not tensor.is_cpu and npu.is_nz(tensor)
        own, wanted = (
            TileOpFormat.TILEOP_NZ if is_nz else TileOpFormat.TILEOP_ND,
            parameter.annotation._format,
        )
        # A tensor in host memory has no way to be tagged.
        if wanted not in (None, own) and not tensor.is_cpu and not isinstance(given, Tensor):
            raise FeError(self._shown(f"argument `{parameter.name}` is {own}, but is annotated {wanted}"))
        host = npu.host_view(tensor)
        host = host.detach() if host.requires_grad else host
        return host if host.ndim else host.view(1), wanted or own

    def _shown(self, message: str) -> str:
        return f"{message}\n{format_definition(self._function)}"


def _run(family: Family, *tensors: Any) -> None:
    if npu.kernel_device() == "cpu":
        family.call(*tensors)
        return
    copies = {tensor.data_ptr(): tensor.cuda() for tensor in tensors}
    family.call(*(copies[tensor.data_ptr()].view(tensor.shape) for tensor in tensors))
    for tensor in tensors:
        tensor.copy_(copies[tensor.data_ptr()].view(tensor.shape))


def _printed(name: str, value: Any) -> Any:
    """Constants are compared by their printed form."""
    if isinstance(value, torch.Tensor):
        raise errors.ArgumentError(
            f"`{name}` is a constant, so it cannot be a tensor", "annotate it `pypto.Tensor()`"
        )
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        return type(value), *(_printed(name, item) for item in items)
    return type(value), repr(value)


@dataclass
class _Plan:
    """`owners` has, for each tensor, the first one that is the same memory."""

    kernel: Kernel
    parameters: list[Parameter]
    constants: dict[str, Any]
    owners: tuple[int, ...]
    formats: tuple[TileOpFormat, ...]

    def stage(self, call: Call, inputs: dict[int, Input], assumptions: Assumptions) -> Staged:
        buffers = [given.buffer for given in inputs.values() if isinstance(given, TensorInput)]
        dynamic = [own.dynamic_axes(tensor) for own, tensor in zip(self.parameters, call.values, strict=True)]
        for buffer, axes in zip(buffers, dynamic, strict=True):
            for axis, size in enumerate(buffer.shape):
                if axis in axes:
                    assumptions.unguarded.update(symbol.name for symbol in size.symbols)
                else:
                    assumptions.specialise(size)
        function, dialect = self.kernel._function, Pypto()
        settle = watch(roots := [function, *self.constants.values()])
        self.kernel._compilations += 1

        def run(trace: Trace) -> None:
            cells: list[Cell] = []
            for parameter, buffer, owner in zip(self.parameters, buffers, self.owners, strict=True):
                shape: Shape = trace.resolve(buffer.shape)
                if owner < len(cells):
                    cells.append(Alias(cells[owner], shape))
                    continue
                memory = Memory(trace, buffer, parameter.name)
                memory.shape = shape
                cells.append(Variable.parameter(parameter.name, values.Tensor(memory)))
            arguments = {own.name: holding(cell) for own, cell in zip(self.parameters, cells, strict=True)}
            for (name, tensor), format in zip(arguments.items(), self.formats, strict=True):
                tensor.name, tensor._format = name, format
            bound = inspect.BoundArguments(self.kernel._signature, arguments | self.constants)
            with _hints.options():
                if callee(function)(*bound.args, **bound.kwargs) is not None:
                    raise errors.StagingError(
                        "a kernel cannot return a value", "store it in a tensor parameter"
                    )

        while True:
            known = len(dialect.lessons.varying)
            try:
                body, _ = stage(run, roots, assumptions, dialect)
            except errors.Error:
                if len(dialect.lessons.varying) == known:
                    raise
            if len(dialect.lessons.varying) == known:
                return Staged(body, (), None, [Returned()], settle())


def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    known = {f"{kind}_options" for kind in ("host", "codegen", "pass", "runtime", "verify", "debug")}
    if unknown := options.keys() - known - {"new_ir", "create_new_logical_tensor"}:
        raise FeError(f"`jit` has no option {', '.join(sorted(unknown))}")

    def decorate(function: Callable[..., Any], depth: int = 1) -> Kernel:
        # An annotation that is still a string may name what only the enclosing function has.
        is_deferred = any(isinstance(text, str) for text in getattr(function, "__annotations__", {}).values())
        return Kernel(function, options, dict(sys._getframe(depth).f_locals) if is_deferred else {})

    return decorate if func is None else decorate(func, 2)
