"""A number that a program sets on its core, for later instructions to use."""

from __future__ import annotations

from tilewright.ascend.asc._hardware.cells import scratch
from tilewright.ascend.asc._hardware.core import core
from tilewright.ir import ops
from tilewright.ir.dtypes import DType


class Register:
    def __init__(self, name: str, dtype: DType, default: float, why_undefined: str) -> None:
        """Until it is set it holds `default`, on which the checker lets nothing rely."""
        self._name, self._dtype, self._default, self._why = name, dtype, default, why_undefined

    def read(self) -> ops.Value:
        return core().trace.builder.load(core().part(self._buffer))

    def write(self, value: ops.Value) -> None:
        core().trace.builder.store(core().part(self._buffer), value)

    def _buffer(self) -> ops.Buffer:
        builder, buffer = core().trace.builder, scratch(self._name, self._dtype)
        builder.store(buffer, builder.add(ops.Undefined(self._dtype, self._default, self._why)))
        return buffer
