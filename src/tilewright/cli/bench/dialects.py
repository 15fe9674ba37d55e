"""PyPTO programs beside the operators of `tw.ops` that do the same."""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any

from tilewright import ops
from tilewright.cli.bench.products import PRODUCTS
from tilewright.cli.bench.workloads import OPERATORS, Function, Workload, torch


def _pypto(name: str) -> Function:
    """Loaded on first use, since the dialect changes PyTorch for the whole process."""
    kernels: list[Function] = []

    def call(*arguments: Any) -> Any:
        if not kernels:
            kernels.append(getattr(importlib.import_module("tilewright.cli.bench.pypto_kernels"), name))
        kernels[0](*arguments)
        return arguments[-1]

    return call


def _into_last(name: str, arguments: str, library: Function) -> Workload:
    plain = OPERATORS[name]
    return Workload(
        arguments,
        _pypto(name),
        lambda *given: given[-1].copy_(plain.torch(*given[:-1])),
        plain.numpy,
        cases={"cpu": [("fp32", (1024, 4096)), ("bf16", (1024, 4096))]},
        library=library,
    )


_matmul = _pypto("matmul")
DIALECTS = {
    "pypto_softmax": _into_last("softmax", "xo", lambda x, out: ops.softmax(x, out=out)),
    "pypto_layernorm": _into_last("layernorm", "xwwo", lambda x, w, b, out: ops.layernorm(x, w, b, out=out)),
    "pypto_matmul": dataclasses.replace(
        PRODUCTS["matmul"],
        tilewright=lambda a, b: _matmul(a, b, torch.empty(len(a), b.shape[1], dtype=a.dtype)),
        cases={"cpu": [("fp32", (1024,) * 3), ("bf16", (1024,) * 3)]},
        beside_blas=False,
        library=ops.matmul,
    ),
}
