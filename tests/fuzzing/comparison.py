"""Runs a case in one way, and compares what it gives with the model's answer."""

import dataclasses
import functools
import importlib
import itertools
import types

import numpy as np
import pytest
from support.guarded_memory import GuardedMemory
from support.stagings import forget_generated_code

from fuzzing.back_end import BackEnd, scan_as_if_compiled
from fuzzing.cases import Unsettled, load
from fuzzing.data import assert_output
from tilewright.backends.cpu import host, machine, traffic
from tilewright.backends.cpu import kernel as cpu_kernel
from tilewright.backends.cpu import target as cpu_target
from tilewright.backends.cuda import CudaTarget, blas
from tilewright.backends.cuda.passes import pipeline as device_pipeline
from tilewright.backends.cuda.passes import rows, shared_memory
from tilewright.backends.cuda.passes.pipeline import run_device_passes
from tilewright.backends.cuda.schedule import Schedule
from tilewright.backends.launches import grids_in
from tilewright.backends.target import Target
from tilewright.interpreter.checker.findings import collecting
from tilewright.interpreter.device import interpret_planned
from tilewright.interpreter.evaluate import Machine
from tilewright.ir import ops
from tilewright.ir.functions import inlined
from tilewright.ir.rewrite import free_unknowns, with_blocks
from tilewright.ir.verifier import STAGED, Scope, verify
from tilewright.language import calls as staged_calls
from tilewright.language.scans import plans
from tilewright.passes import calls, partial_sums, pipeline, privatise, widen_rows
from tilewright.passes.matmul import operands, split_k, tiny
from tilewright.passes.ordering import scans
from tilewright.passes.pipeline import optimise, run_passes
from tilewright.runtime import interpreted, variant_cache
from tilewright.runtime.recipes import Stager

# The module that judges each kind of case, if it is not that of `tw`.
JUDGES = {"gradients": "gradient", "graphs": "graph", "operators": "operator", "pypto": "pypto", "asc": "asc"}
# That of each way which is not named after one.
BACK_ENDS = {"checker": "interpreter", "passes": "interpreter", "lowered": "interpreter", "sanitized": "cpu"}
# The interpreter takes seconds over more, once they are cut into tiles.
MAX_INTERPRETED_ELEMENTS, MAX_INTERPRETED_VALUES = 25_000, 10_000
# Small enough for small tensors to be cut into chunks and tiles.
TINY = {
    "max_row": 64,
    "row_chunk": 32,
    "column_chunk": 8,
    "max_tile": 512,
    "many_tiles": 4,
    "elementwise_tile": 64,
    "column_tile": 32,
    "busy_tiles": 2,
    "min_summed_row": 8,
    "min_summed_elements": 0,
    "min_list": 2,
    "few_rows": 6,
    "scan_tile": 16,
    "max_whole_scan": 64,
    "sort_chunk": 8,
    "merges_sorts": True,
}


def _change_limits(patch, **changes):
    limits = Schedule.target_info
    patch.setattr(Schedule, "target_info", lambda schedule: dataclasses.replace(limits(schedule), **changes))
    patch.setattr(cpu_target, "TARGET_INFO", dataclasses.replace(cpu_target.TARGET_INFO, **changes))


def configure(settings, patch):
    forget_generated_code(patch)
    tuning = {knob: int(value) for knob, _, value in (text.partition("=") for text in settings) if value}
    patch.setattr(Target, "__init__", lambda target, _=None, init=Target.__init__: init(target, tuning))
    if "tiny tiles" in settings:
        _change_limits(patch, **TINY)
        patch.setattr(
            cpu_target, "TARGET_INFO", dataclasses.replace(cpu_target.TARGET_INFO, operand_block=64)
        )
        for device in ("_CPU", "_GPU"):
            small = dataclasses.replace(
                getattr(plans, device), widths=(8,), lanes=4, block_bytes=256, min_tile=48
            )
            patch.setattr(plans, device, dataclasses.replace(small, busy_tiles=16))
        patch.setattr(operands, "MIN_BLOCK_K", 4)
        patch.setattr(scans, "MIN_CHUNK", 4)
        patch.setattr(scans, "MIN_PARALLEL_CHUNKS", 2)
        patch.setattr(blas, "MIN_WORK", 0)
        patch.setattr(blas, "MIN_SIDE", 2)
        patch.setattr(blas, "WORKSPACE_BYTES", 512)
        patch.setattr(host, "PARALLEL_WORK", 0)
        patch.setattr(traffic, "STREAMING_BYTES", 0)
        patch.setattr(traffic, "PREFETCHING_BYTES", 0)
        patch.setattr(rows, "CACHED_ROW_BYTES", 64)
        patch.setattr(rows, "MIN_CACHED_BYTES", 64)
    if "small patterns" in settings:
        _change_limits(patch, k_parts=(8, 32), min_split_work=0)
        patch.setattr(split_k, "MIN_K", 32)
        patch.setattr(tiny, "MIN_MULTIPLICATIONS", 400)
        patch.setattr(widen_rows, "MIN_PIXELS", 4)
        patch.setattr(partial_sums, "MIN_PIECES", 2)
        patch.setattr(partial_sums, "MIN_ROWS", 2)
        patch.setattr(privatise, "MIN_UPDATES", 0)
    if "small helpers" in settings:
        patch.setattr(staged_calls, "MIN_OPS", 2)
        patch.setattr(calls, "MIN_KERNELS", 0)
    if "little scratch" in settings:
        patch.setattr(cpu_kernel, "STACK_BYTES", 512)
        patch.setattr(shared_memory, "SHARED_BYTES", 256)
        patch.setattr(shared_memory, "SPILLING_BLOCKS", 2)
    if "medium vectors" in settings:
        patch.setenv("TILEWRIGHT_ISA", machine.available_instruction_sets()[-2:][0].name)
    if "narrow vectors" in settings:
        patch.setenv("TILEWRIGHT_ISA", machine.available_instruction_sets()[-1].name)
    if "any width" in settings:
        patch.setattr(variant_cache, "STATIC_WIDTHS", 0)


def _target(on_gpu):
    return CudaTarget(on_gpu) if on_gpu else cpu_target.CpuTarget()


def after_passes(program, on_gpu):
    """The program after each pass, verified. `on_gpu` is an architecture, or `None` for the CPU."""
    info = _target(on_gpu).target_info(program)
    for name, stage, body in run_passes(program.body, program.assumptions, info):
        verify(body, stage)
        yield name, body
    if not on_gpu:
        return
    lowered = dataclasses.replace(program, body=inlined(optimise(program.body, program.assumptions, info)))
    grids, schedule = grids_in(lowered.body), CudaTarget(on_gpu).schedule(lowered)
    for results in zip(*(run_device_passes(grid, schedule) for grid in grids), strict=True):
        for grid, result in zip(grids, results, strict=True):
            verify([result.grid], result.stage, Scope(unknowns=set(free_unknowns(grid))))
        planned = {grid: result.grid for grid, result in zip(grids, results, strict=True)}
        yield results[0].name, _with_grids(lowered.body, planned)


def _with_grids(body, results):
    inner = functools.partial(_with_grids, results=results)
    return tuple(results[op] if op in results else with_blocks(op, inner) for op in body)


def interpret_after_each_pass(on_gpu, patch):
    """The program must give the same results after every pass as before the first."""

    def after_each_pass(program, names):
        def entry(*arguments):
            buffers = [interpreted._as_numpy(x) for x in arguments if hasattr(x, "shape")]
            if sum(buffer.size for buffer in buffers) > MAX_INTERPRETED_ELEMENTS:
                raise Unsettled
            written = [(buffer, buffer.copy()) for buffer in buffers]
            outcomes = {}
            verify(program.body, STAGED)
            for name, body in [*after_passes(program, on_gpu), ("staging", program.body)]:
                for buffer, before in written:
                    buffer[...] = before
                run = interpreted.interpreted_entry(dataclasses.replace(program, body=body), names)
                if status := run(*arguments):
                    return status
                outcomes[name] = [buffer.copy() for buffer in buffers]
            for name, outcome in outcomes.items():
                for got, want in zip(outcome, outcomes["staging"], strict=True):
                    # Passes choose the order of a sum, which only gradients are not exact in.
                    if got.dtype != np.float64 or not np.allclose(got, want, 1e-9, 1e-9, equal_nan=True):
                        assert_output(f"after {name}", got, want)
            return None

        return entry

    patch.setattr(variant_cache, "interpreted_entry", after_each_pass)
    patch.setattr(interpreted, "interpret", interpret_planned)


def interpret_lowered(on_gpu, patch):
    """The program is staged and lowered as if for compiling, and interpreted in place of its code."""
    target, count = _target(on_gpu), itertools.count()

    def stager(*given, is_interpreted):
        return Stager(*given).for_target(target)

    def lowered(program, names):
        body = inlined(optimise(program.body, program.assumptions, target.target_info(program)))
        if on_gpu:
            schedule = target.schedule(dataclasses.replace(program, body=body))
            body = _with_grids(
                body, {grid: device_pipeline.plan_kernel(grid, schedule) for grid in grids_in(body)}
            )
        return interpreted.interpreted_entry(dataclasses.replace(program, body=body), names)

    def define(machine, op, original=Machine.define):
        if next(count) > MAX_INTERPRETED_VALUES:
            raise Unsettled
        original(machine, op)

    scan_as_if_compiled(patch)
    patch.setattr(variant_cache, "Stager", stager)
    patch.setattr(variant_cache, "interpreted_entry", lowered)
    patch.setattr(interpreted, "interpret", interpret_planned)
    patch.setattr(Machine, "define", define)


def watch_passes(patch):
    """Returns a set, which gets each pass that changes the kinds of op, and each kind that is left."""
    reached = set()

    def watched(run):
        def run_watched(given, *others):
            kinds = _kinds(given)
            for name, stage, result in run(given, *others):
                if result is not given and kinds != (kinds := _kinds(given := result)):
                    reached.add(name)
                yield types.SimpleNamespace(stage=stage, body=result, grid=result)
            reached.update(kinds)

        return run_watched

    patch.setattr(pipeline, "run_passes", watched(run_passes))
    patch.setattr(device_pipeline, "run_device_passes", watched(run_device_passes))
    return reached


def _kinds(body):
    every = ops.walk(body if isinstance(body, tuple) else [body])
    return ["library" if getattr(op, "library", None) else type(op).__name__ for op in every]


def architecture_of(settings):
    return [90, *(int(name[3:]) for name in settings if name.startswith("sm_"))][-1]


@functools.lru_cache(maxsize=1)
def _judge(text, folder):
    module = load(text, folder)
    judge = importlib.import_module(f"fuzzing.{JUDGES.get(module.KIND, 'tw')}_judge").Judge
    return module.SETTINGS, judge(module, functools.partial(load, text, folder))


def compare(text, way, folder):
    """Returns what `watch_passes` saw. Raises `Unsettled` if the model has no answer, or else for a fault."""
    settings, judge = _judge(text, folder)
    with pytest.MonkeyPatch.context() as patch:
        configure(settings, patch)
        if hasattr(judge.module, "plant"):  # a fault, for the tests of the fuzzer itself
            judge.module.plant(patch)
        name = BACK_ENDS.get(way, way)
        reached = watch_passes(patch)
        if interpreting := {"passes": interpret_after_each_pass, "lowered": interpret_lowered}.get(way):
            on_gpu = "passes for a device" in settings and judge.module.KIND != "asc"
            interpreting(architecture_of(settings) if on_gpu else None, patch)
        backend = BackEnd(name, patch, architecture_of(settings))
        # On the CPU one variant serves both sides. An array that ends at a page is seldom aligned.
        sides = ["end" if "unaligned" in settings else "start"] if name != "cpu" else ["end", "start"]
        memory = GuardedMemory(sides[0])
        memory.serve_kernels(patch)
        patch.setenv("TILEWRIGHT_CHECK", str(int(way == "checker")))
        with collecting() as findings:
            for memory.side in sides:
                judge.check(backend, memory)
                memory.assert_intact()
        # Only the `tw` programs, and those that say so, are free of races and of undefined values.
        errors = [finding for finding in findings if finding.rule.severity == "error"]
        assert not (errors and (hasattr(judge.module, "tw") or "clean" in settings)), errors[0].message
    return reached
