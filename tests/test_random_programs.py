"""Random programs against NumPy, which runs the same text."""

import dataclasses

import numpy as np
import pytest
from support import random_tile_programs
from support.arrays import assert_same
from support.backends import Backend
from support.random_programs import RandomProgram

import tilewright as tw
from tilewright.backends.cpu import kernel as cpu_kernel
from tilewright.backends.cpu import target as cpu_target
from tilewright.backends.cpu import traffic
from tilewright.backends.cuda import kernel as cuda_kernel
from tilewright.backends.cuda.schedule import Schedule
from tilewright.ir.verifier import verify
from tilewright.passes.pipeline import stages
from tilewright.runtime import family, interpreted

# Small enough for small tensors to be cut into chunks and tiles, and to spill.
TINY = {
    "longest_row": 64,
    "row_chunk": 32,
    "column_chunk": 8,
    "largest_tile": 512,
    "many_tiles": 4,
    "elementwise_tile": 64,
    "column_tile": 32,
}


def check(run, program):
    ours, theirs = program.arguments(), program.arguments()
    results = zip(run(program.function(tw), *ours), program.function(np)(*theirs), strict=True)
    print(program.text)
    for got, want in [*results, *zip(ours, theirs, strict=True)]:
        assert_same(got, want)


@pytest.mark.parametrize("seed", range(20))
def test_compiled(run_compiled, seed):
    check(run_compiled, RandomProgram(seed))


@pytest.mark.parametrize("seed", range(100, 125))
def test_compiled_for_a_tiny_chip(run_compiled, seed, monkeypatch):
    limits = Schedule.limits
    monkeypatch.setattr(Schedule, "limits", lambda schedule: dataclasses.replace(limits(schedule), **TINY))
    monkeypatch.setattr(cpu_target, "LIMITS", dataclasses.replace(cpu_target.LIMITS, **TINY))
    monkeypatch.setattr(cpu_kernel, "STACK_BYTES", 512)
    monkeypatch.setattr(traffic, "STREAMING_BYTES", 0)
    monkeypatch.setattr(cuda_kernel, "SHARED_BYTES", 256)
    monkeypatch.setattr(cuda_kernel, "SPILLING_BLOCKS", 2)
    monkeypatch.setattr(family, "STATIC_WIDTHS", seed % 2)
    check(run_compiled, RandomProgram(seed, most_elements=4000))


@pytest.mark.parametrize("seed", range(300, 320))
def test_one_kernel_on_changing_shapes(seed, monkeypatch):
    """No variant may take a call that its guards should keep out, and what NumPy refuses is refused."""
    monkeypatch.setattr(family, "STATIC_WIDTHS", 0)
    program = RandomProgram(seed, most_elements=2000)
    kernel, original = tw.jit(program.function(tw)), program.layouts
    longest = max((shape for shape, _ in original), key=len)
    for change in (0, 1, 2, -1, 16, 0):
        shape = list(longest)
        shape[seed % len(shape)] += change
        program.layouts = [(tuple(shape[-len(own) :]), layout) for own, layout in original]
        try:
            program.function(np)(*program.arguments())
        except (ValueError, IndexError):
            with pytest.raises(tw.ShapeError):
                kernel(*program.arguments())
        else:
            check(lambda function, *arguments: kernel(*arguments), program)


@pytest.mark.parametrize("passes", range(5))
def test_the_interpreter_agrees_after_each_pass(passes, monkeypatch):
    def entry_after_passes(program, names):
        limits = dataclasses.replace(cpu_target.LIMITS, **TINY)
        body = [program.body, *stages(program.body, program.assumptions, limits)][passes]
        verify(body)
        return interpreted.interpreted_entry(dataclasses.replace(program, body=body), names)

    monkeypatch.setenv("TILEWRIGHT_INTERPRET", "1")
    monkeypatch.setattr(family, "interpreted_entry", entry_after_passes)
    for seed in range(200, 260):
        check(
            lambda function, *arguments: tw.jit(function)(*arguments), RandomProgram(seed, most_elements=2000)
        )


@pytest.mark.parametrize("seed", [27, 46, 203, 226])
def test_tile_programs_on_every_back_end(run, seed, tmp_path):
    random_tile_programs.check(seed, tmp_path, run)


@pytest.mark.parametrize("first", [0, 8])
def test_tile_programs_after_each_pass(first, tmp_path, monkeypatch):
    def after_each_pass(program, names):
        def entry(*arguments):
            for body in stages(program.body, program.assumptions, limits):
                copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
                interpreted.interpreted_entry(dataclasses.replace(program, body=body), names)(*copies)
                outcomes.append(copies)
            interpreted.interpreted_entry(program, names)(*arguments)
            for copies in outcomes:
                np.testing.assert_equal(copies, list(arguments))

        return entry

    monkeypatch.setattr(family, "interpreted_entry", after_each_pass)
    for seed in range(first, first + 8):
        outcomes, limits = [], dataclasses.replace(cpu_target.LIMITS, **TINY, is_host=seed % 2 == 0)
        random_tile_programs.check(seed, tmp_path, Backend("interpreter", monkeypatch))
        assert len(outcomes) > 5
