"""Orders a launch against the streams of GPU libraries other than PyTorch, whose stream the launch shares."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, cast

from tilewright.runtime.devices import Gpu, device_for
from tilewright.runtime.tensors import TensorArgument
from tilewright.runtime.tensors.dlpack import DEFAULT_STREAM, GPU_DLPACK, Unexported, device_of


def ordered(entry: Callable[..., Any], tensors: Collection[TensorArgument]) -> Callable[..., Any]:
    """An entry point that also takes the `Unexported` tensors of a call like this one."""
    libraries = {tensor.library for tensor in tensors}
    if GPU_DLPACK not in libraries:
        return entry
    name = next(iter(tensors)).device

    def launch(*arguments: Any) -> Any:
        gpu = cast(Gpu, device_for(name, libraries))
        stream = gpu.stream_number or DEFAULT_STREAM
        exported, producers = list(arguments), set[int | None]()
        for number, argument in enumerate(arguments):
            if type(argument) is Unexported:
                with device_of(argument.value):
                    exported[number] = argument.export(argument.value, stream=stream)
                    producers.add(_stream_of(argument.value))
        status = entry(*exported)
        if status and status > 0:  # it launched nothing
            return status
        # An exception from here would pass for a refusal, and the kernel would run again.
        code = _release(gpu, producers - {stream})
        return status or -code

    return launch


def _stream_of(value: Any) -> int | None:
    """The stream on which a producer works and reuses memory. DLPack does not tell."""
    try:
        stream: int | None = value.__cuda_array_interface__.get("stream")
    except Exception:  # producers raise several kinds, also for dtypes that this interface lacks
        return None
    return stream


def _release(gpu: Gpu, producers: set[int | None]) -> int:
    """Keeps producers from reading, changing or reusing the tensors before the kernels end."""
    if None not in producers:
        return gpu.hand_over(cast(set[int], producers)) if producers else 0
    # JAX names no stream. Its `from_dlpack` would order only the results, and holding the inputs' exports
    # until the kernels end would make its next donation of them fail. So the host waits.
    return 0 if gpu.is_capturing() else gpu.finish()
