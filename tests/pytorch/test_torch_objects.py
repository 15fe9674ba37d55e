"""Python objects that a kernel reads, changes or is passed, under autograd and in graphs."""

import dataclasses
import gc
import io
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.torch._operators import descriptions

pytestmark = pytest.mark.usefixtures("interpreted")
GAIN = 2.0
STEPS = 0


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch.manual_seed(0)
    torch._dynamo.reset()
    monkeypatch.setitem(globals(), "GAIN", 2.0)


def graph(function, **options):
    return torch.compile(lambda *a: function(*a), **{"fullgraph": True, "backend": "aot_eager"} | options)


WAYS = {
    "eager": lambda kernel: kernel,
    "graph": graph,
    "dynamic": lambda kernel: graph(kernel, dynamic=True),
    "unlowered": lambda kernel: graph(kernel, backend="eager"),
    "checkpointed": lambda kernel: graph(
        lambda x: checkpoint(lambda y: kernel(y).sin(), x, use_reentrant=False)
    ),
}


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("way", WAYS)
def test_each_backward_uses_the_values_of_its_own_forward(way):
    global GAIN
    settings, table, power = types.SimpleNamespace(shift=1.0), {"flip": False}, 2

    def function(x):
        return ((x.T if table["flip"] else x) * GAIN + settings.shift) ** power

    kernel, pending = WAYS[way](tw.jit(function)), []
    for rows in (3, 3, 5):
        x = leaf(4, rows).T
        pending.append((x, kernel(x), function(x).sin() if way == "checkpointed" else function(x)))
        GAIN, settings.shift, table["flip"], power = GAIN / 2, -settings.shift, not table["flip"], power + 1
    del settings.shift
    for x, *results in pending:
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_a_compiled_backward_uses_them_too(way, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_INTERPRET")
    scales, x = np.array([2.0]), leaf(3, 5)
    kernel = tw.jit(lambda x, n, eps: (tw.sum(x[:n] * x[:n], axis=0) * float(scales[0]) + eps, x * eps))
    y = WAYS[way](kernel)(x, 2, 0.5)[0]
    scales[0] = 5
    with FlopCounterMode(display=False):
        assert_close(torch.autograd.grad(y.sum(), x)[0], 4 * x * torch.tensor([[1], [1], [0]]))


def test_what_cannot_use_the_forwards_values_raises():
    global GAIN
    plain = tw.jit(lambda x: x * GAIN)
    plain.backward(lambda grads, results, x: torch.mul(grads[0], GAIN))
    y, z = tw.jit(lambda x: x * x * GAIN)(x := leaf(2)), plain(x)
    GAIN = 3.0
    for result, create_graph in ((y, True), (z, False)):
        with pytest.raises(tw.StagingError, match="changed between its forward and its backward"):
            torch.autograd.grad(result.sum(), x, create_graph=create_graph)


def test_a_value_that_only_a_written_backward_reads_is_read_when_that_runs():
    strength, reversal = [1.0], tw.jit(lambda x: x * 1)
    reversal.backward(lambda grads, results, x: -strength[0] * grads[0])
    y = reversal(x := leaf(1))
    strength[0] = 4.0
    assert torch.autograd.grad(y.sum(), x)[0] == -4


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_a_step_counter_counts_forward_calls(way):
    state = types.SimpleNamespace(step=0)

    @tw.jit
    def scaled(x):
        state.step += 1
        return x * x * state.step

    kernel, x = scaled if way == "eager" else graph(scaled, fullgraph=False), leaf(2)
    for step, y in enumerate([kernel(x) for _ in range(3)], 1):
        assert_close((y, *torch.autograd.grad(y.sum(), x)), (x * x * step, 2 * x * step))
    assert state.step == 3


def logged():
    log = []

    @tw.jit
    def kernel(x):
        log.append("called")
        return x * x

    return log, kernel


def test_a_write_happens_once_for_each_call():
    (log, kernel), x = logged(), leaf(3, 2)
    [slope] = torch.autograd.grad(kernel(x).sum(), x, create_graph=True)
    slope.sum().backward()
    assert len(log) == 1 and (x.grad == 2).all()
    torch.vmap(kernel)(x)
    kernel(x.to("meta"))
    with FlopCounterMode(display=False):
        kernel(x).sum().backward()
    assert len(log) == 4


@pytest.mark.parametrize("trace", [graph, make_fx])
def test_a_graph_refuses_a_write(trace):
    log, kernel = logged()
    with pytest.raises((tw.StagingError, torch._dynamo.exc.Unsupported), match="changes a Python object"):
        trace(kernel)(leaf(2))
    assert not log


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_a_written_backward_makes_its_own_writes(way):
    seen, kernel = types.SimpleNamespace(backward=False), tw.jit(lambda x: x * 2)

    @kernel.backward
    def _(grads, results, x):
        seen.backward = True
        return 2 * grads[0]

    for _ in range(2):
        y = (kernel if way == "eager" else graph(kernel, fullgraph=False))(leaf(2))
        assert not seen.backward
        y.sum().backward()
        assert seen.backward
        seen.backward = False


def test_a_kernel_and_its_backward_cannot_both_write():
    log, kernel = logged()
    kernel.backward(lambda grads, results, x: log.append("backward") or tw.abs(grads[0]))
    with pytest.raises(tw.StagingError, match="cannot both change"):
        kernel(leaf(2))
    assert not log


class Holder:
    shared = 1.0

    def __init__(self):
        self.own = 1.0


def assigning(kind):
    holder, table, items, number, weight = Holder(), {"a": 1.0}, [1.0], 1.0, torch.ones(())
    module = nn.Linear(1, 1)
    module.factor = 1.0
    kernel = tw.jit(
        lambda x: x * GAIN * holder.own * holder.shared * table["a"] * len(items) * number * weight.item()
        + module.factor * getattr(holder, "later", 1.0)
    )  # fmt: skip

    def function(x):
        global GAIN, STEPS
        nonlocal number
        if kind == "global":
            GAIN = 3.0
        elif kind == "attribute":
            holder.own = 3.0
        elif kind == "new attribute":
            holder.later = 3.0
        elif kind == "module":
            module.factor = 3.0
        elif kind == "item":
            table["a"] = 3.0
        elif kind == "list":
            items.append(1.0)
        elif kind == "closure":
            number = 3.0
        elif kind == "tensor":
            weight.mul_(3)
        else:
            STEPS += 1
            holder.unread = 3.0
        return kernel(x + 1)

    return function


@pytest.mark.parametrize(
    "kind", ["global", "attribute", "new attribute", "module", "item", "list", "closure", "tensor", "unread"]
)
def test_a_kernel_sees_what_its_own_graph_has_assigned(kind):
    x = torch.ones(2)
    got = torch.compile(assigning(kind), backend="aot_eager", fullgraph=kind == "unread")(x)
    assert_close(got, assigning(kind)(x))


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_conditions_on_numbers_hold_in_each_call(way):
    kernel, x = WAYS[way](tw.jit(lambda x, t: x * x * (1 / t))), leaf(2)
    for t in (2.0, 4.0, 0.5):
        assert_close(torch.autograd.grad(kernel(x, t).sum(), x)[0], 2 * x / t)
    with pytest.raises(tw.Error, match="ZeroDivisionError"):
        kernel(x, 0.0)


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_questions_about_arguments_get_pytorchs_answers(way):
    def function(x, y):
        return (x * y)[:1] if isinstance(y, torch.Tensor) and x is not y else x

    x, y = leaf(2), leaf(2)
    results = WAYS[way](tw.jit(function))(x, y), function(x, y)
    assert_close(*((z, torch.autograd.grad(z.sum(), (x, y))) for z in results))


@dataclasses.dataclass
class Affine:
    weight: torch.Tensor
    bias: torch.Tensor
    gain: float = 1.0

    def __post_init__(self):
        self.gain *= 2


@dataclasses.dataclass(frozen=True, slots=True)
class Moments:
    first: torch.Tensor
    second: torch.Tensor


def moments(x, layer):
    y = (x * layer.weight + layer.bias) * layer.gain
    return Moments(y, y * y)


@tw.jit
def moments_kernel(x, layer):
    return moments(x, layer)


@pytest.mark.parametrize("way", ["eager", "graph", "dynamic"])
@pytest.mark.parametrize("is_made_inside", [False, True])
def test_dataclasses_of_tensors(way, is_made_inside):
    def loss(function):
        def call(x, layer):
            found = function(x, Affine(layer.bias, x * 2, 3.0) if is_made_inside else layer)
            return found, (found.first + found.second).sum()

        return call

    kernel = WAYS[way](loss(moments_kernel))
    for gain in (1.0, 2.5):
        x, layer = leaf(3), Affine(leaf(3), leaf(3), gain)
        (found, got), (_, want) = kernel(x, layer), loss(moments)(x, layer)
        assert type(found) is Moments
        assert_close(*((y, torch.autograd.grad(y, (x, layer.bias))) for y in (got, want)))


def test_a_written_backward_gives_a_dataclass_of_gradients():
    kernel = tw.jit(lambda pair: pair.first * pair.second)
    kernel.backward(lambda grads, results, pair: Moments(3 * grads[0], None))
    kernel(pair := Moments(leaf(1), leaf(1))).backward()
    assert pair.first.grad == 3 and pair.second.grad == 0


class WithLayer(nn.Module):
    def forward(self, x):
        return moments_kernel(x, Affine(x, x, 3.0)).second


def test_a_stored_dataclass_is_not_initialised_again(monkeypatch):
    stored, x = io.BytesIO(), torch.ones(2)
    torch.export.save(torch.export.export(WithLayer(), (x,)), stored)
    monkeypatch.setattr(descriptions, "_known", {})  # as in a new process
    assert_close(torch.export.load(stored).module()(x), WithLayer()(x))


class Scaled(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.weight = gain, nn.Parameter(leaf(3))

    @tw.jit
    def kernel(self, x, weight):
        return x * x * weight * (self.gain if self.training else 1)

    def forward(self, x):
        return self.kernel(x, self.weight)


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_methods(way):
    x, layers = leaf(3), [Scaled(2.0), Scaled(3.0)]
    model = WAYS[way](lambda x: layers[0](x) + layers[1](x))
    for change in (lambda: setattr(layers[0], "gain", 5.0), layers[1].eval, layers[1].train):
        want = sum(x * x * each.weight * (each.gain if each.training else 1) for each in layers)
        got = model(x)
        change()
        assert_close(*((y, torch.autograd.grad(y.sum(), (x, layers[0].weight))) for y in (got, want)))


def test_a_method_keeps_its_object_only_until_the_backward(request):
    gc.freeze()  # or each collection goes through all of PyTorch
    request.addfinalizer(gc.unfreeze)
    layer, x = Scaled(2.0), leaf(3)
    y, want, references = (
        layer(x),
        4 * x * layer.weight.detach(),
        [weakref.ref(layer), weakref.ref(layer.weight)],
    )
    del layer
    gc.collect()
    assert_close(torch.autograd.grad(y.sum(), x)[0], want)
    del y
    gc.collect()
    gc.collect()  # what the object's death has let go
    assert [reference() for reference in references] == [None, None]
