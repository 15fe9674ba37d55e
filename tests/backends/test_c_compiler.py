"""What `CC` may hold: a compiler, launchers before it, and flags after it."""

import os
import shlex
import shutil

import numpy as np
import pytest

import tilewright as tw
from tilewright.backends.c_compiler import shared_library

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs GCC")
SOURCE = "int one(void) { return 1; }"


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))

    def program(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o700)

    return program


@pytest.fixture
def last_command(program, tmp_path):
    """Like the real one, this `ccache` takes the compiler as its first argument."""
    program("ccache", f'echo "$@" > {shlex.quote(str(tmp_path / "log"))}; exec "$@"')
    return lambda: (tmp_path / "log").read_text().split()


def test_a_kernel_is_built_through_a_launcher(last_command, monkeypatch):
    monkeypatch.setenv("CC", "ccache gcc")
    assert tw.jit(lambda x: x + 1)(np.ones(2)).tolist() == [2, 2]
    assert last_command()[0] == "gcc"


@pytest.mark.parametrize("launchers", ["ccache", "nice -n 5 ccache", "env -u UNSET A=1 ccache"])
def test_flags_follow_the_compiler_and_those_of_cc_come_last(last_command, monkeypatch, launchers):
    monkeypatch.setenv("CC", f"{launchers} gcc -O1 -I cc")
    assert shared_library(SOURCE, ["-O2"], gcc_flags=["-fno-gcse"]).run().startswith(b"\x7fELF")
    assert last_command()[0] == "gcc" and "-O2 -fno-gcse -O1 -I cc" in " ".join(last_command())


def test_a_new_compiler_behind_the_launcher_builds_again(program, last_command, monkeypatch):
    monkeypatch.setenv("CC", "ccache vendor-compiler")
    program("vendor-compiler", 'exec gcc "$@"')
    before = shared_library(SOURCE, []).key
    program("vendor-compiler", 'exec gcc -g "$@"')
    assert shared_library(SOURCE, []).key != before


def test_a_missing_compiler_behind_the_launcher_is_named(last_command, monkeypatch):
    monkeypatch.setenv("CC", "ccache no-such-compiler")
    with pytest.raises(tw.ToolchainError, match="ccache no-such-compiler failed"):
        shared_library(SOURCE, []).run()
