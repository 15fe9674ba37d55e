"""Marks that keep `torch.compile` out of the runtime. Unlike its own, they cost a call nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def hidden_from_dynamo(function: Function) -> Function:
    """When Python calls it, neither it nor what it calls is compiled. Traced code may still inline it."""
    if torch := sys.modules.get("torch"):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def outside_graphs(function: Function) -> Function:
    """Hidden, and traced code that calls it ends its graph there."""
    vars(function)["_torchdynamo_disable"] = True
    return hidden_from_dynamo(function)
