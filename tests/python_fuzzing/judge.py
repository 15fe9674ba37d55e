"""Runs a program's text under CPython and under `tw.jit`, and says whether the two agree.

A program is a script. It is given `tw`, and `call(function, *arguments)`, which records what a call did.
"""

import contextlib
import functools
import itertools
import linecache
import logging
import os
import random
import signal
import sys
import tempfile
import types
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilewright as tw
from python_fuzzing.snapshots import OWN_MODULES, difference, snapshot

RIGHT, REFUSED, WRONG = "right", "refused", "wrong"
# The script itself fails under CPython, outside its calls.
INVALID = "invalid"
ENVIRONMENT = "FUZZED_SETTING"
# Shrinking can make a loop endless.
MAX_PYTHON_SECONDS = 1
_USER_MODULE = Path(__file__).with_name("user_module.py")
_numbers = itertools.count()


class Verdict(NamedTuple):
    outcome: str
    # The sort of fault, or the refusal's message.
    kind: str = ""
    detail: str = ""


class Call(NamedTuple):
    """Snapshots around one call. `before` and `after` hold the arguments and the outside state."""

    before: object
    after: object
    result: object
    error: Exception | None


class _Endless(BaseException):
    pass


class NumPy:
    """Takes the place of `tw` when CPython runs a program."""

    Const = tw.Const

    def jit(self, function):
        return function

    def __getattr__(self, name):
        return getattr(np, name)


def judge(text, language=tw):
    with tempfile.NamedTemporaryFile("w", prefix=f"program_{next(_numbers)}_", suffix=".py") as file:
        print(text, file=file, flush=True)
        try:
            with warnings.catch_warnings(action="ignore"):
                return _judge(compile(text, file.name, "exec"), language)
        except (SyntaxError, _Endless) as error:
            return Verdict(INVALID, type(error).__name__, str(error))
        finally:
            linecache.cache.pop(file.name, None)


def _judge(code, language):
    wanted, error = _run_in_python(code)
    if error:
        return Verdict(INVALID, type(error).__name__, str(error))
    calls, error = _run(code, language)
    verdict, skipped = Verdict(RIGHT), set()
    for number, got in enumerate(calls):
        if number >= len(wanted):
            return verdict
        found = _compare(got, wanted[number])
        if found.outcome == WRONG:
            return found._replace(detail=f"call {number + 1}: {found.detail}")
        if found.outcome == REFUSED:
            verdict = verdict if skipped else found
            if difference(got.after, got.before):
                return verdict  # outputs are partly written, so the two runs have parted
            # A refused call did nothing, and the later ones are held to that.
            skipped.add(number)
            wanted, failed_too = _run_in_python(code, skipped)
            error = None if failed_too else error
    if isinstance(error, tw.Error) and not calls:
        return _refusal(error)
    if error:
        return Verdict(WRONG, f"the script raised {type(error).__name__}", str(error))
    return verdict


def _compare(got, want):
    changed = difference(got.after, want.after)
    if isinstance(got.error, tw.Error):
        if want.error and not changed:
            return Verdict(RIGHT)
        # An error that is found while the kernel runs may leave its outputs partly written.
        partly = isinstance(got.error, tw.ShapeError)
        if left := difference(got.after, got.before, elements=not partly):
            return Verdict(WRONG, "a refusal changed the state", f"{left}, after: {got.error.message}")
        return _refusal(got.error)
    if got.error and type(got.error).__name__ != type(want.error).__name__:
        return Verdict(WRONG, f"raised {type(got.error).__name__}", str(got.error))
    if want.error and not got.error:
        return Verdict(WRONG, f"did not raise {type(want.error).__name__}", str(want.error))
    if differs := difference(got.result, want.result, "the result"):
        return Verdict(WRONG, "the result differs", differs)
    if changed:
        part = "an argument" if changed.startswith(".arguments") else "the outside state"
        return Verdict(WRONG, f"{part} differs", changed)
    return Verdict(RIGHT)


def _refusal(error):
    return Verdict(REFUSED, f"{type(error).__name__}: {error.message}", str(error))


def _run_in_python(code, skipped=()):
    def stop(*_):
        raise _Endless

    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_PYTHON_SECONDS)
    try:
        return _run(code, NumPy(), skipped, can_refuse=False)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _run(code, language, skipped=(), *, can_refuse=True):
    """The calls that the script made, and the exception that ended it, if one did."""
    calls = []

    def call(function, /, *arguments, **keywords):
        def state():
            reached = types.SimpleNamespace(arguments=(arguments, keywords), function=function)
            return snapshot(_with_process_state(reached, program, other))

        # Only a refusal is compared with the state before it.
        before, result, error = state() if can_refuse else None, None, None
        try:
            if len(calls) not in skipped:
                result = function(*arguments, **keywords)
        except Exception as raised:
            error = raised
        calls.append(Call(before, state(), snapshot(result, aliases=False), error))

    with _fresh_modules(code.co_filename) as (program, other):
        vars(program).update(tw=language, call=call)
        try:
            exec(code, vars(program))
        except Exception as error:
            return calls, error
    return calls, None


def _with_process_state(reached, program, other):
    vars(reached).update(
        {name: value for name, value in vars(program).items() if name not in ("tw", "call")},
        user_module=other,
        environment=os.environ.get(ENVIRONMENT),
        random_state=hash(random.getstate()[1]),
        numpy_random_state=np.random.get_state()[2],
    )
    return reached


@functools.cache
def _user_module_code():
    return compile(_USER_MODULE.read_text(), str(_USER_MODULE), "exec")


@contextlib.contextmanager
def _fresh_modules(path):
    program, other = modules = [types.ModuleType(name) for name in OWN_MODULES]
    program.__file__, other.__file__ = path, str(_USER_MODULE)
    exec(_user_module_code(), vars(other))
    sys.modules.update(zip(OWN_MODULES, modules, strict=True))
    random.seed(0)
    np.random.seed(0)
    logging.getLogger("program").setLevel(logging.NOTSET)
    try:
        yield modules
    finally:
        os.environ.pop(ENVIRONMENT, None)
        for name in OWN_MODULES:
            del sys.modules[name]


def runnable(text, verdict):
    """The program as a file that judges itself."""
    comments = "".join(f"# {line}\n" for line in "\n".join(verdict).strip().splitlines())
    start = "from python_fuzzing.judge import replay\n\n    raise SystemExit(replay(__file__))"
    return f'{comments}if __name__ == "__main__":\n    {start}\n\n{text}'


def replay(path):
    verdict = judge(Path(path).read_text())
    print(*verdict, sep="\n")
    return verdict.outcome in (WRONG, INVALID)
