"""A short run of the fuzzer for Python itself, and proof that it notices each sort of fault."""

import collections
import functools
import json
import os
import signal
import subprocess
import sys

import pytest
from python_fuzzing import campaign
from python_fuzzing.judge import INVALID, REFUSED, RIGHT, WRONG, NumPy, Verdict, judge
from python_fuzzing.programs import Program
from python_fuzzing.shrinking import shrink

import tilewright as tw

COUNT = 300
# Refusing is no way to pass.
MIN_RIGHT_SHARE = 0.7

PROGRAM = """
import numpy as np
state = {"calls": 0, "scale": 2.0}
@tw.jit
def kernel(x, n):
    state["calls"] += 1
    x += 1
    return x * state["scale"] + 1 // n
call(kernel, np.ones(2), 1)
state["scale"] = 3.0
call(kernel, np.ones(2), 1)
call(kernel, np.ones(2), 0)
"""


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def test_no_program_is_wrong_and_most_are_right(tmp_path):
    saved = tmp_path / "outcomes.json"
    run = python("-m", "python_fuzzing", "--count", COUNT, "--shrink", 3, "--out", tmp_path, "--save", saved)
    assert run.returncode == 0, run.stdout + run.stderr
    counts = collections.Counter(
        outcome for _, outcome, _ in json.loads(saved.read_text())["programs"].values()
    )
    assert counts[RIGHT] + counts[REFUSED] == COUNT
    assert counts[RIGHT] >= MIN_RIGHT_SHARE * COUNT, run.stdout


def test_a_program_that_is_no_longer_right_fails_the_run(tmp_path):
    saved = tmp_path / "outcomes.json"
    campaign.save_outcomes({seed: Verdict(RIGHT if seed == 3 else REFUSED) for seed in range(5)}, saved)
    script = """if True:
        import runpy, sys
        sys.modules["torch"] = None
        from python_fuzzing import campaign, judge
        campaign.judge = lambda text: judge.Verdict(judge.REFUSED, "no")
        runpy.run_module("python_fuzzing", run_name="__main__")"""
    run = python("-c", script, "--count", 5, "--shrink", 0, "--out", tmp_path, "--compare", saved)
    assert run.returncode == 1 and "1 of the 1 that were right no longer are: 3" in run.stdout


def test_a_crash_or_a_hang_costs_one_item():
    script = f"""if True:
        import os
        from python_fuzzing.processes import isolated_map
        def work(item):
            while item == 1:
                pass
            return os.kill(os.getpid(), {signal.SIGKILL}) if item == 2 else item
        print(sorted(isolated_map(work, range(4), 1, 0.2)))"""
    expected = "[(0, 0), (1, Died(cause='hung')), (2, Died(cause='died of SIGKILL')), (3, 3)]\n"
    assert python("-c", script).stdout == expected


def as_python(function, x, n):
    return function(x, n)


def refuses(function, x, n):
    raise tw.StagingError("no")


def refuses_late(function, x, n):
    function(x, n)
    raise tw.StagingError("no")


def refuses_the_first_call(function, x, n):
    return (refuses if function.__globals__["state"]["scale"] == 2 else as_python)(function, x, n)


def is_wrong_after_a_refusal(function, x, n):
    return refuses_the_first_call(function, x, n) + 1


def is_slightly_off(function, x, n):
    return function(x, n) + 1e-6


def writes_a_copy(function, x, n):
    return function(x.copy(), n)


def counts_twice(function, x, n):
    function(x.copy(), n)
    return function(x, n)


def divides_by_zero(function, x, n):
    return function(x, n or 1)


def crashes(function, x, n):
    raise KeyError


class Faulty(NumPy):
    def __init__(self, behaviour):
        self.behaviour = behaviour

    def jit(self, function):
        return functools.wraps(function)(lambda *arguments: self.behaviour(function, *arguments))


@pytest.mark.parametrize(
    ("behaviour", "outcome", "kind"),
    [
        (as_python, RIGHT, ""),
        (refuses, REFUSED, "StagingError: no"),
        (refuses_the_first_call, REFUSED, "StagingError: no"),
        (refuses_late, WRONG, "a refusal changed the state"),
        (is_wrong_after_a_refusal, WRONG, "the result differs"),
        (is_slightly_off, WRONG, "the result differs"),
        (writes_a_copy, WRONG, "an argument differs"),
        (counts_twice, WRONG, "the outside state differs"),
        (divides_by_zero, WRONG, "did not raise ZeroDivisionError"),
        (crashes, WRONG, "raised KeyError"),
    ],
)
def test_verdicts(behaviour, outcome, kind):
    assert judge(PROGRAM, Faulty(behaviour))[:2] == (outcome, kind)


def test_a_script_that_fails_in_python_is_invalid():
    assert judge("call(missing)").outcome == INVALID


def test_python_agrees_with_itself():
    """A program that depended on an earlier run, or on an address, would be wrong here."""
    assert {judge(Program(seed).text, NumPy()).outcome for seed in range(100)} == {RIGHT}


def test_shrinking_keeps_only_the_cause():
    def fails(text):
        return judge(text, Faulty(divides_by_zero)).kind == "did not raise ZeroDivisionError"

    small = shrink(PROGRAM, fails, seconds=60)
    assert "1 // n" in small and "state" not in small and small.count("call(") == 1
