"""`make test` loads this file too, so it imports Triton only once a test runs."""

import re

import pytest

# The text of each kernel that has run without a fault.
KERNELS = set()


@pytest.fixture
def run():
    from calibration import launching

    def run(kernel, architecture, grid, *arguments, **settings):
        compiled = launching.compile_kernel(kernel, architecture, arguments, settings)
        launching.launch(compiled, grid, arguments, seed=len(KERNELS))
        KERNELS.add(text := compiled.asm["ptx"])
        return text

    return run


def pytest_terminal_summary(terminalreporter):
    instruction = r"(?m)(?:^|[;{])\s*(?:@!?%?\w+\s+)?([a-z][\w.:]*[\w])(?=[\s;])"
    names = {name for text in KERNELS for name in re.findall(instruction, re.sub("//.*", "", text))}
    if KERNELS:
        terminalreporter.write_line(
            f"{len(KERNELS)} of Triton's kernels ran, with {len(names)} distinct instructions"
        )
