"""Setting up the `npu` device changes a process for good, so its cases run in one pytest of their own.

Each function of `npu_cases.py` is a test here, which reports what happened to it there.
"""

import ast
import fcntl
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.commands import RUN

CASES = Path(__file__).with_name("npu_cases.py")
FUNCTIONS = [node.name for node in ast.parse(CASES.read_text()).body if isinstance(node, ast.FunctionDef)]
NAMES = [name.removeprefix("test_") for name in FUNCTIONS if name.startswith("test_")]


@pytest.fixture(scope="module")
def report(request, tmp_path_factory):
    """The JUnit report and the output of the selected cases. The workers of xdist share one run."""
    folder = tmp_path_factory.getbasetemp()
    path = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "npu_cases.xml"
    names = [item.callspec.params["name"] for item in request.session.items if item.path == request.path]
    command = [sys.executable, *RUN, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={path}"]
    command += [f"{CASES}::test_{name}" for name in names]
    with path.with_suffix(".log").open("a+") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not os.fstat(log.fileno()).st_size:
            status = subprocess.run(command, stdout=log, stderr=log, timeout=600).returncode
            print(f"exit status {status}", file=log)
        log.seek(0)
        output = log.read()
    assert output.endswith(("exit status 0\n", "exit status 1\n")) and path.exists(), output
    return ElementTree.parse(path), output


@pytest.mark.parametrize("name", NAMES)
def test_npu(name, report):
    tree, output = report
    runs = [run for run in tree.iter("testcase") if run.get("name").partition("[")[0] == f"test_{name}"]
    assert runs, output
    # A run that has passed has no children.
    if problems := [f"{run.get('name')}: {item.tag}\n{item.text}" for run in runs for item in run]:
        pytest.fail("\n\n".join(problems), pytrace=False)
