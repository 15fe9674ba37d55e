"""PyPTO and pyasc programs beside what does the same in `tw.ops` or NumPy."""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.cli.bench.matmuls import MATMULS
from tilewright.cli.bench.workloads import OPERATORS, Function, Workload, torch


def _kernel(dialect: str, name: str) -> Function:
    """Loaded on first use, since PyPTO changes PyTorch for the whole process."""
    kernels: list[Function] = []

    def call(*arguments: Any) -> Any:
        if not kernels:
            kernels.append(
                getattr(importlib.import_module(f"tilewright.ascend.bench.{dialect}_kernels"), name)
            )
        kernels[0](*arguments)
        return arguments[-1]

    return call


def _into_last(name: str, arguments: str, library: Function) -> Workload:
    plain = OPERATORS[name]
    return Workload(
        arguments,
        _kernel("pypto", name),
        lambda *given: given[-1].copy_(plain.torch(*given[:-1])),
        plain.numpy,
        cases={"cpu": [("fp32", (1024, 4096)), ("bf16", (1024, 4096))]},
        library=library,
    )


_matmul = _kernel("pypto", "matmul")
PYPTO = {
    "pypto_softmax": _into_last("softmax", "xo", lambda x, out: ops.softmax(x, out=out)),
    "pypto_layernorm": _into_last("layernorm", "xwwo", lambda x, w, b, out: ops.layernorm(x, w, b, out=out)),
    "pypto_matmul": dataclasses.replace(
        MATMULS["matmul"],
        tilewright=lambda a, b: _matmul(a, b, torch.empty(len(a), b.shape[1], dtype=a.dtype)),
        cases={"cpu": [("fp32", (1024,) * 3), ("bf16", (1024,) * 3)]},
        beside_blas=False,
        library=ops.matmul,
    ),
}
_SQUARE: Any = {"cpu": [("fp32", (1024, 1024))]}
ASC = {
    "asc_softmax": dataclasses.replace(
        PYPTO["pypto_softmax"], tilewright=_kernel("asc", "softmax"), cases=_SQUARE, width_multiple=16
    ),
    "asc_add": Workload(
        "xxo",
        _kernel("asc", "add"),
        lambda x, y, out: torch.add(x, y, out=out),
        np.add,
        cases=_SQUARE,
        width_multiple=16,
        beside_blas=True,
    ),
}
DIALECTS = PYPTO | ASC
