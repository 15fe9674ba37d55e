"""Ctrl-C during a compilation leaves a usable process and cache, and nothing else."""

import itertools
import os
import shlex
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support.asc_harness import global_tensor
from support.pypto_kernels import Rows, jit

import tilewright as tw
from tilewright.ascend import asc, pypto
from tilewright.backends.c_compiler import find_compiler
from tilewright.staging.trace import is_staging

# Like a compiler's driver, it has a temporary file and a child. Only its first run is slow.
SLOW_COMPILER = """
    [ -e "$0.child" ] && exec "$@"
    mktemp
    sleep 600 &
    echo $! > "$0.new" && mv "$0.new" "$0.child"
    wait
"""


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_while_the_c_compiler_runs(tmp_path, monkeypatch):
    (script := tmp_path / "cc.sh").write_text(SLOW_COMPILER)
    (compiler := tmp_path / "cc").write_text(
        f'#!/bin/sh\nexec sh {script} {shlex.join(find_compiler())} "$@"'
    )
    compiler.chmod(0o700)
    (temporary := tmp_path / "tmp").mkdir()
    for name, value in {
        "CC": compiler,
        "TMPDIR": temporary,
        "TILEWRIGHT_CACHE_DIR": tmp_path / "cache",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("tempfile.tempdir", None)
    child, kernel, x = tmp_path / "cc.sh.child", tw.jit(lambda x: x.__iadd__(1)), np.ones(4)

    def interrupt():
        if eventually(child.exists):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            kernel(x)
    finally:
        signal.signal(signal.SIGINT, before)
    assert eventually(lambda: not is_running(int(child.read_text())))
    assert not os.listdir(temporary) and not os.listdir(tmp_path / "cache") and (x == 1).all()
    kernel(x)
    assert (x == 2).all() and len(os.listdir(tmp_path / "cache")) == 1


def in_tw():
    @tw.jit
    def kernel(x, out):
        for row in tw.grid(x.shape[0]):
            total = x[row]
            for _ in range(x.shape[0]):
                if total[0] > 0:
                    total = total + 1
            out[row] = total

    return kernel


def in_pypto():
    @jit
    def kernel(x: Rows, out: Rows):
        for row in pypto.loop(x.shape[0]):
            out[row : row + 1, :] = x[row : row + 1, :] + 2

    return lambda x, out: kernel(torch.from_numpy(x), torch.from_numpy(out))


def in_asc():
    @asc.jit
    def kernel(x, out, count):
        for at in range(count):
            global_tensor(out).set_value(at, global_tensor(x).get_value(at) + 2)

    return lambda x, out: kernel[1](x, out, x.size)


def interrupted_at(moment, function, *arguments):
    """Returns how many of Tilewright's functions it entered. A signal is handled at such a point too."""
    calls, package = itertools.count(), os.path.dirname(tw.__file__)

    def tracer(frame, event, argument):
        # Python drops what a generator raises while it is being discarded.
        if frame.f_code.co_filename.startswith(package) and frame.f_lasti <= 2 and next(calls) == moment:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return next(calls)


@pytest.mark.parametrize("define", [in_tw, in_pypto, in_asc])
def test_at_any_point_of_our_own_work(define):
    x, out = np.ones((2, 8), np.float32), np.zeros((2, 8), np.float32)
    define()(x, out)
    total = interrupted_at(None, define(), x, out)
    # Staging is short, but has the most state.
    for moment in np.geomspace(20, 0.9 * total, 10):
        kernel, out[...] = define(), 0
        with pytest.raises(KeyboardInterrupt):
            interrupted_at(int(moment), kernel, x, out)
        assert not is_staging() and not out.any()
        kernel(x, out)
        assert (out == 3).all()
