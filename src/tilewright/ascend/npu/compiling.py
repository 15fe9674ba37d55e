"""`torch.compile`: the vendor's back ends run the traced graph as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tilewright.runtime.import_hooks import when_imported

Function = TypeVar("Function", bound=Callable[..., Any])


def run_eagerly(graph: Any, example_inputs: Any, **options: Any) -> Any:
    return graph.forward


def register() -> None:
    # Dynamo takes seconds to import, and most programs never need it.
    when_imported("torch._dynamo", lambda dynamo: dynamo.register_backend(run_eagerly, "npugraph_ex"))


def never_traced(function: Function) -> Function:
    """Keeps Dynamo out of a function that native code calls, and out of all that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
