"""`torch.compile(backend="tilewright")` beside eager mode. Its rules are tried in `operator_database`."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support.backends import GPU
from support.graphs import watched
from support.pretended_gpu import send_tensors
from torch import nn
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.torch._backend import repeats, trials
from tilewright.torch._backend.rules import RULES


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch._dynamo.reset()


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", fullgraph=True, **options)


def assert_as_eager(function, *calls, grad=False, **options):
    """Results with their strides, the inputs afterwards, and gradients, from the same seed."""
    ours = compiled(function, **options)
    for arguments in calls:
        found = []
        for run in (function, ours):
            own = copy.deepcopy(arguments)
            floats = [x for x in own if torch.is_tensor(x) and x.is_floating_point()]
            for x in floats:
                x.requires_grad_(grad)
            torch.manual_seed(1)
            results = run(*own)
            if grad:
                sum(x.square().sum() for x in tree_leaves(results)).backward()
            found.append((results, own, [x.grad for x in floats], torch.rand(1)))
        torch.testing.assert_close(found[1][0], found[0][0], check_stride=True, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(found[1][1:], found[0][1:], rtol=1e-3, atol=1e-3)


def test_it_is_found_with_no_import():
    code = "import sys, torch; assert 'tilewright' in {*torch.compiler.list_backends()} - {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_graph_is_one_call_for_every_size():
    def block(x, weight, bias):
        return F.gelu(F.linear(F.layer_norm(x, (8,)), weight, bias)).transpose(0, 1) + x.shape[1]

    weights = torch.randn(6, 8), torch.randn(6)
    with watched() as graphs:
        assert_as_eager(block, *((torch.randn(b, n, 8), *weights) for b, n in [(5, 7), (4, 9)]), dynamic=True)
    assert [(report.calls, report.left) for report in graphs.reports] == [(1, ())]
    assert len(graphs.compilations) == 1


def test_views_keep_their_aliasing(interpreted):
    def views(x):
        y = x * 2
        return x[1:].t(), y, y[0], y.clone(), x.clone()

    x = torch.randn(3, 4)
    of_input, whole, row, twin, snapshot = compiled(views)(x)
    assert of_input.data_ptr() == x[1].data_ptr() and of_input.stride() == (1, 4)
    assert row.data_ptr() == whole.data_ptr() != twin.data_ptr() and snapshot.data_ptr() != x.data_ptr()
    torch.testing.assert_close((whole, twin, snapshot), (x * 2, x * 2, x))


def test_results_have_the_strides_of_eager_mode(interpreted):
    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    for dynamic in (False, True):
        assert_as_eager(
            lambda x: (x.relu() + 1, x.permute(3, 0, 2, 1).exp()), (images,), grad=True, dynamic=dynamic
        )
    result = compiled(lambda x: x * 3)(images.requires_grad_())
    assert result.add_(1).grad_fn


def test_writes_to_inputs(both_ways):
    def update(cache, other, new, places):
        old = other.clone()
        cache.index_copy_(1, places, new)
        other[1:, ::2] += other[:-1, ::2].clone()
        before = cache.sum()
        cache[0, 0] = old[0]
        return before, old

    assert_as_eager(
        update, (torch.randn(2, 9, 4), torch.randn(3, 4), torch.randn(2, 2, 4), torch.tensor([7, 3]))
    )


def test_a_cache_is_updated_in_place():
    def append(cache, new, place):
        cache.index_copy_(0, place, new * 2)

    cache = torch.zeros(4096, 64)
    with watched() as graphs:
        compiled(append)(cache, torch.ones(1, 64), torch.tensor([5]))
    assert cache.sum() == cache[5].sum() == 128
    assert graphs.compilations[0].lowered._explanation().traffic.bytes_written < 1024


def test_an_old_value_outlives_the_write(interpreted):
    def keep(x, places):
        y = x.index_fill(0, places, 7)
        z = x + 1
        x.copy_(y)
        return y, z

    assert_as_eager(keep, (torch.randn(5), torch.tensor([1])))
    x = torch.randn(5)
    assert compiled(keep)(x, torch.tensor([1]))[0].data_ptr() != x.data_ptr()


def test_a_seed_gives_the_numbers_of_eager_mode(interpreted):
    def noisy(x):
        return F.dropout(F.dropout(x.t().exp(), 0.3) + torch.rand_like(x.t()), 0.5) * torch.randn(5)

    with watched() as graphs:
        assert_as_eager(noisy, (torch.randn(5, 8),), grad=True, options={"strict": True})
    assert [report.calls for report in graphs.reports] == [1, 1]


def test_an_unused_draw_still_advances_the_generator(interpreted):
    def last(x):
        return [F.dropout(x, 0.5), torch.rand_like(x), F.dropout(x, 0.5)][-1]

    assert_as_eager(last, (torch.randn(5, 8),))


def test_autocast(interpreted):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)), torch.randn(3, 8)
    with torch.autocast("cpu"):
        expected, found = model(x), compiled(model)(x)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
    found.float().sum().backward()
    assert model[0].weight.grad.dtype is torch.float32


def test_attention_with_masks_groups_and_unequal_lengths(interpreted):
    def attend(q, k, v, mask):
        repeated = [x[:, :, None].expand(1, 2, 2, 14, 8).reshape(1, 4, 14, 8) for x in (k, v)]
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, scale=0.2)
        return causal + F.scaled_dot_product_attention(q, *repeated, attn_mask=mask)

    arguments = (
        torch.randn(1, 4, 10, 8),
        torch.randn(1, 2, 14, 8),
        torch.randn(1, 2, 14, 8),
        torch.randn(10, 14) > 0,
    )
    arguments[3][2] = False
    assert_as_eager(attend, arguments, grad=True, options={"strict": True})


class Stack(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(16, 16), nn.Tanh())), nn.LayerNorm(16))
            for _ in range(count)
        )

    def forward(self, x, states):
        for layer, state in zip(self.layers, states, strict=True):
            x = x + layer(x)
            state[0] = x[0]
        return x


def test_repeated_layers_compile_once():
    model, x = Stack(8), torch.randn(5, 16)
    states = [[torch.zeros(3, 16) for _ in model.layers] for _ in range(2)]
    with watched() as graphs, torch.no_grad():
        torch.testing.assert_close(compiled(model)(x, states[0]), model(x, states[1]), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)
    [compilation] = graphs.compilations
    assert compilation.lowered.ir.count("matmul") <= 8


def test_layers_that_write_one_input_are_traced_whole(interpreted):
    model, x = Stack(4), torch.randn(5, 16)
    states = torch.zeros(2, 3, 16)
    with torch.no_grad():
        found = compiled(lambda x, own: model(x, [own] * 4) + own.sum())(x, states[0])
        torch.testing.assert_close(found, model(x, [states[1]] * 4) + states[1].sum(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)


def test_gradients_of_a_recurrence_and_of_a_tied_embedding(interpreted):
    def model(table, weight, ids):
        h = torch.zeros(3, 8)
        for step in table[ids].unbind(1):
            h = torch.tanh(step + h @ weight).sin().cos() * 2
        return (h + F.embedding(ids, table).sum(1)) @ table.T

    assert_as_eager(
        model, (torch.randn(11, 8) / 4, torch.randn(8, 8) / 4, torch.randint(11, (3, 5))), grad=True
    )


@tw.jit
def gated(x, weight, scale):
    return tw.sigmoid(x * scale) @ weight


@tw.jit
def add_to(x, y):
    x += y


def test_jitted_functions_are_inlined(interpreted):
    with watched() as graphs:
        calls = [(torch.randn(rows, 4), torch.randn(4, 3)) for rows in (5, 7)]
        assert_as_eager(lambda x, w: gated(x + 1, w, 0.5) * 2, *calls, grad=True, dynamic=True)
        assert_as_eager(
            lambda x, y: (add_to(x[1:], y * 2), x.sum())[1], (torch.randn(4, 4), torch.randn(3, 4))
        )
    assert [report.calls for report in graphs.reports] == [1, 1, 1]


def test_a_jitted_function_fuses_with_its_neighbours():
    with watched() as graphs:
        assert_as_eager(
            lambda x, w: tw.ops.rmsnorm(x.exp(), w).relu(), (torch.randn(64, 32), torch.randn(32))
        )
    assert graphs.compilations[-1].lowered.launches == 1


class Inverting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Identity(), Spectrum())

    def forward(self, x):
        return self.inner(x.exp()).t() * 2


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).real + x


def test_what_we_lack_runs_in_pytorch_and_is_reported(interpreted):
    with watched() as graphs:
        assert_as_eager(Inverting(), (torch.randn(4, 4),))
    [report] = graphs.reports
    assert report.calls == 2 and "fft" in report.left[0].operator and report.left[0].reason
    assert (report.left[0].line.function, report.left[0].line.source) == (
        "inner.1",
        "return torch.fft.fft(x).real + x",
    )


def test_strict_raises_with_the_module_and_the_line():
    with pytest.raises(Exception, match=r"(?s)fft.*left to PyTorch.*in inner\.1\n +return torch\.fft"):
        compiled(Inverting(), options={"strict": True})(torch.randn(4, 4))
    with pytest.raises(Exception, match="no option 'fast'"):
        compiled(torch.sin, options={"fast": True})(torch.ones(1))


def test_a_bad_index_names_the_module_and_the_line(interpreted):
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 4)

        def forward(self, ids):
            return self.table(ids) + 1

    with (
        pytest.raises(tw.Error, match=r"(?s)index 9 is out of range.*in table\n +return self\.table"),
        torch.no_grad(),
    ):
        compiled(Words())(torch.tensor([1, 9]))


def block(x, weight, gain):
    heads = F.linear(F.layer_norm(x, (32,), gain), weight).view(2, -1, 2, 16).transpose(1, 2)
    return F.gelu(F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)).sum(1)


def test_a_graph_as_cuda_on_the_executor(monkeypatch):
    send_tensors(monkeypatch, 90)
    with watched() as graphs:
        assert_as_eager(block, (torch.randn(2, 12, 32), torch.randn(32, 32) / 6, torch.randn(32)))
    assert [compilation.device for compilation in graphs.compilations] == ["cuda:0"]


@pytest.mark.gpu
@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_graph_on_a_card_and_its_capture():
    arguments = [torch.randn(shape, device="cuda") / 4 for shape in [(2, 40, 32), (32, 32), (32,)]]
    assert_as_eager(block, arguments, grad=True)
    assert_as_eager(lambda x, scale: F.dropout(x * scale, 0.5), (arguments[0], torch.tensor(3.0)))
    ours, graph = compiled(block), torch.cuda.CUDAGraph()
    ours(*arguments)
    with torch.cuda.graph(graph):
        result = ours(*arguments)
    arguments[0].normal_()
    graph.replay()
    torch.testing.assert_close(result, block(*arguments), rtol=1e-3, atol=1e-3)


def test_segments_that_are_alike_compile_once():
    def rounds(x, gains):
        for gain in gains:
            x = torch.linalg.matrix_exp(x * gain).tanh()
        return x

    with watched() as graphs:
        assert_as_eager(rounds, (torch.randn(3, 3), [torch.randn(3) for _ in range(5)]))
    assert graphs.reports[0].calls == 6 and len(graphs.compilations) == 3


def test_a_large_backward_is_a_call_for_each_layer(interpreted, monkeypatch):
    monkeypatch.setattr(repeats, "MAX_GRADIENT_BYTES", 1000)

    def layers(x, *weights):
        for weight in weights:
            x = x + torch.tanh(x @ weight).sin()
        return x

    with watched() as graphs:
        assert_as_eager(layers, (torch.randn(3, 8), *(torch.randn(8, 8) / 4 for _ in range(6))), grad=True)
    assert graphs.reports[0].calls == 1 and graphs.reports[1].calls >= 5


def test_the_fast_paths_of_transformer_layers_are_ours(interpreted):
    layers = [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()]
    layers.append(nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=True).eval())
    padding, causal = torch.arange(5) >= torch.tensor([[3], [5]]), torch.ones(5, 5, dtype=torch.bool).triu(1)

    def encode(x):
        x = layers[1](layers[0](x, src_key_padding_mask=padding), src_mask=causal)
        # PyTorch 2.11 traces the slow path of this call, whose result is transposed.
        return layers[0].self_attn(x, x, x, need_weights=False)[0].contiguous()

    with torch.no_grad():
        assert_as_eager(encode, (torch.randn(2, 5, 8),), options={"strict": True})


def test_a_fault_in_a_rule_is_an_error_and_not_a_reason(interpreted, monkeypatch):
    monkeypatch.setattr(trials, "_verdicts", {})
    monkeypatch.setitem(RULES, torch.ops.aten.sin.default, lambda site, x: x.no_such_attribute)
    with pytest.raises(Exception, match=r"(?s)rule for `aten.sin.default` failed with AttributeError.*a bug"):
        compiled(lambda x: x.sin())(torch.ones(3))

    monkeypatch.setitem(RULES, torch.ops.aten.cos.default, lambda site: None)
    with watched() as graphs:
        assert_as_eager(lambda x: x.cos(), (torch.ones(3),))
    assert [entry.reason for entry in graphs.reports[0].left] == ["its rule does not take these arguments"]


def test_a_view_with_an_offset_gets_a_trial_of_its_own(interpreted):
    def strided(x):
        y = x * 2
        return y[:4].as_strided((2,), (2,), 1) + y[2:].as_strided((2,), (2,), 1)

    assert_as_eager(strided, (torch.arange(6.0),))
