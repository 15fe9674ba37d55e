"""What NVRTC makes of a kernel, and a way to set the knobs."""

import re

from tilewright.backends.cuda import knobs, nvrtc, target


def compiled(kernel, *args, architecture=90):
    """The PTX, and the assembler's report."""
    source = kernel.lower(*args, target=f"cuda:sm_{architecture}").source
    assert "#include" not in source
    options = (*nvrtc.options_for(architecture), "--ptxas-options=-v")
    ptx, log = nvrtc.compile_source(source, options, "PTX")
    assert "warning" not in log
    return ptx.decode(), log


def accesses(ptx):
    return set(re.findall(r"(?:ld|st)\.(?:global|local)\S*", ptx))


def tune(monkeypatch, **settings):
    monkeypatch.setattr(target, "Knobs", lambda: knobs.Knobs(**settings))
