"""What a kernel says, and `trap`."""

from __future__ import annotations

import re
from typing import Any

from tilewright.ascend.asc import _rules
from tilewright.ascend.asc._dtypes import DataType, KnownTypes
from tilewright.ascend.asc._errors import WrongType, WrongValue
from tilewright.ascend.asc._hardware.access import MemorySpan, instruction, load
from tilewright.ascend.asc._hardware.core import PIPES, core
from tilewright.ascend.asc._values.scalars import converted, dtype_of, integer, of_integer, run_time
from tilewright.ascend.asc._values.tensors import GlobalAddress, window_of
from tilewright.ir import ops
from tilewright.ir.index import NEVER
from tilewright.ir.numerics import printf_format
from tilewright.ir.ops import Value
from tilewright.staging.conditions import cases, is_multiple, iterations, when
from tilewright.staging.integers import bounded

_SPECIFIER = re.compile(r"(%[-+ #0]*\d{0,3}(?:\.\d{0,3})?)[hlz]{0,2}(.?)", re.S)


def _show(*parts: str | tuple[str, Value]) -> None:
    """Texts, and values with their formats."""
    texts, shown = [""], list[tuple[str, Value]]()
    for part in parts:
        if isinstance(part, str):
            texts[-1] += part
        else:
            texts.append("")
            shown.append(part)
    if core().launch.prints:
        formats, values = tuple(format for format, _ in shown), tuple(value for _, value in shown)
        core().trace.builder.add(ops.Print(tuple(texts), values, formats))


def _plain(value: Value) -> tuple[str, Value]:
    value = core().trace.builder.cast(value, value.dtype.compute)
    return printf_format(value.dtype), value


def _formatted(options: str, kind: str, value: Any) -> str | tuple[str, Value]:
    if kind == "s":
        if not isinstance(value, str):
            raise WrongType(f"`%s` takes a string, not {value!r}")
        return f"{options}s" % value
    if isinstance(value, GlobalAddress):
        value = of_integer(value._window.address, KnownTypes.uint64)
    if kind in "fFeEgG":
        return options + kind, converted(run_time(value), KnownTypes.float64)._read()
    if kind in "di":
        return f"{options}lld", converted(run_time(value), KnownTypes.int64)._read()
    if kind not in "uxXp":
        raise WrongValue(f"`printf` has no format `{options}{kind}`", "use %d, %i, %u, %x, %f, %p or %s")
    bits = converted(run_time(value), DataType(f"uint{max(8 * dtype_of(value).sizeof(), 32)}"))
    return "0x%llx" if kind == "p" else f"{options}ll{kind}", converted(bits, KnownTypes.uint64)._read()


def printf(desc: str, *params: Any) -> None:
    if not isinstance(desc, str):
        raise WrongType(f"`printf` takes a string first, not {desc!r}")
    pieces, waiting, parts = _SPECIFIER.split(desc), list(params), list[Any]()
    wanted = sum(kind not in "%" for kind in pieces[2::3])
    if wanted != len(params):
        raise WrongValue(f"the format of `printf` takes {wanted} values, and {len(params)} are given")
    for text, options, kind in zip(pieces[::3], [*pieces[1::3], ""], [*pieces[2::3], ""], strict=True):
        # An f-string has a placeholder for each run-time number in it.
        parts += [
            x if isinstance(x, str) else _plain(x[0]._read()) for x in core().trace.placeholders.split(text)
        ]
        parts.append(options[:1] if kind in "%" else _formatted(options, kind, waiting.pop(0)))
    _show(*parts)


def dump_tensor(tensor: Any, desc: Any, dump_size: Any, shape_info: Any = None) -> None:
    window, count = window_of(tensor, "`tensor`"), bounded(integer(dump_size, "`dump_size`"), 0, 2**31)
    if not core().launch.prints:
        return
    place = "GM" if window.is_global else window.memories[0].label
    label = ("%lld", converted(desc, KnownTypes.int64)._read())
    _show("DumpTensor: desc=", label, f", data_type={window.dtype}, position={place}\n[")
    width = bounded(shape_info._sizes[-1]._content, 1) if shape_info and shape_info._sizes else count + 1
    span = MemorySpan("tensor", window, count * window.element.itemsize, 1)
    with instruction("dump_tensor", "S", [span], count > 0, follows=PIPES):
        for view in window.each_view():
            with iterations(count) as number:
                with when(number > 0):
                    for ends_row in cases(is_multiple(number, width)):
                        _show(",\n " if ends_row else ", ")
                _show(_plain(load(window, (), number, view)))
    _show("]\n")


def trap() -> None:
    core().require(NEVER, _rules.TRAP, "the kernel has called `trap`")
