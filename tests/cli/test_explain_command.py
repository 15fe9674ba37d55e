"""`tilewright explain`, in a process of its own."""

import os
import signal
import subprocess
import sys

import pytest

KERNELS = """
import signal, sys
assert "numpy" not in sys.modules
sys.modules["torch"] = None  # it would only slow the test down
import numpy as np
import tilewright as tw

def double(x):
    return x * 2  # [bold red]</pre> \x1b[2J

double.__name__ = "[link=a]double\x1b[5m"
double = tw.jit(double)
assert (double(np.ones(4, np.float32)) == 2).all()
"""


@pytest.fixture
def explain(tmp_path):
    def explain(script, *words, **variables):
        (tmp_path / "main.py").write_text(KERNELS + script)
        done = subprocess.run(
            [sys.executable, "-m", "tilewright", "explain", *words],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(tmp_path)} | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not list(tmp_path.glob("tilewright-*"))
        return done.returncode, done.stdout, done.stderr

    return explain


def test_it_runs_the_program_and_then_explains_each_compilation(explain):
    script = "double(np.ones(4))\ndouble(np.ones(4))\nprint(sys.argv[1:])"
    status, out, _ = explain(script, "--ir", "--source", "-m", "main", "--ir")
    assert status == 0 and out.startswith("['--ir']\n")
    assert out.count("(x: float") == 2 and out.count("compiled again: `x` is float64, not float32") == 1
    assert "static void kernel0(" in out and "= multiply %" in out
    assert out.endswith("2 kernels from 2 compilations, 1 of them of a function that was compiled before\n")


def test_another_target_needs_no_gpu_and_markup_stays_text(explain):
    status, out, _ = explain(
        "", "--target", "cuda:sm_90", "--source", "main.py", FORCE_COLOR="1", TERM="xterm"
    )
    assert status == 0 and "1 kernel for cuda:sm_90" in out and "TW_KERNEL" in out
    assert "\x1b[1m[link=a]double\\x1b[5m\x1b[0m" in out and "[bold red]</pre> \\x1b[2J" in out
    assert "\x1b[2J" not in out and "\x1b[5m" not in out


@pytest.mark.parametrize(
    ("script", "expected", "words"),
    [
        ("1 / 0", 1, "failed with exit status 1"),
        (
            "signal.signal(2, signal.default_int_handler); signal.raise_signal(2)",
            -signal.SIGINT,
            "(Interrupt)",
        ),
        ("signal.raise_signal(signal.SIGUSR1)", 128 + signal.SIGUSR1, "ended by a signal"),
    ],
)
def test_a_program_that_fails_gets_its_report_and_its_own_status(explain, script, expected, words):
    status, out, _ = explain(script, "main.py")
    assert status == expected and "1 kernel for cpu" in out and words in out


def test_the_program_gets_the_signal_handlers_that_python_would_give_it(explain):
    script = (
        "print([signal.getsignal(n) for n in (1, 2, 14, 15)], signal.pthread_sigmask(signal.SIG_BLOCK, []))"
    )
    inherited = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        expected = subprocess.check_output([sys.executable, "-c", f"import signal; {script}"], text=True)
        assert explain(script, "--target", "cpu", "main.py")[1].startswith(expected)
    finally:
        signal.signal(signal.SIGHUP, inherited)


def test_a_wrong_target_is_refused_before_the_program_runs(explain):
    status, out, err = explain("print('ran')", "--target", "cuda:sm_60", "main.py")
    assert (status, out) == (1, "") and "sm_60 is too old" in err and "Traceback" not in err


def test_staging_for_another_target_leaves_no_sign(explain):
    script = "seen = []\ntw.jit(lambda x: print('staged') or seen.append(1) or -x)(np.ones(4))\nprint(seen)"
    status, out, _ = explain(script, "--target", "cuda:sm_90", "main.py")
    assert status == 0 and out.startswith("staged\n[1]\n")
