"""The workloads that multiply matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright import ops
from tilewright.cli.bench.workloads import Sizes, Workload, torch


def _torch_attention(q: Any, k: Any, v: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _numpy_attention(q: Any, k: Any, v: Any) -> Any:
    scores = np.where(np.tri(q.shape[-2], dtype=bool), q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


def _cases(*dtypes_and_sizes: tuple[str, Sizes]) -> list[tuple[str, Sizes]]:
    return [(dtype, sizes) for dtypes, sizes in dtypes_and_sizes for dtype in dtypes.split()]


PRODUCTS = {
    "matmul": Workload(
        "xx",
        ops.matmul,
        lambda a, b: a @ b,
        lambda a, b: a @ b,
        sizes="ROWSxCOLUMNSxDEPTH",
        shapes=lambda m, n, k: [(m, k), (k, n)],
        operations=lambda m, n, k: 2 * m * n * k,
        cases={
            "cpu": _cases(("fp32", (1024,) * 3), ("fp32", (2048,) * 3)),
            "cuda": _cases(("bf16", (4096,) * 3)),
        },
        beside_blas=True,
    ),
    "linear": Workload(
        "xxx",
        ops.linear,
        lambda x, weight, bias: torch.nn.functional.linear(x, weight, bias),
        lambda x, weight, bias: x @ weight.T + bias,
        sizes="ROWSxOUTPUTSxINPUTS",
        shapes=lambda m, n, k: [(m, k), (n, k), (n,)],
        operations=lambda m, n, k: 2 * m * n * k,
        cases={
            "cpu": _cases(("fp32 bf16", (512, 1024, 1024)), ("fp32 bf16", (1, 4096, 4096))),
            "cuda": _cases(("bf16", (4096,) * 3), ("bf16", (1, 4096, 4096))),
        },
    ),
    "attention": Workload(
        "xxx",
        lambda q, k, v: ops.attention(q, k, v, causal=True),
        _torch_attention,
        _numpy_attention,
        sizes="HEADSxLENGTHxSIZE",
        shapes=lambda *sizes: [(1, *sizes)] * 3,
        # Two products, of which causality needs half.
        operations=lambda heads, length, size: 2 * heads * length * length * size,
        cases={"cpu": _cases(("fp32 bf16", (8, 1024, 64))), "cuda": _cases(("bf16", (32, 4096, 128)))},
    ),
}
