"""Runs a script or a module in this process, as `python` would."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import importlib.machinery
import io
import os
import pkgutil
import runpy
import signal
import sys
import types
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from tilewright.ascend import _demand
from tilewright.ascend._install import offer

# For a command that ends in `SCRIPT [ARGS]` or `-m MODULE [ARGS]`: its own options stop at the first of them.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
Words = Annotated[
    list[str], typer.Argument(metavar="SCRIPT [ARGS]", help="A script and its arguments, as for python.")
]
IsModule = Annotated[bool, typer.Option("-m", help="SCRIPT is the name of a module, as for python -m.")]


@dataclass(frozen=True)
class Script:
    # The script or module, then its arguments.
    words: list[str]
    is_module: bool
    # Where the kernels of the vendor's dialects run.
    device: str

    def run(self) -> int:
        """Returns the exit status, having reported any uncaught exception. It takes over `__main__`."""
        offer(self.device)
        atexit.register(_die_of_interrupt)  # before the script's own handlers, so that it runs after them
        main = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.modules["__main__"] = main
        try:
            return self._execute(vars(main))
        except SystemExit as ending:
            if ending.code is None or isinstance(ending.code, int):
                return ending.code or 0
            print(ending.code, file=sys.stderr)
            return 1
        except BaseException as error:
            uncaught = error
        # Outside the handler, or an exception in the hook would be chained to this one.
        return _report(uncaught)

    def _execute(self, namespace: dict[str, Any]) -> int:
        target, *arguments = self.words
        sys.argv[:] = ["-m" if self.is_module else target, *arguments]
        # What `python -m` itself calls. `run_module` would take `__main__` away before exit handlers run.
        run_module_as_main = vars(runpy)["_run_module_as_main"]
        path = os.path.join(os.getcwd(), target)
        _demand.note_arguments(arguments)
        if self.is_module:
            _lead_import_path(os.getcwd())
            run_module_as_main(target)
        elif target == "-":
            _lead_import_path("")
            namespace.update(__file__="<stdin>", __cached__=None)
            _run_source(sys.stdin.buffer.read(), "<stdin>", namespace)
        elif pkgutil.get_importer(path) is not None:  # a directory or a zip file
            _lead_import_path(path, even_if_safe=True)
            run_module_as_main("__main__", alter_argv=False)
        else:
            try:
                with io.open_code(path) as file:
                    source = file.read()
            except OSError as error:
                reason = f"[Errno {error.errno}] {error.strerror}"
                print(f"tilewright: can't open file {path!r}: {reason}", file=sys.stderr)
                return 2
            _lead_import_path(os.path.dirname(os.path.realpath(path)))
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            namespace.update(__file__=path, __cached__=None, __loader__=loader)
            _run_source(source, path, namespace)
        return 0


def _run_source(source: bytes, path: str, namespace: dict[str, Any]) -> None:
    code = compile(source, path, "exec", dont_inherit=True)
    _demand.note_code(code)
    exec(code, namespace)


def _lead_import_path(directory: str, *, even_if_safe: bool = False) -> None:
    """Replaces the entry that Python put first for the `tilewright` command."""
    if not sys.flags.safe_path:
        sys.path[0] = directory
    elif even_if_safe:
        sys.path.insert(0, directory)


def _report(error: BaseException) -> int:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    _demand.explain_missing_device(error)
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, traceback
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)
    if isinstance(error, KeyboardInterrupt):
        global _interrupted
        _interrupted = True
        return 128 + signal.SIGINT
    return 1


_interrupted = False


def _die_of_interrupt() -> None:
    """A shell stops its loop only if the command dies of the signal, so Python does too."""
    if _interrupted:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
