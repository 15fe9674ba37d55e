"""`torchair`: its back end for `torch.compile`, which runs the traced graph as it is."""

from __future__ import annotations

import typing as _typing

from tilewright.ascend import _unsupported
from tilewright.ascend.npu import compiling as _compiling
from tilewright.ascend.torchair.configs.compiler_config import CompilerConfig

__all__ = ["CompilerConfig", "get_npu_backend"]
__getattr__ = _unsupported.refuse_other_names("torchair", f"there are only {' and '.join(__all__)}")


def get_npu_backend(
    *, compiler_config: CompilerConfig | None = None, custom_decompositions: object = None
) -> _typing.Any:
    return _compiling.run_eagerly
