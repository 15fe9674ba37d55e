"""`pytest --tilewright`. Every pytest run in the environment loads this, so it imports nothing heavy."""

from __future__ import annotations

import pytest

from tilewright.ascend._install import install, kernel_device
from tilewright.errors import Error


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tilewright").addoption(
        "--tilewright",
        action="store_true",
        help="use Tilewright's pypto, asc, torch_npu and torchair, and its npu device",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.tilewright:
        try:
            install(kernel_device())
        except Error as error:
            raise pytest.UsageError(str(error)) from None
