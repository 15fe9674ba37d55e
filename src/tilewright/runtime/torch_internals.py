"""Every private name of PyTorch's that Tilewright uses. No other module may spell one.

A name is looked up when it is first used, so this module does not import PyTorch, and a release that lacks a
name breaks only the features that need it.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from tilewright.errors import ToolchainError
from tilewright.runtime.source import Source

OLDEST_TESTED, NEWEST_TESTED = "2.11", "2.16"

# Each becomes an attribute of this module. Its path is `module:attribute`, as in an entry point.
OBJECTS = {
    # Tensors and modes
    "any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "contiguous_strides": "torch._prims_common:make_contiguous_strides_for",
    "creation_meta": "torch._C:_autograd._get_creation_meta",
    "disable_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "dlpack_exchange_api": "torch:Tensor.__dlpack_c_exchange_api__",
    "function_mode_count": "torch._C:_len_torch_function_stack",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "increment_version": "torch._C:_increment_version",
    "innermost_transform": "torch._C:_functorch.peek_interpreter_stack",
    "is_alias_of": "torch._C:_is_alias_of",
    "is_fx_tracing": "torch.fx._symbolic_trace:is_fx_symbolic_tracing",
    "is_jit_tracing": "torch._C:_is_tracing",
    "is_transformed_tensor": "torch._C:_functorch.is_functorch_wrapped_tensor",
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "scaled_mm": "torch:_scaled_mm",
    "transforms": "torch._C:_functorch.get_interpreter_stack",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "DeviceContext": "torch.utils._device:DeviceContext",
    "DisableTorchFunctionSubclass": "torch._C:DisableTorchFunctionSubclass",
    "FakeTensor": "torch._subclasses:FakeTensor",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "TensorBase": "torch._C:TensorBase",
    "TransformType": "torch._C:_functorch.TransformType",
    # The dispatcher
    "dispatch_dump": "torch._C:_dispatch_dump",
    "get_schema": "torch._C:_get_schema",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "keys_after_autograd": "torch._C:_after_autograd_keyset",
    "python_kernels": "torch.library:_impls",
    "BelowAutograd": "torch._C:_AutoDispatchBelowAutograd",
    "OpOverload": "torch._ops:OpOverload",
    # The profiler
    "set_profiling": "torch.autograd.profiler:_set_is_profiler_enabled",
    "RecordFunction": "torch._C:_profiler._RecordFunctionFast",
    # Modules
    "compiled_call": "torch.nn:Module._compiled_call_impl",
    "global_backward_hooks": "torch.nn.modules.module:_global_backward_hooks",
    "global_backward_pre_hooks": "torch.nn.modules.module:_global_backward_pre_hooks",
    "global_forward_hooks": "torch.nn.modules.module:_global_forward_hooks",
    "global_forward_pre_hooks": "torch.nn.modules.module:_global_forward_pre_hooks",
    "inner_call": "torch.nn:Module._call_impl",
    "module_apply": "torch.nn:Module._apply",
    "module_load": "torch.nn:Module._load_from_state_dict",
    "module_name": "torch.nn:Module._get_name",
    "module_save": "torch.nn:Module._save_to_state_dict",
    "native_gelu": "torch._C:_nn.gelu",
    "outer_call": "torch.nn:Module._wrapped_call_impl",
    # Dynamo
    "check": "torch:_check",
    "comptime": "torch._dynamo.comptime:comptime",
    "dict_version": "torch._C:_dynamo.guards.dict_version",
    "format_error_message": "torch._dynamo.convert_frame:format_error_msg",
    "graph_break": "torch._dynamo:graph_break",
    "install_guard": "torch._dynamo.guards:install_guard",
    "log_api_usage": "torch._C:_log_api_usage_once",
    "maybe_mark_dynamic": "torch._dynamo:maybe_mark_dynamic",
    "patch_dynamo_config": "torch._dynamo.config:patch",
    "register_backend": "torch._dynamo:register_backend",
    "set_frame_strategy": "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
    "FrameAction": "torch._C:_dynamo.eval_frame._FrameAction",
    "FrameStrategy": "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "GraphCompileReason": "torch._dynamo.output_graph:GraphCompileReason",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "TensorGuards": "torch._C:_dynamo.guards.TensorGuards",
    # Dynamo's variable trackers
    "ConstantVariable": "torch._dynamo.variables:ConstantVariable",
    "FunctoolsPartialVariable": "torch._dynamo.variables.functions:FunctoolsPartialVariable",
    "NestedUserFunctionVariable": "torch._dynamo.variables:NestedUserFunctionVariable",
    "NewGlobalVariable": "torch._dynamo.variables:NewGlobalVariable",
    "NumpyNdarrayVariable": "torch._dynamo.variables:NumpyNdarrayVariable",
    "SymNodeVariable": "torch._dynamo.variables:SymNodeVariable",
    "TensorVariable": "torch._dynamo.variables:TensorVariable",
    "TupleVariable": "torch._dynamo.variables:TupleVariable",
    "UserDefinedObjectVariable": "torch._dynamo.variables:UserDefinedObjectVariable",
    "UserFunctionVariable": "torch._dynamo.variables:UserFunctionVariable",
    "UserMethodVariable": "torch._dynamo.variables:UserMethodVariable",
    "VariableTracker": "torch._dynamo.variables:VariableTracker",
    # AOTAutograd
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "aot_module_simplified": "torch._functorch.aot_autograd:aot_module_simplified",
    "core_aten_decompositions": "torch._decomp:core_aten_decompositions",
    "get_decompositions": "torch._decomp:get_decompositions",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "patch_inductor_config": "torch._inductor.config:patch",
    "tracing": "torch._guards:tracing",
    "BoxedCodeGen": "torch.fx.graph:_BoxedCodeGen",
    "TracingContext": "torch._guards:TracingContext",
    # A device that is written in Python
    "added_device_name": "torch._C:_get_privateuse1_backend_name",
    "allows_numbers_as_tensors": "torch._C:_should_allow_numbers_as_tensors",
    "destroy_library": "torch.library:Library._destroy",
    "dispatch_key_for_device": "torch._C:_dispatch_key_for_device",
    "from_dlpack": "torch._C:_from_dlpack",
    "imported_run_backward": "torch.autograd:_engine_run_backward",
    "operators_with_kernel": "torch._C:_dispatch_get_registrations_for_dispatch_key",
    "parse_dispatch_key": "torch._C:_parse_dispatch_key",
    "run_backward": "torch.autograd.graph:_engine_run_backward",
    "set_conj": "torch._C:_set_conj",
    "set_neg": "torch._C:_set_neg",
    "set_up_python_device": "torch.utils.backend_registration:_setup_privateuseone_for_python_backend",
    "storage_from_pointer": "torch._C:_construct_storage_from_data_pointer",
    "to_dlpack": "torch._C:_to_dlpack",
    "BelowInplaceOrView": "torch._C:_AutoDispatchBelowADInplaceOrView",
    "DeviceGuard": "torch._C:_acc.DeviceGuard",
    "DeviceType": "torch._C:_autograd.DeviceType",
    "DisableAutocast": "torch._C:_DisableAutocast",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
}
# Globals that PyTorch assigns as it runs. Each becomes a function of this module, which reads it.
FLAGS = {
    "forward_ad_level": "torch.autograd.forward_ad:_current_level",
    "is_in_dispatch_mode": "torch.utils._python_dispatch:_is_in_torch_dispatch_mode",
    "is_profiling": "torch.autograd.profiler:_is_profiler_enabled",
}
# The attributes that are read from PyTorch's objects, as `Class.attribute`.
ATTRIBUTES: list[str] = []
# The attributes by which PyTorch marks an object, each with a module of PyTorch's that knows the mark.
MARKS: dict[str, str] = {}


def __getattr__(name: str) -> Any:
    if name not in OBJECTS and name not in FLAGS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    holder, attribute = _locate(name)
    value = functools.partial(getattr, holder, attribute) if name in FLAGS else getattr(holder, attribute)
    globals()[name] = value
    return value


def _locate(name: str) -> tuple[Any, str]:
    """The object that holds it, and its name there."""
    module, _, path = (OBJECTS.get(name) or FLAGS[name]).partition(":")
    parents, _, attribute = path.rpartition(".")
    try:
        holder = pkgutil.resolve_name(f"{module}:{parents}")
        getattr(holder, attribute)
    except (ImportError, AttributeError) as error:
        raise _missing(f"{module}.{path}") from error
    return holder, attribute


def _missing(path: str) -> ToolchainError:
    return ToolchainError(
        f"this feature needs PyTorch's private `{path}`, which PyTorch {sys.modules['torch'].__version__} "
        "does not have",
        f"install a PyTorch from {OLDEST_TESTED} to {NEWEST_TESTED}, or upgrade Tilewright",
    )


def require(*names: str) -> None:
    """Raises unless PyTorch has all of them."""
    for name in names:
        _locate(name)


def exists(*names: str) -> bool:
    try:
        for name in names:
            getattr(sys.modules[__name__], name)
    except ToolchainError:
        return False
    return True


def deferred(name: str) -> Any:
    """For a function that is bound at import, to save a lookup. If it is missing, the call raises."""
    return __getattr__(name) if exists(name) else lambda *args: __getattr__(name)(*args)


def attribute_name(name: str) -> str:
    """What PyTorch calls it: the last part of its path."""
    return _locate(name)[1]


def flag_expression(source: Source, name: str) -> str:
    """Reads one of `FLAGS` in a generated function, without a call."""
    holder, attribute = _locate(name)
    return f"{source.name(holder)}.{attribute}"


def replace(name: str, value: Any) -> None:
    """Changes it in PyTorch, for the whole process."""
    setattr(*_locate(name), value)
    globals()[name] = value


def _reader(path: str) -> Callable[[Any], Any]:
    ATTRIBUTES.append(path)
    attribute = path.partition(".")[2]

    def read(holder: Any) -> Any:
        try:
            return getattr(holder, attribute)
        except AttributeError:
            raise _missing(path) from None

    return read


view_base = _reader("Tensor._base")
tensor_identity = _reader("Tensor._cdata")
version_counter = _reader("Tensor._version")
storage_identity = _reader("UntypedStorage._cdata")
autocast_is_enabled = _reader("autocast._enabled")
schema_of = _reader("OpOverload._schema")
dispatch_cache_of = _reader("OpOverload._dispatch_cache")
call_by_key = _reader("OpOverload._op_dk")
translator_of = _reader("ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator")
# These dicts are several times faster than `getattr` of a module.
parameters_of = _reader("Module._parameters")
buffers_of = _reader("Module._buffers")
children_of = _reader("Module._modules")

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_HOOK_READERS = [_reader(f"Module.{name}") for name in MODULE_HOOKS]
DYNAMO_PACKAGE, TENSOR_MODULE = "torch._dynamo", "torch._tensor"


def hooks_of(module: Any) -> list[dict[int, Any]]:
    """Its tables of hooks, one for each of `MODULE_HOOKS`."""
    return [read(module) for read in _HOOK_READERS]


def global_hooks() -> list[dict[int, Any]]:
    """The tables of the hooks that every module runs."""
    return [getattr(sys.modules[__name__], f"global{name}") for name in MODULE_HOOKS]


def _mark(attribute: str, known_to: str) -> str:
    MARKS[attribute] = known_to
    return attribute


BOXED_CALL = _mark("_boxed_call", "torch._functorch._aot_autograd.utils")
DYNAMO_CONSTANT = _mark("_dynamo_marked_constant", "torch._dynamo.decorators")
DYNAMO_DISABLED = _mark("_torchdynamo_disable", "torch._dynamo.eval_frame")
DYNAMO_ORIGINAL = _mark("_torchdynamo_orig_callable", "torch._dynamo.eval_frame")
DYNAMO_SOURCE = _mark("_dynamo_source", "torch._dynamo.output_graph")
IS_PARAMETER = _mark("_is_param", "torch.nn.parameter")
