"""The modelled timelines of asc and PyPTO kernels. Expected times are worked out from the cost table."""

import contextlib
import io
import itertools
import json
import logging
import os
import re
import runpy
import threading

import numpy as np
import pytest
import torch
from support import ROOT, asc_kernels
from support.asc_harness import ALL, buffer_of, global_tensor
from support.pypto_kernels import Fixed, Rows

import tilewright as tw
from tilewright.ascend import asc
from tilewright.ascend import pypto as p
from tilewright.ascend._timeline import budget, costs
from tilewright.ascend.pypto._kernel import reports
from tilewright.reporting import text
from tilewright.reporting.chrome_trace import ChromeTrace
from tilewright.reporting.timeline import CAVEAT
from tilewright.reporting.timeline_text import drawing
from tilewright.runtime import timelines

TILE = 1024
# Of a tile of float32: a copy to or from global memory, and a vector instruction.
COPY, VECTOR = 200 + 4 * TILE // 32, 20 + 4 * TILE // 256


@pytest.fixture(autouse=True)
def nothing_is_compiled(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_INTERPRET", "1")


def timeline_of(kernel, *arguments):
    with timelines.collecting() as found:
        kernel(*arguments)
    [timeline] = found
    for lane in timeline.lanes:
        spans = sorted(lane.work + lane.stalls, key=lambda span: span.start)
        assert all(a.start < a.end <= b.start for a, b in itertools.pairwise(spans))
    return timeline


def lane_of(timeline, pipe, core="vector core 0"):
    [lane] = [lane for lane in timeline.lanes if (lane.core, lane.pipe) == (core, pipe)]
    return lane


def causes(lane):
    return {(stall.name, stall.lines[-1].source) for stall in lane.stalls}


@asc.jit
def increment(x, tiles, buffers):
    data = global_tensor(x + asc.get_block_idx() * tiles * TILE)
    pipe, inputs, outputs = asc.TPipe(), asc.TQue(asc.TPosition.VECIN, 1), asc.TQue(asc.TPosition.VECOUT, 1)
    pipe.init_buffer(inputs, buffers, TILE * 4)
    pipe.init_buffer(outputs, buffers, TILE * 4)
    for i in range(tiles):
        a = inputs.alloc_tensor(x.dtype)
        asc.data_copy(a, data[i * TILE :], TILE)
        inputs.enque(a)
        a = inputs.deque(x.dtype)
        b = outputs.alloc_tensor(x.dtype)
        for _ in range(5):
            asc.adds(b, a, 1, TILE)
        inputs.free_tensor(a)
        outputs.enque(b)
        b = outputs.deque(x.dtype)
        asc.data_copy(data[i * TILE :], b, TILE)
        outputs.free_tensor(b)


def incremented(blocks, tiles, buffers):
    x = np.zeros(blocks * tiles * TILE, np.float32)
    timeline = timeline_of(increment[blocks], x, tiles, buffers)
    assert (x == 1).all()
    return timeline


def test_double_buffering_hides_what_single_buffering_waits_for():
    single, double = (incremented(2, 6, buffers) for buffers in (1, 2))
    work = 5 * VECTOR
    assert single.cycles == costs.ISSUE + COPY + 6 * (work + COPY)
    assert double.cycles == costs.ISSUE + 6 * COPY + work + COPY
    assert causes(lane_of(single, "MTE2")) == {("a free buffer", "a = inputs.alloc_tensor(x.dtype)")}
    assert not lane_of(double, "MTE2").stalls
    assert causes(lane_of(double, "V")) == {("a queued tensor", "a = inputs.deque(x.dtype)")}
    worst = single.worst_stalls[0]
    assert (worst.kind, worst.count, worst.cycles) == ("MTE2", 2 * 5, 2 * 5 * work)
    assert worst.longest.blocker == "`adds` on V"
    assert worst.longest.blocker_lines[-1].source == "asc.adds(b, a, 1, TILE)"

    rows = [re.search(r"MTE2 \|(.*)\|", drawing(timeline))[1].strip() for timeline in (single, double)]
    assert "#+..." in rows[0] and "." not in rows[1]
    assert "a = inputs.alloc_tensor(x.dtype)" in drawing(single) and CAVEAT in drawing(single)
    assert double.launch == "blocks=2, x: float32[12288], tiles=6, buffers=2"
    assert "vector cores 0-1\n" in drawing(double) and "MTE2, never stalls" in drawing(double)


def test_flags_barriers_and_scalar_reads_stall_at_their_lines():
    @asc.jit
    def kernel(x):
        data, a = global_tensor(x), buffer_of(x.dtype, TILE)
        asc.data_copy(a, data, TILE)
        asc.set_flag(asc.HardEvent.MTE2_V)
        asc.wait_flag(asc.HardEvent.MTE2_V)
        asc.adds(a, a, 1, TILE)
        first = a.get_value(0)
        asc.adds(a, a, first, TILE)
        asc.pipe_barrier(ALL)
        asc.data_copy(data, a, TILE)

    timeline = timeline_of(kernel[1], np.zeros(TILE, np.float32))
    flag, read = lane_of(timeline, "V").stalls[0], lane_of(timeline, "S").stalls[0]
    assert flag[:3] == ("a flag of `MTE2_V`", 0, costs.ISSUE + COPY)
    assert flag.lines[-1].source == "asc.wait_flag(asc.HardEvent.MTE2_V)"
    assert (read.lines[-1].source, read.end) == ("first = a.get_value(0)", flag.end + VECTOR)
    assert ("a barrier", "asc.pipe_barrier(ALL)") in causes(lane_of(timeline, "MTE3"))
    assert timeline.cycles == 3 * costs.ISSUE + 2 * COPY + 2 * VECTOR + 21


def test_a_core_waits_for_the_slowest_at_a_barrier():
    @asc.jit(kernel_type=asc.runtime.config.KernelType.MIX_AIV_1_0)
    def kernel():
        a = buffer_of(asc.float32, TILE)
        for _ in range(1 + 9 * asc.get_block_idx()):
            asc.duplicate(a, 1.0, TILE)
        asc.sync_all()
        asc.duplicate(a, 2.0, TILE)

    timeline = timeline_of(kernel[2])
    [wait] = lane_of(timeline, "V").stalls
    assert (wait.name, wait.lines[-1].source) == ("other cores", "asc.sync_all()")
    assert "vector core 1" in wait.blocker and wait.end == 2 * costs.ISSUE + 10 * VECTOR
    assert lane_of(timeline, "V").work[-1] == lane_of(timeline, "V", "vector core 1").work[-1]


def test_what_instructions_cost():
    @asc.jit
    def kernel(x):
        a, b = buffer_of(x.dtype, TILE), buffer_of(x.dtype, TILE)
        asc.data_copy(a, global_tensor(x), asc.DataCopyParams(4, 2, 1, 0))
        asc.duplicate(a, 1.0, TILE)
        asc.adds(b, a, 1.0, 8, 16, asc.UnaryRepeatParams(1, 1, 8, 8))
        asc.adv.tanh(b, a, TILE)

    timeline = timeline_of(kernel[1], np.zeros(TILE, np.float32))
    assert [span.cycles for span in lane_of(timeline, "MTE2").work] == [200 + 4 * 2]
    # A repeat takes a cycle however few of its lanes are on.
    assert [span.cycles for span in lane_of(timeline, "V").work] == [VECTOR, 20 + 16, 20 + 8 * 16]


def test_a_matmul_holds_up_its_core():
    with timelines.collecting() as found:
        asc_kernels.try_matmul_leaky_relu(asc_kernels.matmul_leaky_relu)
    assert found[0].busiest == "M"
    assert {stall.name for stall in lane_of(found[0], "S").stalls} == {"the end of `Matmul`"}


def test_blocks_beyond_the_cores_wait_for_one():
    timeline, one = incremented(50, 1, 1), costs.ISSUE + 2 * COPY + 5 * VECTOR
    assert len({lane.core for lane in timeline.lanes}) == 48 and timeline.cycles == 2 * one
    assert [len(lane_of(timeline, "MTE2", f"vector core {n}").work) for n in (1, 2)] == [2, 1]


def test_groups_that_wait_within_themselves_also_take_iterations_on_the_chip():
    @asc.jit(kernel_type=asc.runtime.config.KernelType.MIX_AIC_1_1)
    def kernel():
        if asc.ascend_is_aic():
            asc.cross_core_wait_flag(0)
        else:
            asc.duplicate(buffer_of(asc.float32, TILE), 1.0, TILE)
            asc.cross_core_set_flag(0, 2, asc.PipeID.PIPE_V)

    timeline, one = timeline_of(kernel[25]), costs.ISSUE + VECTOR
    assert [stall[1:3] for stall in lane_of(timeline, "S", "cube core 0").stalls] == [
        (0, one),
        (one, 2 * one),
    ]


@pytest.mark.parametrize(
    ("blocks", "tiles", "kept", "copies"), [(9, 2, "2 of 9 blocks", 4), (1, 20, "35 instructions", 5)]
)
def test_a_large_launch_is_cut_short_and_still_runs_whole(monkeypatch, blocks, tiles, kept, copies):
    monkeypatch.setattr(budget, "MAX_SPANS", 35)
    timeline = incremented(blocks, tiles, 2)
    assert f"only its first {kept}." in drawing(timeline)
    assert sum(len(lane.work) for lane in timeline.lanes if lane.pipe == "MTE2") == copies


def test_only_the_first_launches_of_a_kernel_are_modelled():
    with timelines.collecting() as found:
        for tiles in (1, 1, 2, 3, 4, 5, 6):
            increment[1](np.zeros(tiles * TILE, np.float32), tiles, 1)
    assert [len(lane_of(timeline, "MTE2").work) for timeline in found] == [1, 2, 3, 4]


def test_the_model_prints_nothing_and_bounds_a_loop_that_never_ends(monkeypatch, capfd):
    @asc.jit
    def kernel(x):
        print("staged")
        asc.printf("running\n")
        while global_tensor(x).get_value(0) == 0:
            pass

    monkeypatch.setattr(budget, "MAX_OPS", 1000)
    monkeypatch.setenv("TILEWRIGHT_HANG_SECONDS", "0.2")
    with timelines.collecting() as found, pytest.raises(tw.Error, match="hang"):
        kernel[1](np.zeros(1, np.int32))
    assert "too large" in found[0].notes[0]
    assert capfd.readouterr().out == "staged\nrunning\n"


def test_the_program_does_not_notice_that_its_kernel_is_staged_once_more(capsys):
    class Onlooker(logging.Logger):
        def handle(self, record):
            (other := threading.Thread(target=print, args=["from another thread"])).start()
            other.join()

    onlooker = Onlooker("")

    def staged_values(context):
        staged, out = [], np.zeros(1, np.int32)

        @asc.jit
        def kernel(out):
            staged.append(7)
            global_tensor(out).set_value(0, 7)
            onlooker.info("staged")

        with context:
            kernel[1](out)
        return staged, out.item(), capsys.readouterr().out.count("from another thread")

    assert staged_values(contextlib.nullcontext()) == ([7], 7, 1)
    assert staged_values(timelines.collecting()) == ([7], 7, 2)


def test_a_launch_that_fails_keeps_its_error_and_says_so_in_its_timeline():
    @asc.jit
    def hangs():
        asc.duplicate(buffer_of(asc.float32, TILE), 1.0, TILE)
        asc.wait_flag(asc.HardEvent.V_MTE3)

    @asc.jit
    def returns():
        return 1

    with timelines.collecting() as found:
        for kernel, message in ((hangs, "has not been set"), (returns, "cannot return a value")):
            with pytest.raises(Exception, match=message):
                kernel[1]()
            assert message in drawing(found[-1])
    assert [len(timeline.lanes) for timeline in found] == [2, 0]


def test_markup_in_a_source_line_stays_text(tmp_path):
    line = "asc.pipe_barrier(ALL)  # \x1b[2J [bold]<b>"
    (script := tmp_path / "marked.py").write_text(
        f"@asc.jit\ndef kernel():\n    asc.duplicate(buffer_of(asc.float32, 64), 1.0, 64)\n    {line}\n"
    )
    timeline = timeline_of(runpy.run_path(str(script), globals())["kernel"][1])
    text.write(drawing(timeline), shown := io.StringIO())
    assert line.replace("\x1b", "\\x1b") in shown.getvalue()


def test_the_trace_has_a_lane_for_each_pipe_of_each_core():
    timeline, trace = incremented(2, 2, 1), ChromeTrace()
    trace.add_timeline(timeline, 10)
    events = json.loads(trace.text())["traceEvents"]
    lanes = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert list(lanes) == [f"vector core {n} {pipe}" for n in (0, 1) for pipe in ("S", "MTE2", "V", "MTE3")]
    assert CAVEAT in events[0]["args"]["name"]
    _, stall, _ = (x for x in events if x["ph"] == "X" and x["tid"] == lanes["vector core 1 MTE2"])
    assert (stall["name"], stall["cat"]) == ("waits for a free buffer", "stall")
    assert (stall["ts"], stall["dur"]) == (10 + costs.ISSUE + COPY, 5 * VECTOR)
    assert stall["args"]["line"].endswith(": a = inputs.alloc_tensor(x.dtype)")


def test_the_manual_has_the_costs():
    page = (ROOT / "docs/timeline.md").read_text()
    rows = re.findall(r"^\| ((?:`\w+`,? )+)\|[^|]*\| (\d+) \| (\d+) \|$", page, re.M)
    listed = {pipe: (int(a), int(b)) for pipes, a, b in rows for pipe in re.findall(r"\w+", pipes)}
    assert listed == costs.PIPES


# PyPTO.


def on_card(function):
    return p.jit(function, runtime_options={"run_mode": p.RunMode.NPU})


def tiles_of(timeline, name):
    return sorted((span.start, span.end) for x in timeline.lanes for span in x.work if span.name == name)


def test_tiles_spread_over_cores_and_wait_for_their_operands():
    def layer(a: Fixed, b: Fixed, out: Fixed):
        p.set_cube_tile_shapes([32, 32], [64, 64], [32, 64])
        p.set_vec_tile_shapes(1, 64)
        out[:] = p.exp(p.matmul(a, b, p.DT_FP32))

    out = torch.zeros(80, 64)
    timeline = timeline_of(on_card(layer), torch.zeros(80, 128), torch.ones(128, 64), out)
    assert (out == 1).all()
    traffic = 4 * (80 * 128 + 3 * 128 * 64 + 80 * 64)
    short, full = (200 + -(-(traffic * rows // 80) // 32) for rows in (16, 32))
    assert tiles_of(timeline, "matmul") == [(0, short), (0, full), (0, full)]
    row = 200 + 2 * 256 // 32
    assert tiles_of(timeline, "exp") == [(full, full + row)] * 48 + [(full + row, full + 2 * row)] * 32
    [stall] = timeline.worst_stalls
    assert (stall.kind, stall.count, stall.longest.blocker) == ("vector core", 48, "`matmul`")
    assert "cube cores 0-2" in drawing(timeline) and "vector cores 0-47" in drawing(timeline)


@pytest.mark.parametrize(("step", "rounds"), [(1, 1), (0, 3)])
def test_iterations_run_side_by_side_unless_they_meet_in_memory(step, rounds):
    def bump(count: Fixed, x: Rows):
        p.set_vec_tile_shapes(1, 8)
        count[:] = count + 1
        for i in p.loop(count[0]):
            p.assemble(p.view(x, [1, 8], [i * step, 0]) * 2.0, [i * step, 0], x)

    count, x = torch.tensor([2], dtype=torch.int32), torch.ones(4, 8)
    timeline = timeline_of(on_card(bump), count, x)
    assert count == 3 and x[:, 0].tolist() == ([2, 2, 2, 1] if step else [8, 1, 1, 1])
    tiles = tiles_of(timeline, "mul")
    assert len(tiles) == 3 and len(set(tiles)) == rounds


@pytest.mark.parametrize(
    ("options", "launches"),
    [
        ({}, 0),
        ({"runtime_options": {"run_mode": p.RunMode.SIM}}, 1),
        ({"debug_options": {"runtime_debug_mode": 1}}, 2),
    ],
)
def test_a_simulation_writes_its_timeline_when_an_option_asks(tmp_path, monkeypatch, options, launches):
    @p.jit(**options)
    def add(x: Rows):
        p.set_vec_tile_shapes(1, 8)
        x[:] = x + 1.0

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    reports._simulation.cache_clear()
    for x in (torch.zeros(3, 8), torch.zeros(3, 8), torch.zeros(5, 8)):
        add(x)
        assert (x == 1).all()
    [report] = tmp_path.glob(f"output/*_{os.getpid()}_*/CostModelSimulationOutput/merged_swimlane.json")
    events = json.loads(report.read_text())["traceEvents"]
    assert sum(event["name"] == "add" for event in events) == [0, 3, 8][launches]
    assert CAVEAT in events[0]["args"]["name"]
    assert ("runtime_debug_mode=1" in report.read_text()) == (not launches)
