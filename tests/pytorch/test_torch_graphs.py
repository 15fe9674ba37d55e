"""Kernels under `torch.compile`, `torch.export` and `make_fx`, and as registered operators."""

import collections
import dataclasses
import functools
import io
import json

import numpy as np
import pytest
import torch
from support.operator_formulas import IS_WHOLE, UNTRAINED
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
import tilewright.torch
from tilewright import ops
from tilewright.torch._operators import descriptions, dynamo

pytestmark = pytest.mark.usefixtures("interpreted")
COLUMNS = 2


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch._dynamo.reset()


def compiled(function, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, fullgraph=True, backend=counter, **options), counter


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def with_gradients(function, *inputs):
    result = function(*inputs)
    return result, torch.autograd.grad(result.square().sum(), [x for x in inputs if x.requires_grad])


def block(x, weight):
    h, residual = x * 2, x.flip(0)
    ops.fused_add_rmsnorm(h, residual, weight)
    return ops.silu_and_mul(h + residual).reshape(-1)


@tw.jit
def store(cache, position, value, scale):
    cache[position] = value * scale
    return tw.sum(cache[: position + 1], axis=0)


@tw.jit
def first_columns(x):
    return x[:, :COLUMNS] * COLUMNS


# Arguments for each operator. Those that it writes to are not leaves.
SAMPLES = {
    "attention": lambda: (leaf(1, 2, 3, 4), leaf(1, 1, 5, 4), leaf(1, 1, 5, 4)),
    "causal_conv1d": lambda: (leaf(1, 2, 3), leaf(2, 2)),
    "dropout": lambda: (leaf(3, 4), 0.5, 7),
    "grouped_matmul": lambda: (leaf(3, 4), leaf(2, 4, 5), torch.tensor([1, 3])),
    "linear_cross_entropy": lambda: (leaf(3, 4), leaf(5, 4), torch.tensor([0, -100, 4])),
    "moe": lambda: (leaf(3, 4), leaf(2, 4, 4), leaf(2, 4, 2), leaf(3, 2), 2),
    "moe_experts": lambda: (leaf(2, 4), leaf(2, 4, 4), leaf(2, 4, 2), leaf(2, 1), torch.tensor([[1], [0]])),
    "paged_attention": lambda: (
        leaf(1, 2, 4),
        leaf(2, 1, 2, 4),
        leaf(2, 1, 2, 4),
        torch.tensor([[1, 0]]),
        torch.tensor([3]),
    ),
    "sample": lambda: (leaf(3, 5), 7),
    "cross_entropy": lambda: (leaf(3, 5), torch.tensor([0, -100, 4])),
    "fused_add_rmsnorm": lambda: (leaf(3, 4), leaf(3, 4), leaf(4)),
    "gelu": lambda: (leaf(3, 4),),
    "gelu_and_mul": lambda: (leaf(3, 4),),
    "layernorm": lambda: (leaf(3, 4), leaf(4), leaf(4)),
    "linear": lambda: (leaf(3, 4), leaf(5, 4), leaf(5), "silu"),
    "matmul": lambda: (leaf(3, 4), leaf(4, 5)),
    "qk_norm": lambda: (leaf(3, 8), leaf(3, 4), leaf(4), leaf(4)),
    "rmsnorm": lambda: (leaf(3, 4), leaf(4)),
    "rmsnorm_quant": lambda: (leaf(3, 4), leaf(4)),
    "rope": lambda: (leaf(3, 4), leaf(3, 2), leaf(3, 2)),
    "silu_and_mul": lambda: (leaf(3, 4),),
    "softmax": lambda: (leaf(3, 4),),
}


@pytest.mark.parametrize("name", [name for name in ops.OF_TENSORS if IS_WHOLE or "moe" not in name])
def test_opcheck_and_gradcheck(name):
    operator, arguments = getattr(torch.ops.tilewright, name).default, SAMPLES[name]()

    def copied(arguments):
        return tuple(x * 1 if isinstance(x, torch.Tensor) else x for x in arguments)

    def outputs(*arguments):
        result = operator(*(arguments := copied(arguments)))
        if name == "rmsnorm_quant":  # its values are steps, and only its scale is smooth
            return result[1]
        return arguments[:2] if result is None else result

    # To compare gradients opcheck adds up the results, which it cannot do with 8-bit ones.
    with torch.set_grad_enabled(name not in ("rmsnorm_quant", *UNTRAINED)):
        assert set(torch.library.opcheck(operator, copied(arguments)).values()) == {"SUCCESS"}
    assert name in UNTRAINED or torch.autograd.gradcheck(
        outputs, arguments, fast_mode=True, check_undefined_grad=False
    )


def test_opcheck_of_the_operators_that_stand_for_any_kernel():
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            calls.extend([(operator, args)] * (operator.namespace == "tilewright"))
            return operator(*args, **(kwargs or {}))

    with Recorder():
        ops.gelu(leaf(3, 4))
        store(torch.zeros(4, 3, dtype=torch.float64), 1, leaf(3), 0.5)
    assert [str(operator) for operator, _ in calls] == [
        "tilewright.kernel.default",
        "tilewright.kernel_.returns1",
    ]
    for operator, args in calls:
        args = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: leaf(*x.shape) * 1, args)
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_one_graph_trains_at_every_batch_size():
    (function, counter), weight = compiled(block, dynamic=True), leaf(8)
    for rows in (3, 32, 2, 129):
        x = leaf(rows, 8)
        assert_close(with_gradients(function, x, weight), with_gradients(block, x, weight))
    assert counter.frame_count == 1


def test_inductor(monkeypatch, tmp_path):
    monkeypatch.delenv("TILEWRIGHT_INTERPRET")
    # Kernels alone, so that Inductor has no C++ of its own to build.
    function = torch.compile(lambda x: first_columns(x), fullgraph=True)
    x = torch.randn(3, 4)
    for columns in (2, 3):
        monkeypatch.setitem(globals(), "COLUMNS", columns)
        assert_close(function(x), x[:, :columns] * columns)
    cache = torch.zeros(4, 4)
    assert_close(torch.compile(store, fullgraph=True)(cache, 1, x[0], 2.0), 2 * x[0])
    assert_close(cache[1], 2 * x[0])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_numbers_vary_without_compiling_again(backend):
    function, counter = compiled(lambda cache, *rest: store(cache[1], *rest), backend)
    cache, value = torch.zeros(2, 8, 3), torch.ones(3)
    for position in range(1, 7):
        total = function(cache, position, value, position + 0.5)
    assert cache[1, :, 0].tolist() == [0, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 0] and not cache[0].any()
    assert total.tolist() == [24] * 3 and counter.frame_count == 2


def test_a_size_that_decides_the_result_is_guarded():
    function, counter = compiled(tw.jit(lambda x: x[:5] * 2), dynamic=True)
    assert [len(function(torch.ones(rows, 2))) for rows in (3, 4, 9, 20)] == [3, 4, 5, 5]
    assert counter.frame_count == 2


def test_a_graph_that_no_longer_fits_its_kernel_raises(monkeypatch):
    x = torch.ones(3, 4)
    graph = make_fx(lambda x: first_columns(x))(x)
    monkeypatch.setitem(globals(), "COLUMNS", 3)
    with pytest.raises(tw.StagingError, match="trace it again"):
        graph(x)


def test_identical_views_stay_one_buffer():
    @tw.jit
    def twice(x, out):
        out[...] = x + 1
        out[...] = x * 2

    def function(x):
        h = x * 1
        twice(h[0], h[0])
        return h

    x = torch.ones(2, 3)
    assert compiled(function)[0](x).tolist() == [[4] * 3, [1] * 3]


@dataclasses.dataclass
class Settings:
    shift: float
    dtype: object = torch.float32


Pair = collections.namedtuple("Pair", "first second")


@tw.jit
def configured(xs, function, settings, power: tw.Const = 1):
    y = (function(xs["pair"].first) ** power + settings.shift).astype(settings.dtype)
    return {"pair": Pair(y, xs["pair"].second), "label": "done"}


def scaling(factor):
    return lambda h: h * factor


@tw.jit
def shift(column):
    column += 100


@pytest.mark.parametrize("view", [lambda x: x[0].T, lambda x: x[1]], ids=["transposed", "with an offset"])
def test_a_write_to_a_view_of_a_tensor_that_the_graph_has_laid_out_anew(view, interpreted):
    def step(x):
        column = x[:, 1]
        x.cumsum_(1)
        shift(column)

    found, expected = (torch.arange(48.0).view(2, 4, 6) for _ in range(2))
    torch.compile(step, backend="aot_eager", dynamic=False)(view(found))
    step(view(expected))
    assert_close(found, expected)


def test_a_write_to_the_real_part_of_a_tensor(interpreted):
    def step(x):
        both = torch.complex(x, x)
        shift(both.real)
        return both

    x = torch.arange(4.0)
    assert_close(torch.compile(step, backend="aot_eager")(x), torch.complex(x + 100, x))


def test_constants_are_guarded_by_what_they_hold():
    def function(x, activation, settings):
        result = configured({"pair": Pair(x, x)}, activation, settings, x.shape[0])
        assert result["label"] == "done"
        return result["pair"].first + result["pair"].second

    function, x, settings = compiled(function, "eager", dynamic=True)[0], torch.ones(2), Settings(0.0)
    assert function(x, scaling(2), settings).tolist() == [5, 5]
    assert function(x, thrice := scaling(3), settings).tolist() == [10, 10]
    settings.shift = 0.5
    assert function(x, thrice, settings).tolist() == [10.5, 10.5]
    assert function(torch.ones(3), functools.partial(tw.add, 1), settings).tolist() == [9.5] * 3


def test_constants_that_are_made_while_tracing():
    class Layer(torch.nn.Module):
        factor = 2

        def forward(self, x, shift):
            settings = Settings(shift, torch.float64)
            return configured({"pair": Pair(x, x)}, lambda h: h * self.factor + shift, settings)["pair"].first

    function = compiled(layer := Layer(), "eager")[0]
    assert_close(function(torch.ones(1), 1.0), torch.tensor([4.0], dtype=torch.float64))
    layer.factor = 5
    assert [function(torch.ones(1), shift).item() for shift in (1.0, 2.0)] == [7, 9]


def test_closures_wrappers_and_edits():
    def make(factor):
        return tw.jit(lambda x: x * factor)

    @functools.wraps(ops.gelu)
    def wrapper(x):
        return ops.gelu(x * 0) + 7

    function, x = compiled(lambda kernel, x: kernel(x))[0], leaf(2)
    assert [function(kernel, x * 0 + 1)[0].item() for kernel in (make(2), make(3), wrapper)] == [2, 3, 7]
    kernel = make(2)
    assert torch.autograd.grad(function(kernel, x).sum(), x)[0].tolist() == [2, 2]
    kernel.backward(lambda grads, results, x: grads[0] * 5)
    assert torch.autograd.grad(function(kernel, x).sum(), x)[0].tolist() == [5, 5]


def test_a_kernel_that_is_defined_while_tracing_and_returns_a_number():
    def function(x, factor):
        y, rows = tw.jit(lambda x: (x * factor, x.shape[0]))(x)
        return y * rows

    function, x = compiled(function)[0], leaf(2)
    assert [torch.autograd.grad(function(x, factor).sum(), x)[0][0] for factor in (2, 3)] == [4, 6]


def test_what_a_graph_cannot_hold_runs_outside_it():
    function = torch.compile(lambda x, weight: ops.rmsnorm(x + 1, weight) + 1, backend="eager")
    assert_close(function(torch.ones(2, 4), np.ones(4)), torch.full((2, 4), 2.0))
    loss = ops.gelu(x := torch.zeros(2, requires_grad=True)).sum()
    torch.compile(lambda loss: (loss + 1).backward(), backend="eager")(loss)
    assert x.grad.tolist() == [0.5, 0.5]
    with pytest.raises(tw.ShapeError, match="`weight` must have shape"):
        function(torch.ones(2, 4), torch.ones(5))
    torch._dynamo.reset()
    with pytest.raises(Exception, match="`weight` must have shape"):
        compiled(ops.rmsnorm)[0](torch.ones(2, 4), torch.ones(5))


def test_an_older_inductor_is_not_given_a_write_to_an_input_with_an_offset(monkeypatch):
    monkeypatch.setattr(dynamo, "_MISPLACES_OFFSETS", True)
    cache, value = torch.zeros(2, 3, 4), torch.ones(4)
    whole = compiled(lambda cache: store(cache[1], 0, value, 2.0))[0]
    assert (whole(cache) == 2).all()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="storage offset"):
        compiled(lambda part: store(part, 1, value, 3.0))[0](cache[1])
    assert (torch.compile(lambda part: store(part, 1, value, 3.0), backend="aot_eager")(cache[1]) == 5).all()


def test_autocast_in_a_graph():
    def function(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return ops.linear(x, weight)

    x, weight = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4)
    result = with_gradients(compiled(function)[0], x, weight)
    assert result[0].dtype == torch.bfloat16
    assert_close(result, with_gradients(function, x, weight))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8, dtype=torch.float64))

    def forward(self, x):
        h = x[None, None].detach()
        attended = ops.attention(
            h, h[:, :, :1].expand(1, 1, 4, 8), h[:, :, :1].expand(1, 1, 4, 8), causal=True
        )
        result = configured({"pair": Pair(attended[0, 0], x)}, ops.gelu, Settings(1.0, tw.float64))
        return block(x + result["pair"].first, self.weight)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_stored_and_trains_at_any_batch_size(strict, monkeypatch):
    model, stored = Model(), io.BytesIO()
    shapes = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(model, (leaf(3, 8),), dynamic_shapes=shapes, strict=strict), stored)
    monkeypatch.setattr(descriptions, "_known", {})  # as in a new process
    loaded = torch.export.load(stored).module()
    for rows in (1, 6):
        x = leaf(rows, 8)
        assert_close(with_gradients(loaded, x), with_gradients(model, x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format 2"),
        ({"kernel": "absent:gelu"}, "import `absent` first"),
        ({"local": 1}, "top level"),
    ],
)
def test_a_stored_kernel_that_cannot_be_found(change, message):
    graph = make_fx(lambda x: ops.gelu(x))(x := torch.ones(2)).graph
    [text] = (node.args[0] for node in graph.nodes if node.target is torch.ops.tilewright.kernel.default)
    assert json.loads(text)["kernel"] == "tilewright.ops:gelu"
    with pytest.raises(tw.ArgumentError, match=message):
        torch.ops.tilewright.kernel(json.dumps(json.loads(text) | change), [x], [], [])


def test_fake_and_meta_tensors():
    x, weight = torch.empty(5, 8, device="meta", requires_grad=True), torch.empty(8, device="meta")
    assert with_gradients(block, x, weight)[1][0].shape == (5, 8)
    assert ops.rmsnorm.lower(x, weight).source == ops.rmsnorm.lower(torch.ones(5, 8), torch.ones(8)).source
    with pytest.raises(tw.ArgumentError, match="`weight` is on cpu, but `x` is on meta"):
        ops.rmsnorm(x, torch.ones(8))
    with FakeTensorMode():
        x = torch.empty(5, 8, dtype=torch.bfloat16, device="cuda")
        values, scale = ops.rmsnorm_quant(x, torch.empty(8, device="cuda"))
        assert (values.dtype, values.device.type, scale.shape) == (torch.float8_e4m3fn, "cuda", (5, 1))
        assert ops.softmax(x, out=x) is x and x._version > 0
