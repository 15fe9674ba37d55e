"""What it costs to compile and to call a model of many equal layers, beside one of a single layer.

Each first call is timed in a process of its own, imports apart, and the best of three counts.
"""

from __future__ import annotations

import multiprocessing
import os
import runpy
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

EXAMPLE = Path(__file__).parents[1] / "examples" / "transformer_block.py"
ROUNDS = 3


def first_call(layers: int, target: str | None, cache: str) -> float:
    """With a `target`, it is only compiled."""
    os.environ["TILEWRIGHT_CACHE_DIR"] = cache
    import tilewright as tw

    example = runpy.run_path(str(EXAMPLE))
    block, (x, weights, cos, sin) = example["block"], example["random_arguments"]("cpu", length=16)
    stacked = [{name: weight.clone() for name, weight in weights.items()} for _ in range(layers)]

    @tw.jit
    def model(x: Any, stacked: Any, cos: Any, sin: Any) -> Any:
        for weights in stacked:
            x = block(x, weights, cos, sin)
        return x

    start = time.perf_counter()
    if target:
        model.lower(x, stacked, cos, sin, target=target).compile()
    else:
        model(x, stacked, cos, sin)
    return time.perf_counter() - start


def warm_calls(count: int) -> list[float]:
    import torch

    import tilewright as tw

    @tw.jit
    def ends(tensors: Any, out: Any) -> None:
        out[...] = tensors[0] + tensors[-1]

    out, *tensors = (torch.ones(8) for _ in range(count + 1))
    calls = (lambda: ends(tensors, out), lambda: torch.add(tensors[0], tensors[1], out=out))
    return [min(timeit.repeat(call, number=50, repeat=200)) / 50 for call in calls]


def isolated(function: Callable[..., Any], *given: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, given)


def cold_and_warm(layers: int, target: str | None = None) -> list[float]:
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([isolated(first_call, layers, target, cache) for _ in range(1 if target else 2)])
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    (one, _), (many, cached) = cold_and_warm(1), cold_and_warm(32)
    print(f"32 blocks, empty cache   {many:.2f} s, {many / one:.2f} times one block's {one:.2f} s")
    print(f"32 blocks, full cache    {cached:.2f} s, {cached / many:.2f} of that")
    [one], [many] = cold_and_warm(1, "cuda:sm_90"), cold_and_warm(8, "cuda:sm_90")
    print(f"8 blocks through NVRTC   {many:.2f} s, {many / one:.2f} times one block's {one:.2f} s")
    ours, add = isolated(warm_calls, 225)
    print(f"225 tensors in a list    {ours * 1e6:.0f} us, {ours / add:.0f} times a `torch.add`")


if __name__ == "__main__":
    main()
