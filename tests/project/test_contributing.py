"""The changes that CONTRIBUTING.md shows apply to today's source, and do what it says."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT

import tilewright

PAGE = (ROOT / "CONTRIBUTING.md").read_text()


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.S))


def test_an_op_a_pass_and_a_back_end(tmp_path):
    package = shutil.copytree(Path(tilewright.__file__).parent, tmp_path / "tilewright")
    for change in re.split(r"^--- ", blocks("diff"), flags=re.M)[1:]:
        name, *lines = change.splitlines()
        old, new = ("".join(f"{line[1:]}\n" for line in lines if line[0] != mark) for mark in "+-")
        text = (package / name).read_text() if old else ""
        assert text.count(old) == 1, f"{name} no longer has exactly one {old!r}"
        (package / name).write_text(text.replace(old, new))
    (tmp_path / "page.py").write_text(blocks("python"))
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True, timeout=600)


def test_the_make_targets_are_those_of_the_makefile():
    declared = " ".join(re.findall(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.M)).split()
    assert set(re.findall(r"`make ([\w-]+)`", PAGE)) - {"portability-clang-sse2"} == set(declared) - {"clean"}
