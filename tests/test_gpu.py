"""What only a card can show. On one, every test that takes `run` or `run_compiled` also runs there."""

import pytest
import torch
from torch.nn import functional

import tilewright as tw
from tilewright import ops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def inputs(rows=64, device="cuda"):
    return torch.randn(rows, 4096, device=device), torch.randn(4096, device=device)


def assert_normalised(got, x, weight):
    torch.testing.assert_close(got, functional.rms_norm(x, weight.shape, weight, 1e-6))


def test_a_side_stream():
    x, weight = inputs()
    ops.rmsnorm(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.normal_()
        result = ops.rmsnorm(x, weight)
    torch.cuda.synchronize()
    assert_normalised(result, x, weight)


@pytest.mark.parametrize("warm", [True, False])
def test_a_graph_follows_its_new_input(warm):
    """The column mean needs several kernels and a workspace."""
    kernel = tw.jit(lambda x, weight: ops.rmsnorm(x - tw.mean(x, axis=0), weight))
    x, weight = inputs(4096)
    if warm:
        kernel(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernel(x, weight)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_normalised(result, x - x.mean(0), weight)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    x, weight = inputs(device="cuda:1")
    assert_normalised(ops.rmsnorm(x, weight), x, weight)
    assert torch.cuda.current_device() == 0


def test_dependent_launches_give_the_bits_of_synchronised_ones():
    @tw.jit
    def update_weight(weight, x):
        weight[...] = tw.mean(x, axis=0) + 1

    def chain(x, weight, wait):
        residual = x.flip(0)
        for _ in range(20):
            update_weight(weight, residual)
            wait()
            ops.fused_add_rmsnorm(x, residual, weight)
            wait()
        return x

    x, weight = inputs(2048)
    assert torch.equal(
        chain(x.clone(), weight.clone(), torch.cuda.synchronize), chain(x, weight, lambda: None)
    )


def test_more_than_two_to_the_31_elements():
    x = torch.ones(2**31 + 4096, dtype=torch.bfloat16, device="cuda").view(-1, 4096)
    ops.softmax(x, out=x)
    assert x[0, 0] == x[-1, -1] == 2**-12
