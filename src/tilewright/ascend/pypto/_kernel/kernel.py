"""A kernel: finds the compiled variant for a call's constants, and runs it."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewright import errors
from tilewright.ascend._install import kernel_device
from tilewright.ascend.pypto import _hints
from tilewright.ascend.pypto._enums import CompStage, RunMode
from tilewright.ascend.pypto._errors import translated
from tilewright.ascend.pypto._kernel import reports
from tilewright.ascend.pypto._kernel.parameters import Parameter, owners_of, printed, tensor_parameters
from tilewright.ascend.pypto._kernel.plan import Plan
from tilewright.ascend.pypto._tensors.tensor import Tensor
from tilewright.ascend.pypto.error import FeError, PyptoError
from tilewright.ir.location import format_definition
from tilewright.runtime import timelines
from tilewright.runtime.lowered import Lowered
from tilewright.runtime.origin import Origin
from tilewright.runtime.parameters import bound_arguments
from tilewright.runtime.signature import Role
from tilewright.runtime.variant_cache import VariantCache
from tilewright.staging.hooks import callee
from tilewright.staging.source import remember_source
from tilewright.staging.trace import is_staging

# Seconds that the last call that compiled took.
compile_seconds = 0.0


class Kernel:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any], scope: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        remember_source(function)
        self._function, self._options, self._scope = function, options, scope
        self._plans: dict[Hashable, tuple[Plan, VariantCache]] = {}

    def __reduce__(self) -> str:
        """By name, as a function is pickled."""
        return self._function.__qualname__

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._function)

    @functools.cached_property
    def _parameters(self) -> list[Parameter]:
        return tensor_parameters(self._function, self._scope)

    @property
    def _compilations(self) -> int:
        return sum(plan.stagings for plan, _ in self._plans.values())

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if is_staging():
            callee(self._function)(*args, **kwargs)
            return
        try:
            self._call(args, kwargs)
        except PyptoError:
            raise
        except Exception as error:
            if isinstance(error, errors.Error) and not error.where:
                error.where = format_definition(inspect.unwrap(self._function))
            raise translated(error) from error.__cause__

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        global compile_seconds
        plan, variant_cache, tensors = self._prepare(args, kwargs)
        given = (x._source if isinstance(x, Tensor) else x for x in (*args, *kwargs.values()))
        on_card = any(getattr(x, "is_npu", False) for x in given)
        is_simulated = self._run_mode(on_card) == RunMode.SIM
        listeners = timelines.listeners
        if is_simulated and self._asks_for_timeline(plan):
            listeners = [*listeners, reports.own_simulation().listener]
        if listeners:
            make = functools.cache(lambda: plan.timeline(variant_cache, tensors))
            for listener in listeners:
                listener.offer(self, (variant_cache, *(x.shape for x in tensors)), make)
        start, before = time.perf_counter(), plan.stagings
        if self._option("host_options", "compile_stage") not in (CompStage.ALL_COMPLETE, None):
            variant_cache.lower(tensors)
        elif on_card:
            # Imported late, as that sets up the device for the whole process.
            from tilewright.ascend import npu

            npu.launch(_run, variant_cache, *tensors)
        else:
            _run(variant_cache, *tensors)
        if plan.stagings != before:
            compile_seconds = time.perf_counter() - start
            if is_simulated:
                reports.own_simulation().mention(self._function.__name__)

    def _asks_for_timeline(self, plan: Plan) -> bool:
        if self._option("debug_options", "runtime_debug_mode"):
            return True
        return not plan.stagings and self._option("runtime_options", "run_mode") is not None

    def lower(self, /, *args: Any, target: str = "cpu", **kwargs: Any) -> Lowered:
        """Specialise for these arguments and run nothing, as for `tw.jit`. PyPTO has no such method."""
        _, variant_cache, tensors = self._prepare(args, kwargs)
        return variant_cache.lower(tensors, target)

    def _option(self, kind: str, key: str) -> Any:
        return (self._options.get(kind) or {}).get(key, _hints.setting(kind, {}).get(key))

    def _run_mode(self, on_card: bool) -> int:
        mode: int | None = self._option("runtime_options", "run_mode")
        if mode is None:
            return RunMode.NPU if on_card or "ASCEND_HOME_PATH" in os.environ else RunMode.SIM
        if mode not in (RunMode.NPU, RunMode.SIM):
            raise errors.ArgumentError(f"`run_mode` must be `RunMode.NPU` or `RunMode.SIM`, not {mode!r}")
        return mode

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not kwargs and len(args) == len(self._signature.parameters):
            return dict(zip(self._signature.parameters, args, strict=True))
        return dict(bound_arguments(self._function.__name__, self._signature, args, kwargs).arguments)

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Plan, VariantCache, list[Any]]:
        parameters, constants = self._parameters, self._bind(args, kwargs)
        key: tuple[Hashable, ...] = ()
        if not parameters:
            # Older programs annotate nothing, and wrap each tensor with `from_torch`.
            parameters = [Parameter(name, x) for name, x in constants.items() if isinstance(x, Tensor)]
            key = tuple(repr(parameter.annotation) for parameter in parameters)
        given = [parameter.host_tensor(constants.pop(parameter.name)) for parameter in parameters]
        tensors, formats = [tensor for tensor, _ in given], tuple(format for _, format in given)
        owners = owners_of(tensors)
        key += (owners, formats, *(printed(name, value) for name, value in constants.items()))
        if key not in self._plans:
            plan = Plan(self._function, parameters, constants, owners, formats)
            names, roles = [parameter.name for parameter in parameters], [Role.TENSOR] * len(tensors)
            origin = Origin.of(self._function, "pypto", constants)
            variant_cache = VariantCache(origin, plan.stage, names, roles, tensors, tuple, any_width=True)
            self._plans.setdefault(key, (plan, variant_cache))
        plan, variant_cache = self._plans[key]
        # Those of an earlier call printed the same, but may have been changed since.
        plan.constants = constants
        return plan, variant_cache, tensors


def _run(variant_cache: VariantCache, *tensors: Any) -> None:
    if kernel_device() == "cpu":
        variant_cache.call(*tensors)
        return
    owners = owners_of(tensors)
    copies = {owner: tensors[owner].cuda() for owner in owners}
    variant_cache.call(
        *(copies[owner].view(tensor.shape) for owner, tensor in zip(owners, tensors, strict=True))
    )
    for owner, copy in copies.items():
        tensors[owner].copy_(copy)


def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    known = {f"{kind}_options" for kind in ("host", "codegen", "pass", "runtime", "verify", "debug")}
    if unknown := options.keys() - known - {"new_ir", "create_new_logical_tensor"}:
        raise FeError(f"`jit` has no option {', '.join(sorted(unknown))}")

    def decorate(function: Callable[..., Any], depth: int = 1) -> Kernel:
        # An annotation that is still a string may name what only the enclosing function has.
        is_deferred = any(isinstance(text, str) for text in getattr(function, "__annotations__", {}).values())
        return Kernel(function, options, dict(sys._getframe(depth).f_locals) if is_deferred else {})

    return decorate if func is None else decorate(func, 2)
