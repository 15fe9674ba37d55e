"""Watches what the back end of `torch.compile` does."""

import contextlib

import torch

from tilewright.reporting.explanation import GraphBreak, GraphReport
from tilewright.runtime import events


class Graphs(events.Observer):
    def __init__(self):
        self.reports, self.breaks, self.compilations = [], [], []

    def traced(self, report):
        {GraphReport: self.reports, GraphBreak: self.breaks}.get(type(report), []).append(report)

    def compiled(self, compilation, lower_for):
        self.compilations.append(compilation)

    @property
    def left(self):
        return [entry.operator for report in self.reports for entry in report.left]


@contextlib.contextmanager
def watched():
    with events.observing(graphs := Graphs()):
        yield graphs


def as_graph(function, tensors):
    """A graph of one call, which a back end can be given with no Dynamo."""
    graph = torch.fx.Graph()
    inputs = tuple(graph.placeholder(f"x{n}") for n in range(len(tensors)))
    graph.output(graph.call_function(function, inputs))
    return torch.fx.GraphModule({}, graph)
