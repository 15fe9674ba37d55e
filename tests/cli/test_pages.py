"""The pages that `--html` writes, as headless Chromium shows them."""

import dataclasses
import html
import json
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import ROOT, asc_kernels

from tilewright import cli
from tilewright.cli.outputs import OutputFile
from tilewright.cli.pages.profile import page as profile_page
from tilewright.errors import Error
from tilewright.reporting.profile import FunctionProfile, PeakRates, Profile, SizeProfile, Usage
from tilewright.reporting.timeline import Timeline
from tilewright.runtime import timelines

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = (
    "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
)
HOSTILE = "</title><img src=x onerror=alert(1)>$a^$"
PROGRAM = f"""
import sys
sys.modules["torch"] = None  # it would only slow the test down
import numpy as np
import tilewright as tw

def grow(x):
    return tw.exp(x)  # </code><script>document.body.remove()</script>\x1b[2J

def kernel(x, out):
    for row in tw.grid(x.shape[0]):
        grown = grow(x[row])
        out[0] = tw.sqrt(grown)

kernel.__name__ = {HOSTILE!r}
tw.jit(kernel)(np.ones((4, 64), np.float32), np.ones((1, 64), np.float32))
"""


@pytest.fixture
def tilewright(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, program=PROGRAM):
        Path("main.py").write_text(program)
        command = [sys.executable, "-m", "tilewright", *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    return run


@pytest.fixture
def in_process(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tilewright", *words])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def browse(tmp_path):
    """What a page shows; see `inspector.html`. Each must stand alone, and keep the user's text as text."""
    if not CHROMIUM:
        pytest.skip("there is no chromium on PATH")

    def browse(name):
        address = f"{(ROOT / 'tests/support/inspector.html').as_uri()}#{(tmp_path / name).as_uri()}"
        flags = ["--headless", "--disable-gpu", "--allow-file-access-from-files", *OFFLINE.split()]
        flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
        dom = subprocess.run(
            [CHROMIUM, *flags, "--dump-dom", address], capture_output=True, text=True, timeout=120
        )
        body = re.search(r"<body>(\{.*\})</body>", dom.stdout, re.S)
        assert body, dom.stderr
        seen = json.loads(html.unescape(body[1]))
        assert not seen["requests"] and all(
            address.startswith(("#", "data:")) for address in seen["addresses"]
        )
        assert "img" not in seen["tags"] and seen["scripts"] == 1 and not seen["overflows"]
        assert all(chart["width"] > 300 for chart in seen["charts"])
        return seen

    return browse


def test_explain_links_source_and_generated_lines_even_if_the_program_fails(tilewright, browse):
    done = tilewright(
        "explain", "--html", "page.html", "main.py", program=PROGRAM + "import os; os.chdir('/'); exit(3)"
    )
    assert done.returncode == 3
    seen = browse("page.html")
    assert HOSTILE in seen["text"] and "<script>document.body.remove()</script>\\x1b[2J" in seen["text"]
    assert "failed with exit status 3" in seen["text"] and "in parallel" in seen["text"]

    links = seen["links"]
    made = "\n".join(links["out[0] = tw.sqrt(grown)"])
    assert "tw_sqrt" in made and "tw_exp" not in made
    assert any("tw_exp" in line for line in links["grown = grow(x[row])"])
    sources = next(sources for line, sources in links.items() if "tw_exp" in line)
    assert [source.split("  #")[0] for source in sources] == ["return tw.exp(x)", "grown = grow(x[row])"]


def test_check_shows_both_lines_of_a_race(tilewright, browse):
    done = tilewright("check", "--json", "--html", "page.html", "main.py")
    assert done.returncode == 1 and json.loads(done.stdout)["errors"] == 1
    seen = browse("page.html")
    assert HOSTILE in seen["text"] and "1 error and 0 warnings" in seen["text"]
    assert [line.strip() for line in seen["culprits"]] == ["out[0] = tw.sqrt(grown)"] * 2


def test_profile_has_a_roofline_and_the_code(browse, tmp_path):
    """From records, as measuring a machine's limits takes a while."""
    usage = Usage(4, 4, 2e-3, 2e-3, 8e6, 4e6, 5e-4, 1e-4, 2e-4, 1e-6)
    unbounded = dataclasses.replace(
        usage, flops=math.inf, flop_seconds=math.inf, unknowns=("the trip count",)
    )
    kernels = [
        FunctionProfile(
            name, "tw", "main.py", 1, "cpu", 1, 0.1, (), (SizeProfile("x: float32[8]", own, False),)
        )
        for name, own in (("_$a^$<img src=x>", usage), ("endless", unbounded))
    ]
    limits = PeakRates("cpu", HOSTILE, ((1 << 10, 8e10), (1 << 28, 2e10)), {"float32": 1e11}, {}, 1e-6)
    with timelines.collecting() as found:
        x, y, z = np.ones((3, 2 * 60 * 64), np.float16)
        lowered = asc_kernels.add.lower(x, y, z, 60, 64, core_num=2)
        asc_kernels.add[2](x, y, z, 60, 64)
    profile = Profile(tuple(kernels), (limits,), 0, timelines=(*found, Timeline("idle", (), ("It failed.",))))
    (tmp_path / "page.html").write_text(profile_page("main.py", "", profile, [lowered._explanation()]))

    seen = browse("page.html")
    times, roofline, timeline, close_up = (set(chart["labels"]) for chart in seen["charts"])
    assert {"_$a^$<img src=x>", "endless", "25%", "5%", "unknown"} <= times
    assert {
        "_$a^$<img src=x>",
        "memory: 20.0 GB/s",
        "cache: 80.0 GB/s",
    } <= roofline and "endless" not in roofline
    assert {"vector cores 0-1", "MTE2", "V", "MTE3"} <= timeline
    [waiting] = found[0].worst_stalls[0].longest.lines
    assert f"line {waiting.line}" in close_up and waiting.source in seen["text"]
    assert "not calibrated on hardware" in seen["text"] and "It failed." in seen["text"]
    assert any("tw_add" in line or " + " in line for line in seen["links"]["asc.add(c, a, b, tile)"])


def test_profile_writes_its_page_even_if_no_kernel_ran(tilewright):
    assert tilewright("profile", "--html", "page.html", "main.py", program="exit(3)").returncode == 3
    assert "no compiled function ran; the program failed" in Path("page.html").read_text()


def test_bench_draws_what_it_measured_and_so_does_the_readme_tool(in_process, browse, monkeypatch):
    monkeypatch.setattr("tilewright.cli.bench.timing.TURN_SECONDS", 1e-4)
    options = "--op rmsnorm --shape 3x256 --dtype bf16 --rounds 1 --no-compile --no-overheads --json"
    status, out = in_process("bench", *options.split(), "--html", "page.html")
    [result] = json.loads(out)["results"]
    seen = browse("page.html")
    assert status == 0 and f"{result['speedup']:.2f}x" in seen["text"]
    for chart, key in zip(seen["charts"], ("speedup", "share_of_copy"), strict=True):
        assert {"rmsnorm", "3x256", "bf16", f"{result[key]:.2f}"} <= set(chart["labels"])

    Path("results.json").write_text(out)
    monkeypatch.setattr(sys, "argv", ["bench_chart.py", "results.json", "speed.svg"])
    runpy.run_path(str(ROOT / "tools/bench_chart.py"), run_name="__main__")
    labels = [label.text for label in ElementTree.parse("speed.svg").findall(".//{*}text")]
    assert {"Speed over PyTorch eager", f"{result['speedup']:.2f}"} <= set(labels)


COMMANDS = ["explain", "profile", "check"]


@pytest.mark.parametrize("command", [*COMMANDS, "bench"])
def test_a_missing_extra_is_named_before_anything_runs(in_process, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delattr(os, "fork")
    message, out = in_process(command, "--html", "page.html", *["main.py"] * (command != "bench"))
    assert "`--html` needs matplotlib" in message and "[report]" in message
    assert not out and not os.listdir()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("absent/page.html", "there is no folder"),
        (".", "it is a folder"),
        ("other.py", "would overwrite a program"),
        ("./data", "would overwrite a program or its input"),
        ("x" * 300, "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_written_is_refused_before_the_program_runs(
    in_process, monkeypatch, command, file, reason
):
    for name in (names := ["data", "main.py", "other.py"]):
        Path(name).write_text("kept")
    monkeypatch.delattr(os, "fork")
    message, _ = in_process(command, "--html", file, "main.py", "data")
    assert "cannot write the page" in message and reason in message
    assert sorted(os.listdir()) == names and {Path(name).read_text() for name in names} == {"kept"}


def test_a_failed_write_leaves_the_old_page_and_a_link_stays_a_link(tmp_path, monkeypatch):
    (page := tmp_path / "page.html").write_text("old")
    (link := tmp_path / "link.html").symlink_to(page)
    output = OutputFile.checked(link, "the page")

    def fail(*paths):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(Error, match="No space left"):
        patch.setattr(os, "replace", fail)
        output.write("new")
    assert page.read_text() == "old" and len(os.listdir(tmp_path)) == 2
    output.write("new")
    assert page.read_text() == "new" and link.is_symlink()
