"""Whole kernels, and what the checker says when one of their synchronising calls is removed."""

import ast
import contextlib
import inspect
import linecache
import re

import numpy as np
import pytest
from support import asc_kernels
from support.asc_harness import errors, running
from support.findings import checking

import tilewright as tw

SYNCHRONISING = re.compile(r"\b(set_flag|wait_flag|cross_core_\w+|pipe_barrier|enque|deque|free_tensor)\(")


@pytest.mark.parametrize("way", ["native", "checked"])
@pytest.mark.parametrize("name", asc_kernels.TRIALS)
def test_a_correct_kernel(name, way):
    with running(way):
        result, expected = asc_kernels.TRIALS[name](getattr(asc_kernels, name))
    np.testing.assert_allclose(result, expected, 1e-5, 1e-5)


def test_a_correct_kernel_has_no_warning_either():
    with checking() as found:
        for name, trial in asc_kernels.TRIALS.items():
            trial(getattr(asc_kernels, name))
    assert [finding.message for finding in found] == []


def lines_of(name):
    return inspect.getsource(getattr(asc_kernels, name)).splitlines(keepends=True)


def without(name, removed):
    lines = lines_of(name)
    for number in removed:
        lines[number] = re.sub(r"\S.*", "pass", lines[number])
    file, namespace = f"<{name} without {removed}>", dict(vars(asc_kernels))
    linecache.cache[file] = (0, None, lines, file)
    exec(compile(ast.parse("".join(lines)), file, "exec"), namespace)
    return namespace[name]


def found_without(name, removed):
    with checking() as found, contextlib.suppress(tw.Error):
        asc_kernels.TRIALS[name](without(name, removed))
    return found


CALLS = [
    (name, number)
    for name in asc_kernels.TRIALS
    for number, line in enumerate(lines_of(name))
    if SYNCHRONISING.search(line)
]


@pytest.mark.parametrize(("name", "number"), CALLS)
def test_each_removal_is_an_error(name, number):
    assert errors(found_without(name, [number])), lines_of(name)[number]


@pytest.mark.parametrize(
    ("name", "calls", "race"),
    [
        ("gelu", "Event.MTE2_V", "pipe-race"),
        ("gelu", "Event.V_MTE2", "pipe-race"),
        ("gelu", "Event.V_MTE3", "pipe-race"),
        ("gelu", "Event.MTE3_V", "pipe-race"),
        ("add", r"sums\.(enque|deque)", "pipe-race"),
        ("layernorm", r"outputs\.(enque|deque)", "pipe-race"),
        ("matmul_leaky_relu", r"\.(enque|deque)", "pipe-race"),
        ("normalise", "cross_core", "core-race"),
    ],
)
def test_removing_both_ends_leaves_a_race(name, calls, race):
    """No count is off then, so only the order of the accesses shows it."""
    found = found_without(
        name, [number for number, line in enumerate(lines_of(name)) if re.search(calls, line)]
    )
    assert race in {finding.rule.name for finding in found}
    assert all(finding.related for finding in found if finding.rule.name == race)


def test_a_removal_that_does_not_matter_is_no_error():
    """The other queue's signal follows both loads, and orders the whole pipe."""
    removed = [
        number for number, line in enumerate(lines_of("add")) if re.search(r"left\.(enque|deque)", line)
    ]
    assert len(removed) == 2
    assert errors(found_without("add", removed)) == []
