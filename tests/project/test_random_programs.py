"""A short seeded run of the fuzzer, and proof that it notices faults, memory errors among them."""

import pytest
from fuzzing.campaign import USUAL_WAYS, Campaign
from fuzzing.cases import array_text, case_text
from fuzzing.worker import PASSED

CHEAP_WAYS = ("passes", "checker")


@pytest.fixture(scope="module")
def campaign():
    with Campaign("-Og", shrinking_seconds=20) as campaign:
        yield campaign


@pytest.mark.parametrize(
    ("kind", "count", "ways"),
    [
        ("tensors", 9, USUAL_WAYS),
        ("tensors", 14, CHEAP_WAYS),
        ("tensors", 3, ["sanitized"]),
        ("rows", 3, USUAL_WAYS),
        ("reshapes", 2, USUAL_WAYS),
        ("extremes", 2, USUAL_WAYS),
        ("extremes", 20, ["interpreter"]),
        ("blocks", 2, USUAL_WAYS),
        ("matmuls", 4, ["emulated-cuda"]),
        ("tiles", 3, USUAL_WAYS),
        ("tiles", 3, CHEAP_WAYS[::-1]),
        ("tiles", 1, ["sanitized"]),
        ("loops", 2, USUAL_WAYS),
        ("loops", 6, CHEAP_WAYS),
        ("orders", 1, USUAL_WAYS),
        ("epilogues", 1, USUAL_WAYS),
        *((kind, 2, ["lowered"]) for kind in ("random", "stencils", "groups", "across", "thin", "helpers")),
        ("quantized", 2, ["lowered"]),
        ("atomics", 2, ["lowered"]),
        ("transposes", 2, ["lowered"]),
        ("lists", 1, USUAL_WAYS),
        ("lists", 1, CHEAP_WAYS),
        ("gradients", 2, USUAL_WAYS),
        ("gradients", 12, ["interpreter"]),
        ("tile_gradients", 2, ["checker"]),
        ("loop_gradients", 3, ["interpreter"]),
        ("operators", 3, ["interpreter"]),
        ("graphs", 4, ["interpreter"]),
        ("pypto", 3, USUAL_WAYS),
        ("pypto", 6, CHEAP_WAYS),
        ("asc", 3, USUAL_WAYS),
        ("asc", 1, ["sanitized"]),
        ("asc_cores", 1, ["cpu"]),
        ("asc_cores", 3, ["checker"]),
    ],
    ids=lambda value: None if isinstance(value, str | int) else "+".join(value),
)
def test_random_programs(campaign, kind, count, ways):
    campaign.faults.clear()
    campaign.fuzz(kind, count, ways, seed=ways[0])
    assert not campaign.faults, "\n".join(campaign.faults[0])
    assert len(campaign.ran[kind, ways[0]]) >= count


PLANTING_IN_A_GRAPH = """import torch

from tilewright.torch._backend import plan
from tilewright.torch._backend.nodes import aten


def plant(patch):
    def always(graph, is_ours):
        return {node: node.args[0] for node in graph.nodes if node.target is aten.index_fill.int_Scalar}

    patch.setattr(plan, "updates_in_place", always)"""


def test_a_graph_that_overwrites_its_argument_is_caught(campaign):
    call = [array_text((4, 4), "float32", values="normal"), array_text((2,), "int64", values=(0, 4))]
    text = case_text(
        "graphs", PLANTING_IN_A_GRAPH, [], "x, at", ["return [x.index_fill(0, at, 2) + 1]"], [call]
    )
    assert "arguments[0]" in campaign.run(text, "interpreter")


PLANTING = """import re

import tilewright as tw
from tilewright.backends.cpu import target


def plant(patch, build=target.shared_library):
    def build_changed(source, *others):
        start = source.index("void kernel0")
        changed, count = re.subn({old!r}, {new!r}, source[start:])
        assert count
        return build(source[:start] + changed, *others)

    patch.setattr(target, "shared_library", build_changed)"""


@pytest.mark.parametrize(
    ("way", "old", "new", "sign"),
    [
        pytest.param("sanitized", "kernel0", "kernel0", PASSED, id="nothing"),
        pytest.param("cpu", "tw_subtract_i32", "tw_add_i32", "wrong elements", id="a wrong value"),
        pytest.param("cpu", r"(tw_load_i32.*), tail", r"\1, TW_ALL", "SIGSEGV", id="a read past the end"),
        pytest.param(
            "cpu",
            r"(splat_i32\()scratch",
            r"\1(0 * ((volatile int *)arg0_x)[-1]) + scratch",
            "SIGSEGV",
            id="a read before",
        ),
        pytest.param("cpu", r"(tw_store_i32.*), tail", r"\1, TW_ALL", "SIGSEGV", id="a write past a result"),
        pytest.param(
            "sanitized", "= tile;", "= tile << (n0 + 60);", "shift exponent", id="undefined behaviour"
        ),
        pytest.param(
            "sanitized", r"(int32_t scratch0)\[\d+", r"\1[4", "stack-buffer-overflow", id="the stack"
        ),
    ],
)
def test_a_fault_planted_in_the_c_is_caught(campaign, way, old, new, sign):
    lines, calls = ["return [x - tw.max(x, axis=1, keepdims=True)]"], [[array_text((5, 21), "int32")]]
    text = case_text("tensors", PLANTING.format(old=old, new=new), [], "x", lines, calls)
    assert sign in campaign.run(text, way)


PLANTING_IN_CUDA = """import tilewright as tw
from support import emulated_gpu


def plant(patch, build=emulated_gpu.ptx_build):
    def build_changed(source, architecture):
        assert {old!r} in source
        return build(source.replace({old!r}, {new!r}), architecture)

    patch.setattr(emulated_gpu, "ptx_build", build_changed)"""


@pytest.mark.parametrize(
    ("old", "new", "sign"),
    [
        pytest.param("__syncthreads();", "__syncthreads();", PASSED, id="nothing"),
        pytest.param("__assertfail(message, file, line, function, 1);", "", "DID NOT RAISE", id="no check"),
        pytest.param("__syncthreads();", "", "(race: ", id="no barrier"),
    ],
)
def test_a_fault_planted_in_the_cuda_is_caught(campaign, old, new, sign):
    """The second call has an index that is out of range."""
    lines = ["return [x[at] - tw.max(x[at], axis=1, keepdims=True)]"]
    x = array_text((5, 2048), "int32")
    calls = [[x, f"array((3,), 'int32', 'dense', {bounds}, seed=0)"] for bounds in [(0, 4), (5, 9)]]
    text = case_text("tensors", PLANTING_IN_CUDA.format(old=old, new=new), [], "x, at", lines, calls)
    assert sign in campaign.run(text, "emulated-cuda")
