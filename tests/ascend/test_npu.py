"""Setting up the `npu` device changes a process for good, so its cases run in a pytest of their own."""

import subprocess
import sys
from pathlib import Path


def test_the_device():
    cases = Path(__file__).with_name("npu_cases.py")
    command = [sys.executable, "-m", "tilewright", "run", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run([*command, cases], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
