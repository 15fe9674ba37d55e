"""Peers beyond PyTorch: the GPU libraries that are installed, and a user's own."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import runpy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.cli.bench.matmuls import torch_attention, torch_decoding
from tilewright.cli.bench.workloads import EPS, Function, torch
from tilewright.errors import ArgumentError

# The names of the benchmark's own columns.
TAKEN = ("tilewright", "eager", "compile", "numpy", "copy", "read", "tw.ops", "a@b")


@dataclass(frozen=True)
class Peer:
    """Each function takes a workload's arguments, and returns its results or updates them as ours does."""

    name: str
    functions: Mapping[str, Function]


def _liger(ops: Callable[[], Any]) -> dict[str, Function]:
    """Its cross entropy waits for the GPU, and so cannot be captured."""
    return {
        "rmsnorm": lambda x, w: ops().LigerRMSNormFunction.apply(x, w, EPS),
        "layernorm": lambda x, w, b: ops().LigerLayerNormFunction.apply(x, w, b, 1e-5),
        "softmax": lambda x: ops().LigerSoftmaxFunction.apply(x),
        "silu_and_mul": lambda x: ops().LigerFusedGateUpSiLUMulFunction.apply(x),
        "fused_add_rmsnorm": lambda x, r, w: ops().LigerFusedAddRMSNormFunction.apply(x, r, w, EPS),
    }


def _sglang(kernels: Callable[[], Any]) -> dict[str, Function]:
    return {
        "rmsnorm": lambda x, w: kernels().rmsnorm(x, w, EPS),
        "rmsnorm_out": lambda x, w, out: kernels().rmsnorm(x, w, EPS, out=out),
        "fused_add_rmsnorm": lambda x, residual, w: kernels().fused_add_rmsnorm(x, residual, w, EPS),
        "silu_and_mul": lambda x: kernels().silu_and_mul(x),
        "gelu_and_mul": lambda x: kernels().gelu_tanh_and_mul(x),
    }


def _attention(backend: str) -> dict[str, Function]:
    def attend(formula: Function, q: Any, k: Any, v: Any) -> Any:
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            return formula(q, k, v)

    formulas = {"attention": torch_attention, "decode_attention": torch_decoding}
    return {name: functools.partial(attend, formula) for name, formula in formulas.items()}


def attention_back_ends() -> list[Peer]:
    """They are timed in a backward too. Liger's is not, as it overwrites the gradient that it is given."""
    importlib.import_module("torch.nn.attention")
    return [Peer("flash", _attention("FLASH_ATTENTION")), Peer("cudnn", _attention("CUDNN_ATTENTION"))]


def on_a_gpu() -> list[Peer]:
    """A library is imported at its first call, so that a broken one is reported like any other failure."""
    peers = attention_back_ends()
    for name, module, functions in (("liger", "liger_kernel.ops", _liger), ("sglang", "sgl_kernel", _sglang)):
        if importlib.util.find_spec(module.partition(".")[0]):
            peers.append(
                Peer(name, functions(functools.cache(functools.partial(importlib.import_module, module))))
            )
    return peers


def from_file(path: Path, workloads: Collection[str], others: Collection[Peer]) -> Peer:
    """It is named after the file, and its functions after the workloads that they do."""
    if path.stem in (*TAKEN, *(peer.name for peer in others)):
        raise ArgumentError(f"there already is a peer named {path.stem}", f"rename {path}")
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise ArgumentError(f"the peer {path} cannot be loaded: {type(error).__name__}: {error}") from error
    functions = {name: names[name] for name in workloads if callable(names.get(name))}
    if not functions:
        raise ArgumentError(
            f"the peer {path} has nothing to time", f"define a function for one of {', '.join(workloads)}"
        )
    return Peer(path.stem, functions)
