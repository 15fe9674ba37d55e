"""PyTorch's gradient mode and autocast, as the function that is being staged sees and switches them.

The function gets stand-ins for PyTorch's context managers and queries, so the real modes never change.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tilewright.errors import Error, StagingError
from tilewright.ir import dtypes
from tilewright.ir.dtypes import DType, as_dtype
from tilewright.ir.location import format_location
from tilewright.runtime.argument_guards import Formula
from tilewright.runtime.signature import ModeUse
from tilewright.staging.trace import Trace, current, suspended

DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    """Those in which a kernel is called."""

    # The type of the tensors' device, if they are PyTorch's.
    device: str = ""
    # The dtype of matmuls, if autocast is on for that device.
    products: DType | None = None
    grad: bool = True
    inference: bool = False
    cpu_autocast: bool = False
    cuda_autocast: bool = False
    cpu_dtype: DType = dtypes.bfloat16
    cuda_dtype: DType = dtypes.float16


_TORCH = "__import__('torch')"
_QUERIES = {
    "grad": f"{_TORCH}.is_grad_enabled()",
    "inference": f"{_TORCH}.is_inference_mode_enabled()",
    **{f"{device}_autocast": f"{_TORCH}.is_autocast_enabled({device!r})" for device in DEVICES},
    **{f"{device}_dtype": f"{_TORCH}.get_autocast_dtype({device!r})" for device in DEVICES},
}
_given: contextvars.ContextVar[Modes | None] = contextvars.ContextVar("modes", default=None)


@contextmanager
def called_in(modes: Modes) -> Iterator[None]:
    """For a call that PyTorch records. It is staged later and elsewhere too, when the real modes differ."""
    token = _given.set(modes)
    try:
        yield
    finally:
        _given.reset(token)


class StagedModes:
    """The caller's modes, and what the function has switched since."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.given, self.use = trace, _given.get(), ModeUse()
        self.device = self.given.device if self.given else ""
        # By the names of the fields of `Modes`. It is replaced and never changed.
        self.switched: dict[str, Any] = {}
        # Calls of `set_grad_enabled` that no `with` or decorator has taken over, and whether each is certain.
        self.loose: dict[Switch, bool] = {}

    @property
    def records(self) -> bool:
        """Whether gradients flow through what is computed now, given that the call is recorded at all."""
        return bool(self.switched.get("grad", True) and not self.switched.get("inference"))

    @property
    def products(self) -> DType | None:
        self.use.follows_autocast = True
        is_on = self.switched.get(f"{self.device}_autocast")
        if is_on is None:
            return self.given.products if self.given else None
        return self.ask(f"{self.device}_dtype") if is_on else None

    def widens(self, operator: str) -> bool:
        """Whether autocast now runs this operator of PyTorch's in float32, as it does on some devices."""
        if self.device not in DEVICES:
            return False
        has_rule = sys.modules["torch"]._C._dispatch_has_kernel_for_dispatch_key
        return has_rule(f"aten::{operator}", f"Autocast{self.device.upper()}") and self.products is not None

    def ask(self, field: str) -> Any:
        return self.switched[field] if field in self.switched else self._of_caller(field)

    def _of_caller(self, field: str) -> Any:
        self.use.asked.add(field)
        if self.given:
            return getattr(self.given, field)
        query = _QUERIES[field]
        if not field.endswith("dtype"):
            return self.trace.holds(Formula(query))
        dtype = as_dtype(Formula(query).value({}, self.trace.assumptions))
        self.trace.holds(Formula(f"{query} is {_TORCH}.{dtype.name}"))
        return dtype

    def switch(self, changes: dict[str, Any], where: str) -> None:
        self.switched = self.switched | changes
        if "grad" not in changes:
            self.use.switches_autocast = True
        elif not self.records:
            self.use.stops_gradients = self.use.stops_gradients or where
        elif self.device and not self._of_caller("grad"):
            self._turn_on_unrecorded(where)

    def _turn_on_unrecorded(self, where: str) -> None:
        error = _error(
            "a kernel that is called with gradients off cannot turn them on",
            "call it under `torch.enable_grad()`, or detach its arguments",
            where,
        )
        needs = " or ".join(f"getattr({leaf}, 'requires_grad', False)" for leaf in self.trace.arguments)
        if self.given:
            self.use.cannot_record = self.use.cannot_record or error
        elif self.trace.holds(Formula(needs)):
            raise error

    @contextmanager
    def back_to(self, switched: dict[str, Any]) -> Iterator[None]:
        before, self.switched = self.switched, switched
        try:
            yield
        finally:
            self.switched = before

    def finish(self) -> ModeUse:
        """Raises unless the function has left the modes as it found them."""
        is_back = all(self._of_caller(field) == value for field, value in self.switched.items())
        culprits = [switch for switch, is_certain in self.loose.items() if not (is_certain and is_back)]
        if culprits or not is_back:
            raise _error(
                "a kernel cannot switch PyTorch's modes for longer than a `with` statement",
                "write `with torch.set_grad_enabled(...):`",
                culprits[-1].where if culprits else "",
            )
        return self.use


def _error(message: str, hint: str, where: str) -> Error:
    error = StagingError(message, hint)
    error.where = where
    return error


class Switch:
    """Stands for an instance of `torch.no_grad`, `torch.autocast` or one of their relatives."""

    def __init__(self, **changes: Any) -> None:
        self.changes, self.where = changes, ""
        self._before: list[dict[str, Any]] = []

    def apply(self) -> None:
        trace = current()
        self.where = format_location(trace.locate())
        self._before.append(trace.modes.switched)
        trace.modes.switch(self.changes, self.where)

    def _take_over(self) -> None:
        if current().modes.loose.pop(self, None) is not None:
            self.__exit__()

    def __enter__(self) -> None:
        self._take_over()
        self.apply()

    def __exit__(self, *failure: object) -> None:
        current().modes.switched = self._before.pop()

    def __call__(self, function: Any) -> Any:
        self._take_over()
        if inspect.isgeneratorfunction(function):
            raise StagingError(
                "a kernel cannot decorate a generator with a mode", "define it outside the kernel"
            )

        @functools.wraps(function)
        def switched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return current().outside.prepare(function)(*args, **kwargs)

        return switched


def _no_grad(orig_func: Any = None) -> Any:
    return Switch(grad=False)(orig_func) if orig_func else Switch(grad=False)


def _enable_grad(orig_func: Any = None) -> Any:
    return Switch(grad=True)(orig_func) if orig_func else Switch(grad=True)


def _inference_mode(mode: Any = True) -> Any:
    if not isinstance(mode, bool):
        return _inference_mode()(mode)
    return Switch(grad=not mode, inference=bool(mode))


def _set_grad_enabled(mode: Any) -> Switch:
    """It takes effect as soon as it is made."""
    switch, trace = Switch(grad=bool(mode)), current()
    switch.apply()
    trace.modes.loose[switch] = trace.block is trace.root
    return switch


def _autocast(kind: Any, /, *args: Any, **kwargs: Any) -> Switch:
    """PyTorch's constructor checks the arguments, and changes no mode."""
    torch, given = (
        sys.modules["torch"],
        inspect.signature(kind.__init__).bind(None, *args, **kwargs).arguments,
    )
    options = {name: current().outside.released(x, "an argument of `autocast`") for name, x in given.items()}
    options = {name: getattr(torch, x.name) if type(x) is DType else x for name, x in options.items()}
    del options["self"]
    with suspended():
        made = kind(**options)
    return _of_autocast(made, has_dtype=kind is not torch.autocast or options.get("dtype") is not None)


def _of_autocast(real: Any, *, has_dtype: bool = True) -> Switch:
    changes = {
        f"{real.device}_autocast": bool(real._enabled),
        f"{real.device}_dtype": as_dtype(real.fast_dtype),
    }
    if real.device not in DEVICES:  # no kernel runs there
        return Switch()
    return Switch(**{name: value for name, value in changes.items() if has_dtype or "dtype" not in name})


def _field(device: Any, suffix: str) -> str:
    if device not in DEVICES:
        raise StagingError(
            f"a kernel cannot ask about autocast on {device!r}", "pass the answer as an argument"
        )
    return f"{device}_{suffix}"


def _is_autocast_enabled(device_type: str = "cuda") -> Any:
    return current().modes.ask(_field(device_type, "autocast"))


def _get_autocast_dtype(device_type: str) -> Any:
    trace = current()
    name = trace.modes.ask(_field(device_type, "dtype")).name
    return trace.outside.mirror(getattr(sys.modules["torch"], name), f"torch.{name}")


# By their names in `torch`.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "no_grad": _no_grad,
    "enable_grad": _enable_grad,
    "inference_mode": _inference_mode,
    "set_grad_enabled": _set_grad_enabled,
    "is_grad_enabled": lambda: current().modes.ask("grad"),
    "is_inference_mode_enabled": lambda: current().modes.ask("inference"),
    "is_autocast_enabled": _is_autocast_enabled,
    "is_autocast_cpu_enabled": lambda: _is_autocast_enabled("cpu"),
    "_is_any_autocast_enabled": lambda: any(map(_is_autocast_enabled, DEVICES)),
    "get_autocast_dtype": _get_autocast_dtype,
    "get_autocast_cpu_dtype": lambda: _get_autocast_dtype("cpu"),
    "get_autocast_gpu_dtype": lambda: _get_autocast_dtype("cuda"),
}


def stand_in(value: Any) -> Any:
    """What a kernel gets in place of `value`, or `None` if that has nothing to do with the modes."""
    torch, kind = sys.modules.get("torch"), type(value)
    if torch is None:
        return None
    if kind is types.MethodType:  # a decorator keeps `clone`
        is_clone = getattr(value.__func__, "__name__", "") == "clone" and _is_from_torch(type(value.__self__))
        switch = stand_in(value.__self__) if is_clone else None
        return switch and (lambda: switch)
    own = value if kind is type else kind
    managers = (
        torch.no_grad,
        torch.enable_grad,
        torch.set_grad_enabled,
        torch.inference_mode,
        torch.autocast,
    )
    if issubclass(own, managers) and not _is_from_torch(own):
        raise StagingError(
            f"a kernel cannot use `{own.__name__}`, which is derived from one of PyTorch's modes",
            "use PyTorch's own class, or wrap it with `contextlib.contextmanager`",
        )
    if kind is type or kind is types.BuiltinFunctionType:
        name = value.__name__
        if name in _STAND_INS and value is getattr(torch if hasattr(torch, name) else torch._C, name):
            return _STAND_INS[name]
        is_autocast = issubclass(own, torch.autocast)
        return functools.partial(_autocast, value) if is_autocast else None
    if not _is_from_torch(kind):
        return None
    if issubclass(kind, torch.autocast):
        return _of_autocast(value)
    if kind in (torch.no_grad, torch.enable_grad):
        return Switch(grad=kind is torch.enable_grad)
    if kind is torch.inference_mode:
        return _inference_mode(value.mode)
    return Switch(grad=value.mode) if kind is torch.set_grad_enabled else None


def _is_from_torch(kind: type) -> bool:
    return str(kind.__module__).startswith("torch.")
