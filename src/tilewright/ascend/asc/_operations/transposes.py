"""Instructions that change a layout."""

from __future__ import annotations

from typing import Any

from tilewright.ascend.asc import _parameters
from tilewright.ascend.asc._enums import TransposeType, member
from tilewright.ascend.asc._errors import WrongValue
from tilewright.ascend.asc._hardware.access import (
    MemorySpan,
    instruction,
    load,
    overwrite,
    run,
    scratch_span,
    store,
)
from tilewright.ascend.asc._hardware.cells import Cells, scratch
from tilewright.ascend.asc._hardware.core import BLOCK, SCRATCH_BYTES, UB, core
from tilewright.ascend.asc._hardware.windows import Window
from tilewright.ascend.asc._operations.lanes import lint_dtype, repeat_count, same_dtype, stride
from tilewright.ascend.asc._values.scalars import integer, is_number, is_true
from tilewright.ascend.asc._values.tensors import LocalTensor, in_ub
from tilewright.ir import dtypes, maps, ops
from tilewright.ir.cores import Overlap
from tilewright.ir.index import Expr, as_expr
from tilewright.ir.maps import IndexMap
from tilewright.staging.conditions import bit_of, equal, iterations
from tilewright.staging.integers import bounded

_SIDE = 16


def transpose(dst: Any, src: Any, shared_tmp_buffer: Any = None, params: Any = None) -> None:
    target, source, builder = in_ub(dst, "dst"), in_ub(src, "src"), core().trace.builder
    dtype = same_dtype("transpose", target, source)
    params = _parameters.expected(
        _parameters.TransposeParamsExt, params or _parameters.TransposeParamsExt(), "`params`"
    )
    kind = member(TransposeType, params.transpose_type).name
    is_square = "NCHW" not in kind
    if is_square:
        lint_dtype("transpose", dtype, (dtypes.float16, dtypes.int16, dtypes.uint16))
        batch, rows, columns = map(as_expr, (1, _SIDE, _SIDE))
    else:
        batch, channels, height, width = (
            stride(getattr(params, f"{axis}_size"), f"{axis}_size") for axis in "nchw"
        )
        area = bounded(height * width, 0, SCRATCH_BYTES + 1)
        rows, columns = (channels, area) if kind.endswith("NHWC") else (area, channels)
    size, shape = bounded(batch * bounded(rows * columns, 0, SCRATCH_BYTES + 1)), (batch, columns, rows)
    plane, column, row = maps.coordinates(shape)
    spans = [
        MemorySpan(name, window, size * dtype.itemsize) for name, window in (("dst", target), ("src", source))
    ]
    with instruction(
        "transpose", "V", spans, size > 0, overlap=Overlap.FREELY if is_square else Overlap.NEVER
    ):
        value = load(source, shape, (plane * rows + row) * columns + column)
        if is_square:  # it may be in place
            copy = ops.overlay(scratch("square", dtypes.uint32, 2 * _SIDE**2), dtype)
            places = IndexMap(shape, (column * _SIDE + row,))
            builder.add(ops.Store(copy, places, value))
            value = builder.add(ops.Load(copy, places))
        store(target, shape, (plane * columns + column) * rows + row, value)
    if shared_tmp_buffer is not None and not is_square:
        overwrite(
            "transpose", scratch_span("shared_tmp_buffer", in_ub(shared_tmp_buffer, "shared_tmp_buffer"))
        )


def _blocks(given: Any, name: str) -> list[Window]:
    """Sixteen blocks, given as tensors, as addresses, or as a tensor of addresses."""
    if isinstance(given, LocalTensor):
        given = [given.get_value(number) for number in range(_SIDE)]
    if len(given := list(given)) != _SIDE:
        raise WrongValue(f"`{name}` must name {_SIDE} blocks, not {len(given)}")
    anywhere = Window(dtypes.uint16, (UB,), stop=as_expr(SCRATCH_BYTES))
    return [anywhere.but(address=integer(x, "an address")) if is_number(x) else in_ub(x, name) for x in given]


def trans_data_to_5hd(dst_or_list: Any, src_or_list: Any, params: Any) -> None:
    name, builder = "trans_data_to_5hd", core().trace.builder
    _parameters.expected(_parameters.TransDataTo5HDParams, params, "`params`")
    sides = {"dst": _blocks(dst_or_list, "dst_or_list"), "src": _blocks(src_or_list, "src_or_list")}
    dtype = dtypes.UNSIGNED_OF_SIZE[sides["src"][0].element.itemsize]
    times = repeat_count(params.repeat_times)
    steps = {
        side: stride(getattr(params, f"{side}_rep_stride"), f"{side}_rep_stride") * BLOCK for side in sides
    }
    # A lone repeat is moved by one stride.
    skipped = bit_of(equal(times, 1))
    starts = {side: Cells(side, _SIDE, SCRATCH_BYTES) for side in sides}
    spans = []
    for side, windows in sides.items():
        for at, window in enumerate(windows):
            window = window.but(address=window.address + skipped * steps[side])
            spans.append(MemorySpan(side, window, (times - 1) * steps[side] + BLOCK))
            starts[side][at] = window.address
    # Bytes go in halves of blocks, and two blocks of words make a column.
    each = min(BLOCK // dtype.itemsize, _SIDE)
    halves = {
        side: bit_of(is_true(getattr(params, f"{side}_high_half"))) * (_SIDE if dtype.itemsize == 1 else 0)
        for side in sides
    }
    matrix = ops.overlay(scratch("matrix", dtypes.uint32, _SIDE**2), dtype)

    def block(side: str, number: Expr, repeat: Expr) -> Window:
        return Window(dtype, (UB,), address=starts[side][number] + repeat * steps[side])

    shape, lane = run(each)
    with instruction(name, "V", spans, times > 0), iterations(times) as repeat:
        with iterations(_SIDE) as number:
            value = load(block("src", number, repeat), shape, halves["src"] + lane)
            builder.add(ops.Store(matrix, IndexMap(shape, (lane * _SIDE + number,)), value))
        with iterations(_SIDE) as number:
            target = block("dst", number, repeat)
            column = builder.add(ops.Load(matrix, IndexMap(shape, (number * each + lane,))))
            store(target, shape, halves["dst"] + lane, column)


def set_aipp_functions(src0: Any, input_format: Any, config: Any) -> None:
    """It configures the loading of images, which no supported instruction does."""
    _parameters.expected(_parameters.AippParams, config, "`config`")
