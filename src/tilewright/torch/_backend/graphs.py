"""Compiles a graph of ATen operators into one that calls our segments, and PyTorch for the rest."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright.runtime import events
from tilewright.runtime import torch_internals as internals
from tilewright.torch._backend import nodes
from tilewright.torch._backend.draws import is_draw
from tilewright.torch._backend.options import GraphOptions
from tilewright.torch._backend.plan import Plan, Segment
from tilewright.torch._backend.repeats import borders_of_large_layers, segment_key
from tilewright.torch._backend.reports import graph_report, strict_mode_error
from tilewright.torch._backend.rewrites import simplify
from tilewright.torch._backend.segments import SegmentFunction
from tilewright.torch._backend.sizes import compute_sizes_early


def compile_graph(
    module: GraphModule, name: str, options: GraphOptions, *, is_backward: bool = False
) -> Callable[[list[Any]], Any]:
    """The result takes a list of the inputs, and empties it, so that each is freed after its last use."""
    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        if nodes.example(node) is None:
            node.meta["val"] = operator.attrgetter(node.target)(module)
    simplify(graph)
    compute_sizes_early(graph)
    # An unused draw still advances the generator.
    graph.eliminate_dead_code(lambda node: is_draw(node) or node.is_impure())
    plan = Plan(graph)
    if is_backward and (cuts := borders_of_large_layers(plan)):
        plan.divide(cuts)
    report = graph_report(name, plan)
    if options.strict and report.left:
        raise strict_mode_error(report.left[0])
    events.announce_graph(report)
    forward = GraphModule(module, _OuterGraph(plan, name, options).graph).forward
    vars(forward.__func__).update(
        {internals.BOXED_CALL: True}, is_one_call=report.calls == 1 and not report.left
    )
    return forward  # type: ignore[no-any-return]


class _OuterGraph:
    """Builds the FX graph that runs: a call for each segment, and PyTorch's nodes between them."""

    def __init__(self, plan: Plan, name: str, options: GraphOptions) -> None:
        self.graph, self.copies = Graph(), dict[Node, Node]()
        self.graph.set_codegen(internals.BoxedCodeGen())
        for node in plan.graph.find_nodes(op="placeholder"):
            self._copy(node)
        segments = plan.segments
        functions: dict[Hashable, SegmentFunction] = {}
        for stage in plan.stages:
            if isinstance(stage, Segment):
                own = f"{name}_part{segments.index(stage) + 1}" if len(segments) > 1 else name
                if (key := len(segments) > 1 and segment_key(stage, plan)) not in functions:
                    functions[key] = SegmentFunction(own, stage, plan, options)
                functions[key].last_copies = dict(zip(functions[key].segment.steps, stage.steps, strict=True))
                self._call(functions[key], stage)
            else:
                self._copy(stage)
        self._copy(plan.graph.output_node())

    def _copy(self, node: Node) -> Node:
        if node not in self.copies:
            self.copies[node] = self.graph.node_copy(node, self._copy)
            self.copies[node].meta = {}
        return self.copies[node]

    def _call(self, function: SegmentFunction, segment: Segment) -> None:
        results = self.graph.call_function(function, tuple(map(self._copy, segment.inputs)))
        for number, node in enumerate(segment.outputs):
            self.copies[node] = self._laid_out(
                self.graph.call_function(operator.getitem, (results, number)), node
            )
        self.copies |= {node: self.copies[written] for node, written in segment.aliases.items()}

    def _laid_out(self, result: Node, node: Node) -> Node:
        """Gives a result its traced strides. It does so in place, as autograd refuses writes to a view."""
        like = nodes.example(node)
        order, shape, strides = nodes.axes_by_stride(like), tuple(like.shape), like.stride()
        if all(type(n) is int for n in (*shape, *strides)):
            is_plain = strides == torch.empty(shape, device="meta").stride()
            return result if is_plain else self.graph.call_method("as_strided_", (result, shape, strides))
        if order == sorted(order):
            return result
        return self.graph.call_function(_unpermute, (result, tuple(map(order.index, range(len(order))))))


def _unpermute(tensor: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    return tensor.as_strided_([tensor.shape[axis] for axis in axes], [tensor.stride(axis) for axis in axes])
