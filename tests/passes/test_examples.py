"""Each pass on a small program, with the IR before and after it in `examples/`.

A file is named after its pass. It begins with Python that defines `program` and `ARGUMENTS`, and may give
`TARGET`, which has changes to the CPU's. `UPDATE_EXAMPLES=1` writes the rest.
"""

import dataclasses
import itertools
import os
import runpy
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.backends.cpu.schedule import TARGET_INFO
from tilewright.ir.printer import format_ir
from tilewright.ir.verifier import verify
from tilewright.language import calls
from tilewright.passes.pipeline import run_passes
from tilewright.runtime import lowered

EXAMPLES = {path.stem: path for path in sorted(Path(__file__).with_name("examples").glob("*.txt"))}
BEFORE, AFTER = "\n--- before\n", "\n--- after\n"
GPU = {"stops_at_checks": False, "host_reads_tensors": False}


def results_for(source, folder, monkeypatch):
    (path := folder / "example.py").write_text(source)
    names = runpy.run_path(
        path, {"np": np, "tw": tw, "empty": lambda *shape: np.zeros(shape, np.float32), "GPU": GPU}
    )
    # The tiles of a matmul follow from the number of cores.
    target = dataclasses.replace(TARGET_INFO, matmul_tile=lambda *_: (64, 64), busy_tiles=2, enough_tiles=4)
    target, results = dataclasses.replace(target, **names.get("TARGET", {})), []

    def record(body, assumptions, _):
        results.extend([("staged", None, body), *run_passes(body, assumptions, target)])
        return ()

    monkeypatch.setattr(lowered, "optimise", record)
    monkeypatch.setattr(calls, "MIN_OPS", 1)
    tw.jit(names["program"]).lower(*names["ARGUMENTS"])
    return results


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_pass_does_what_its_example_shows(name, tmp_path, monkeypatch):
    text = EXAMPLES[name].read_text()
    source = text.partition(BEFORE)[0]
    steps = itertools.pairwise(results_for(source, tmp_path, monkeypatch))
    [(before, stage, after)] = ((old, stage, new) for (_, _, old), (own, stage, new) in steps if own == name)
    verify(after, stage)
    assert format_ir(before) != format_ir(after)
    found = f"{source}{BEFORE}{format_ir(before)}{AFTER}{format_ir(after)}"
    if os.environ.get("UPDATE_EXAMPLES"):
        EXAMPLES[name].write_text(text := found)
    assert found == text


def test_every_pass_has_an_example(tmp_path, monkeypatch):
    program = "program, ARGUMENTS = lambda x: x @ x, [empty(4, 4)]\n"
    looped = (
        "def program(x):\n    for i in range(x.shape[0]):\n        x[i] = 1\nARGUMENTS = [empty(40, 4)]\n"
    )
    sources = (program, looped, f"{program}TARGET = GPU")
    names = {name for source in sources for name, _, _ in results_for(source, tmp_path, monkeypatch)}
    assert names - {"staged"} == EXAMPLES.keys()
