"""What `torch.compile(backend="tilewright")` calls with each graph that Dynamo has traced."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from tilewright.errors import ArgumentError
from tilewright.runtime import torch_internals as internals
from tilewright.runtime.dynamo import require_marks
from tilewright.torch._backend.breaks import announce_break
from tilewright.torch._backend.decompositions import decompositions
from tilewright.torch._backend.graphs import compile_graph
from tilewright.torch._backend.names import input_names, name_inputs
from tilewright.torch._backend.options import GraphOptions
from tilewright.torch._backend.pieces import lowered_in_pieces
from tilewright.torch._backend.places import outermost_function
from tilewright.torch._backend.rewrites import drop_saved_statistics


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The back end. Its one option is "strict". Inductor's modes are accepted, and change nothing."""
    if unknown := set(options or ()) - {"strict"}:
        raise ArgumentError(f"the back end has no option {min(unknown)!r}", 'its one option is "strict"')
    return compile_traced(module, inputs, GraphOptions(strict=bool((options or {}).get("strict"))))


def compile_traced(
    module: GraphModule,
    inputs: Sequence[Any],
    options: GraphOptions,
    wrap: Callable[[GraphModule, Any], Any] = lambda graph, run: run,
) -> Callable[..., Any]:
    """Compiles a graph of Dynamo's. If it needs no gradient, `wrap(graph, run)` gives what to call."""
    require_marks()
    name = re.sub(r"\W+", "_", outermost_function(module.graph)).strip("_")
    announce_break(getattr(module, "compile_subgraph_reason", None))
    names = input_names(module.graph)

    def compiled(
        graph: GraphModule, suffix: str = "", *, is_backward: bool = False
    ) -> Callable[[list[Any]], Any]:
        name_inputs(graph.graph, names)
        return compile_graph(graph, name + suffix, options, is_backward=is_backward)

    compiler: Callable[..., Callable[..., Any]] = internals.aot_autograd(
        inference_compiler=lambda graph, _: wrap(graph, compiled(graph)),
        fw_compiler=lambda graph, _: compiled(graph, "_saving"),
        bw_compiler=lambda graph, _: compiled(graph, "_backward", is_backward=True),
        decompositions=decompositions(),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    # AOTAutograd reads this setting too. Without it, later draws change when an unused one is dropped.
    with internals.patch_inductor_config(fallback_random=True):
        if whole := lowered_in_pieces(module, _functional):
            run = wrap(whole, compiled(whole))
            return lambda *given: run(list(given))
        return compiler(module, inputs)


def _functional(module: GraphModule, inputs: list[Any]) -> GraphModule:
    """Lowers a graph to functional ATen, with no gradient. Writes to its inputs come at its end."""
    found: list[GraphModule] = []

    def keep(graph: GraphModule, _: Any) -> Any:
        found.append(graph)
        return internals.make_boxed_func(graph.forward)

    # The inputs are Dynamo's own fake tensors, and not those of the mode that it has made for a back end.
    with (
        internals.tracing(
            internals.TracingContext(next(x.fake_mode for x in inputs if isinstance(x, torch.Tensor)))
        ),
        torch.no_grad(),
    ):
        internals.aot_module_simplified(
            module, inputs, keep, decompositions=decompositions(), keep_inference_input_mutations=True
        )
    return found[0]


def _partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
    drop_saved_statistics(joint.graph)
    joint.recompile()
    return internals.min_cut_partition(joint, inputs, **options)
