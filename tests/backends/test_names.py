"""Names and texts from user code stay data: in C, in CUDA, in generated Python and on a command line."""

import ctypes
import enum
import re
import subprocess
import types

import numpy as np
import pytest
import torch
from support.asc_harness import global_tensor
from support.ptx.build import library_path
from support.pypto_kernels import Fixed, jit

import tilewright as tw
from tilewright.ascend import asc, pypto
from tilewright.backends.code import string_literal

# It would end a string, a comment, a line or a shell's word, or start a format, a trigraph or a field.
AWKWARD = "\"'*/ //\\\n#error MARK; $(MARK) `MARK` %s%n ??/ {0} {holder} ω\r\\"


def renamed(function):
    """Python takes any string as the name of a function or of its file."""
    function.__name__ = function.__qualname__ = AWKWARD
    function.__code__ = function.__code__.replace(co_name=AWKWARD, co_filename=f"/{AWKWARD}.py")
    return function


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Checks every compiler's command line and source, which the back ends must have been given."""
    library_path()  # so that the spy does not see the PTX executor being built
    seen, communicate = [], subprocess.Popen.communicate

    def spy(process, source=None, **options):
        seen.append((process.args, source.decode()))
        return communicate(process, source, **options)

    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(subprocess.Popen, "communicate", spy)
    yield
    assert seen
    for command, source in seen:
        assert isinstance(command, list) and not any("MARK" in str(word) for word in command)
        outside_strings = re.sub(r'"[^"\n]*"', "", source)
        assert not re.search(r"\bMARK\b|ω", outside_strings)


def test_in_tw(run_compiled, compilations, capfd):
    @renamed
    def kernel(int, ω, **named):
        tw.print(AWKWARD, int[0], sep=AWKWARD, end=AWKWARD)
        return named[AWKWARD] + named["tensors"][AWKWARD] * int + ω

    x = np.ones(2, np.int32)
    assert run_compiled(kernel, x, 2, **{AWKWARD: 4, "tensors": {AWKWARD: x}}).tolist() == [7, 7]
    ctypes.CDLL(None).fflush(None)
    assert run_compiled.name == "cuda" or capfd.readouterr().out == f"{AWKWARD}{AWKWARD}1{AWKWARD}"


def test_nvrtc_takes_them():
    kernel = tw.jit(renamed(lambda **named: tw.print(AWKWARD, named[AWKWARD][0])))
    lowered = kernel.lower(**{AWKWARD: np.ones(2)}, target="cuda:sm_90")
    assert lowered.compile().startswith(b"\x7fELF")


def test_in_the_message_of_a_check(compilations):
    @tw.jit
    def kernel(x):
        assert x[0] > 0, AWKWARD
        if x[1] > 0:
            raise ValueError(AWKWARD)

    for x in ([0, 0], [1, 1]):
        with pytest.raises(tw.Error, match=re.escape(AWKWARD)):
            kernel(np.array(x))


def test_in_pypto(compilations):
    @jit
    @renamed
    def kernel(double: Fixed, ω: Fixed, label):
        ω[:] = pypto.add(double, 1.0)

    @jit
    def looped(x: Fixed, out: Fixed):
        for row in pypto.loop(2, name=AWKWARD, idx_name=AWKWARD):
            pypto.set_semantic_label(AWKWARD)
            out[row : row + 1, :] = x[row : row + 1, :] + pypto.tensor([1, 8], pypto.DT_FP32, AWKWARD) * 0 + 1

    x, out = torch.ones(2, 8), torch.zeros(2, 8)
    kernel(x, out, AWKWARD)
    looped(out, x)
    assert x.unique().tolist() == [3]


def test_in_asc(compilations, capsys):
    text = AWKWARD.replace("%", "%%")

    @asc.jit
    @renamed
    def kernel(float, ω, label: asc.ConstExpr):
        asc.printf(text + "%s%d", label, ω)
        global_tensor(float).set_value(0, ω)

    kernel[1](out := np.zeros(8, np.int32), 5, AWKWARD)
    assert out[0] == 5 and capsys.readouterr().out == f"{AWKWARD}{AWKWARD}5"


@pytest.mark.parametrize("format", ["%n", "%*d", "%1$d", '%"', "%Lf"])
def test_a_format_that_c_would_misread_is_refused(format):
    @asc.jit
    def kernel(number):
        asc.printf(format, number)

    with pytest.raises(tw.Error, match="has no format"):
        kernel[1](5)


def test_every_byte_of_a_literal_is_plain():
    text = "".join(map(chr, range(1, 300)))
    literal = string_literal(text)
    assert re.fullmatch(r'"([ !#->@-\[\]-~]|\\[0-7]{3})*"', literal)
    assert literal[1:-1].encode().decode("unicode_escape").encode("latin1").decode() == text


def test_what_a_c_string_cannot_hold_prints_as_its_escape(both_ways, capsys):
    tw.jit(lambda x: tw.print("a\0b\udc80", x[0]))(np.arange(2))
    assert capsys.readouterr().out == "a\\x00b\\udc80 0\n"


def test_an_enum_of_strings_may_name_an_attribute(both_ways):
    field = enum.StrEnum("Field", ["scale"]).scale
    settings = types.SimpleNamespace(scale=2)
    kernel = tw.jit(lambda x: x * getattr(settings, field))
    assert kernel(np.ones(1)) == 2
    settings.scale = 3
    assert kernel(np.ones(1)) == 3


@pytest.mark.parametrize("name", ["_tw0", "_tw_rest", "_tw_options", "_tw_traced"])
def test_a_parameter_cannot_take_a_name_of_the_generated_python(name):
    with pytest.raises(tw.ArgumentError, match=f"cannot be named `{name}`"):
        tw.jit(eval(f"lambda {name}: {name} + 1"))


def test_a_cache_and_a_temporary_folder_with_awkward_names(monkeypatch, tmp_path):
    (folder := tmp_path / AWKWARD.replace("/", "")).mkdir()
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert tw.jit(lambda x: x + 1)(np.ones(1)) == 2
    assert [path.name for path in folder.iterdir()] == ["cache"] and len(list(folder.rglob("*.so"))) == 1
