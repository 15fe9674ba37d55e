"""What a recorded call saves, and what its backward therefore does not compute again."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright.ir import ops
from tilewright.passes.simplify.local import simplify
from tilewright.torch._operators.signatures import AbstractSignature

pytestmark = pytest.mark.usefixtures("interpreted")
GAIN = 2.0


@pytest.fixture
def runs(monkeypatch):
    """The live ops of each program that PyTorch has run."""
    found, run = [], AbstractSignature.run

    def recording(self, inputs):
        found.append(list(ops.walk(simplify(self.program.body))))
        return run(self, inputs)

    monkeypatch.setattr(AbstractSignature, "run", recording)
    torch.manual_seed(0)
    torch._dynamo.reset()
    return found


def count(kind, runs):
    return [sum(isinstance(op, kind) for op in program) for program in runs]


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def saved_beside(inputs, function):
    """The result, and the shapes and dtypes of what is saved apart from that and the inputs."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = function(*inputs)
    known = {x.data_ptr() for x in (result, *inputs)}
    return result, [(*x.shape, x.dtype) for x in saved if x.data_ptr() not in known]


def assert_same_gradients(got, want, inputs):
    assert_close(*((y, torch.autograd.grad(y.square().sum(), inputs)) for y in (got, want)))


def mlp(activation):
    def function(x, *weights):
        for weight in weights:
            x = activation(x @ weight)
        return x

    return function


def graph(function, **options):
    return torch.compile(lambda *a: function(*a), fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize("way", [lambda function: function, graph], ids=["eager", "graph"])
def test_the_backward_of_eight_layers_runs_sixteen_matmuls(way, runs):
    inputs = [leaf(5, 4), *(leaf(4, 4) for _ in range(8))]
    got = way(tw.jit(mlp(tw.ops.gelu)))(*inputs)
    assert_same_gradients(got, mlp(F.gelu)(*inputs), inputs)
    assert count(ops.Matmul, runs) == [8, 16]


def test_an_output_with_no_gradient_brings_no_matmul_back(runs):
    inputs, layers = [leaf(5, 4), leaf(4, 4), leaf(4, 4)], mlp(tw.sin)
    got = tw.jit(lambda x, a, b: (layers(x, a, b), layers(x, b)))(*inputs)[0]
    assert_same_gradients(got, mlp(torch.sin)(*inputs), inputs)
    assert count(ops.Matmul, runs) == [3, 4]


def test_a_call_that_needs_no_gradient_saves_nothing(runs):
    function, inputs = tw.jit(mlp(tw.sin)), [leaf(5, 4), leaf(4, 4), leaf(4, 4)]
    function(*inputs)
    with torch.no_grad():
        graph(function)(*inputs)
    assert count(ops.Store, runs) == [3, 1]


def sorting(x, w):
    return tw.sum(tw.sort(x * w[0]) * w[1], axis=1)


def counting(x, w):
    counts = tw.zeros((x.shape[0],), dtype=tw.int16)
    for row in tw.grid(x.shape[0]):
        counts[row] = tw.count_nonzero(x[row] > 0)
    return x * w[0] * counts[:, None]


@pytest.mark.parametrize(
    ("function", "saved"),
    [
        (lambda x, w: tw.ops.softmax(tw.ops.rmsnorm(tw.ops.gelu(x), w[0])), []),
        (lambda x, w: x @ w + x, []),
        (lambda x, w: tw.tanh(x @ w), []),
        (lambda x, w: tw.ops.rmsnorm(tw.sin(x @ w), w[0]), [(5, 4, torch.float32)]),
        (lambda x, w: tw.sin((x @ w).astype(tw.float16).astype(x.dtype)), [(5, 4, torch.float16)]),
        (lambda x, w: x * tw.sum(x @ w, axis=1, keepdims=True), [(5, torch.float32)]),
        (lambda x, w: x * w[0] * (x @ w > 0), [(5, 4, torch.bool)]),
        (lambda x, w: tw.sin(tw.cumulative_sum(x @ w, axis=1)), [(5, 4, torch.float32)]),
        (counting, [(5, 1, torch.int16)]),
    ],
)
def test_the_fewest_bytes_after_costly_work_are_saved(function, saved, runs):
    inputs = leaf(5, 4, dtype=torch.float32), leaf(4, 4, dtype=torch.float32)
    result, found = saved_beside(inputs, tw.jit(function))
    assert found == saved
    gradients = torch.autograd.grad(result.square().sum(), inputs)
    assert count(ops.Grid, runs)[1] == 0
    # Under a transform nothing is saved but arguments and results.
    assert_close(gradients, torch.func.grad(lambda *a: tw.jit(function)(*a).square().sum(), (0, 1))(*inputs))


def test_a_sort_is_not_repeated(runs):
    inputs = leaf(5, 4), leaf(2, 4)
    x, w = inputs
    assert_same_gradients(tw.jit(sorting)(x, w), ((x * w[0]).sort().values * w[1]).sum(1), inputs)
    assert count(ops.Sort, runs) == [1, 0]


@tw.jit
def rewriting(x, w, out):
    out[1:] = tw.sigmoid(tw.sin(x @ w) @ w)[1:] * out[1:]
    return tw.cos(out @ w)


def test_second_derivatives_go_back_through_saved_values():
    def function(x, w):
        return rewriting(x, w, out := x * 1) + out

    inputs = leaf(2, 2), leaf(2, 2)
    assert gradcheck(function, inputs, fast_mode=True, check_undefined_grad=False)
    assert gradgradcheck(function, inputs, fast_mode=True, check_undefined_grad=False)


@tw.jit
def overwriting(x, w, out):
    def through_out(value):
        out[...] = value
        return tw.sin(out * 2)

    return through_out(x @ w) * through_out(w) * x


@pytest.mark.parametrize("is_aliased", [False, True])
def test_costly_work_that_passes_through_a_written_argument(is_aliased):
    x, w = leaf(3, 3), leaf(3, 3)
    got = overwriting(h := x * 1, w, h if is_aliased else x * 1)
    assert_same_gradients(got, (2 * x @ w).sin() * (2 * w).sin() * (w if is_aliased else x), (x, w))


def test_checkpointing_drops_saved_values(runs):
    function, inputs = tw.jit(mlp(tw.sin)), [leaf(5, 4), leaf(4, 4), leaf(4, 4)]
    got, saved = saved_beside(inputs, lambda *a: checkpoint(function, *a, use_reentrant=False))
    assert_same_gradients(got, mlp(torch.sin)(*inputs), inputs)
    assert all(0 in entry for entry in saved) and count(ops.Matmul, runs) == [2, 2, 4]


def test_saved_values_meet_the_globals_of_their_own_forward(monkeypatch, runs):
    inputs = [leaf(5, 4), leaf(4, 4), leaf(4, 4)]
    got = tw.jit(mlp(lambda h: tw.sin(h * GAIN)))(*inputs)
    want = mlp(lambda h: torch.sin(h * GAIN))(*inputs)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_same_gradients(got, want, inputs)
    assert count(ops.Matmul, runs) == [2, 4]


def by_size(xp):
    def function(x, w):
        for _ in [1] if x.shape[0] > 4 else [1, 2]:
            x = xp.sin(x @ w)
        return x

    return function


@pytest.mark.parametrize("way", [lambda f: f, lambda f: graph(f, dynamic=True)], ids=["eager", "graph"])
def test_sizes_may_decide_what_is_saved(way, runs):
    function, w = way(tw.jit(by_size(tw))), leaf(3, 3)
    for rows in (6, 2, 7):
        x = leaf(rows, 3)
        assert_same_gradients(function(x, w), by_size(torch)(x, w), (x, w))
    assert count(ops.Matmul, runs) == [1, 2, 2, 4, 1, 2]


def test_a_loop_that_is_unrolled_at_some_widths():
    @tw.jit
    def function(x, w):
        with torch.no_grad():
            total = x[:, 0] * 0
            for column in range(x.shape[1]):
                total = total + x[:, column]
        return tw.sin(x @ w) * total[:, None]

    for width in (100, 2, 3, 50):
        x, w = leaf(2, width), leaf(width, 3)
        assert_same_gradients(function(x, w), torch.sin(x @ w) * x.detach().sum(1, keepdim=True), (x, w))


def test_saved_values_when_compiled(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_INTERPRET")
    inputs = [leaf(5, 4), leaf(4, 4), leaf(4, 4)]
    assert_same_gradients(tw.jit(mlp(tw.tanh))(*inputs), mlp(torch.tanh)(*inputs), inputs)
