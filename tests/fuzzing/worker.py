"""The process that runs cases, so that a crash or a hang is a failure like any other."""

import collections
import faulthandler
import gc
import itertools
import json
import os
import resource
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from fuzzing.cases import Unsettled
from tilewright.backends.c_compiler import find_compiler

# Compiling is most of a run's cost, and these halve it. Guard pages and ASan cover the three checks.
SANITIZERS = (
    "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize=null,pointer-overflow,object-size "
    "-Og --param=asan-instrumentation-with-call-threshold=0 --param=ggc-min-heapsize=1000000"
)
HANG_SECONDS = 300
# Kernels are never unloaded.
REQUESTS_PER_PROCESS = 1000
PASSED, UNSETTLED = "passed", "unsettled"


def _sanitizer_environment(compiler):
    def library(name):
        found = subprocess.run([*compiler, f"-print-file-name={name}"], capture_output=True, text=True)
        return found.stdout.strip()

    return {
        # PyTorch throws C++ exceptions, which the sanitizer can intercept only if their library is there.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        # Python would pay for a backtrace of each of its own allocations.
        "ASAN_OPTIONS": "detect_leaks=0:abort_on_error=1:allocator_may_return_null=1:symbolize=0:"
        "malloc_context_size=0:quarantine_size_mb=8",
    }


class Worker:
    """`flags` go to the C compiler. PyTorch takes seconds to load at each restart, and few cases need it."""

    def __init__(self, flags="", *, sanitized=False, with_torch=False):
        self._hidden = [] if with_torch else ["torch"]
        self._folder = tempfile.TemporaryDirectory(prefix="tilewright-fuzz-")
        self._log, self._process = Path(self._folder.name, "log"), None
        self._requests = itertools.count()
        # For each pass and each kind of op, the runs that had it.
        self.reached = collections.Counter()
        # GCC's sanitizers come as libraries that a Python process can load.
        compiler = ["gcc"] if sanitized else find_compiler()
        self._environment = os.environ | {
            "CC": f"{shlex.join(compiler)} {SANITIZERS * sanitized} {flags}",
            "OMP_NUM_THREADS": "3",
            "OMP_WAIT_POLICY": "passive",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TILEWRIGHT_CACHE_DIR": self._folder.name,
            **(_sanitizer_environment(compiler) if sanitized else {}),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()
        self._folder.cleanup()

    def run(self, text, way):
        """`PASSED`, `UNSETTLED`, or what went wrong."""
        if next(self._requests) % REQUESTS_PER_PROCESS == 0:
            self._stop()
        if self._process is None:
            with self._log.open("w") as log:
                command = [sys.executable, "-m", __name__, self._folder.name, *self._hidden]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                self._process = subprocess.Popen(command, env=self._environment, text=True, **pipes)
        print(json.dumps([text, way]), file=self._process.stdin, flush=True)
        has_answered = select.select([self._process.stdout], [], [], HANG_SECONDS)[0]
        if has_answered and (answer := self._process.stdout.readline()):
            verdict, reached = json.loads(answer)
            self.reached.update(reached)
            return verdict
        status = self._process.wait() if has_answered else None
        self._stop()
        ending = (
            "hung" if status is None else f"died of {signal.Signals(-status).name if status < 0 else status}"
        )
        return f"{self._log.read_text(errors='replace')[:4000]}\nThe process {ending}"

    def _stop(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _serve(folder, hidden):
    sys.modules.update(dict.fromkeys(hidden))
    import tilewright.language  # noqa: F401
    from fuzzing.comparison import compare

    for name in hidden:
        del sys.modules[name]
    # tvm-ffi's own handler takes seconds to print a backtrace.
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.pop("LD_PRELOAD", None)  # the compiler has no need of it
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.freeze()  # or each collection would look through the modules
    for request in sys.stdin:
        reached = []
        try:
            reached = sorted(compare(*json.loads(request), folder))
            answer = PASSED
        except Unsettled:
            answer = UNSETTLED
        except BaseException:  # pytest's failures are no `Exception`
            answer = traceback.format_exc(limit=-8)
        print(json.dumps([answer, reached]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), sys.argv[2:])
