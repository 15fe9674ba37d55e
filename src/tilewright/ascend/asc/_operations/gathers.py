"""Instructions whose addresses come from a tensor of byte offsets."""

from __future__ import annotations

from typing import Any

from tilewright.ascend.asc import _parameters, _rules
from tilewright.ascend.asc._errors import WrongType
from tilewright.ascend.asc._hardware.access import (
    MemorySpan,
    check_span,
    instruction,
    overwrite,
    scratch_span,
)
from tilewright.ascend.asc._hardware.cells import scratch
from tilewright.ascend.asc._hardware.core import BLOCK, core
from tilewright.ascend.asc._hardware.windows import Window
from tilewright.ascend.asc._operations.lanes import (
    Lanes,
    Operand,
    Repeat,
    bind_tail,
    gathered,
    lanes_of,
    lint_dtype,
    masked,
    only_where,
    reduced,
    repeat_count,
    repeats,
    same_dtype,
    stride,
    width_of,
)
from tilewright.ascend.asc._operations.lanes import scatter as scatter_values
from tilewright.ascend.asc._values.scalars import integer, is_true
from tilewright.ascend.asc._values.tensors import in_ub
from tilewright.ir import dtypes, maps
from tilewright.ir.cores import Overlap
from tilewright.ir.ops import Value
from tilewright.language.values import tensor_of
from tilewright.staging.conditions import all_of, cases, choice, iterations
from tilewright.staging.integers import Integer, iota, read_integer

_BLOCKS = 8


def _offsets(tensor: Any, name: str) -> Window:
    window = in_ub(tensor, name)
    if window.dtype not in (dtypes.uint32, dtypes.int32):
        raise WrongType(f"`{name}` must be a tensor of uint32, not of {window.dtype}")
    return window.but(dtype=dtypes.uint32)


def _places(
    name: str, repeat: Repeat, window: Window, offsets: Value, unit: int, further: Integer = 0
) -> Value:
    """The elements at those byte offsets from `window` and then `further` elements. Each has `unit` bytes."""
    here, builder, size = core(), core().trace.builder, window.element.itemsize
    on, places = repeat.lanes.on(repeat.shape, repeat.lane), tensor_of(offsets).astype(dtypes.int64)
    used = offsets if on is None else builder.select(on, offsets, builder.constant(0, dtypes.uint32))
    reach = read_integer(reduced(used, "maximum"), 0, 2**32) + unit
    here.note_overrun(check_span(name, MemorySpan("the offsets", window, reach, size)))
    if here.is_checked:
        rest = read_integer(reduced((tensor_of(used) & (unit - 1))._read(), "maximum"), 0, unit)
        here.lint(rest <= 0, _rules.MISALIGNED, f"an offset of `{name}` is not a multiple of {unit}")
    first = tensor_of(iota(window.first + further, repeat.shape))
    return only_where(on, ((places >> (size.bit_length() - 1)) + first)._read())


def _indirect(
    name: str, side: str, plain: Window, table: Window, offsets: Window, base: Any, tail: Any, named: Any
) -> None:
    """`plain` is the operand on `side` that is read or written in order."""
    size, width = same_dtype(name, plain, table).itemsize, width_of(plain)
    given = bind_tail(name, tail, named, "count", f"mask repeat_times {side}_rep_stride")
    lanes = lanes_of(width, given)
    operand = Operand.of(side, plain, 1, given.get(f"{side}_rep_stride", _BLOCKS))
    table = table.but(address=table.address + integer(base, "the base"))
    span = MemorySpan("the offsets", offsets, ((lanes.repeats - 1) * width + lanes.count) * 4)
    with repeats(name, lanes, [operand], [span], Overlap.NEVER) as repeat:
        places = _places(name, repeat, table, repeat.read_at(offsets, repeat.position), size)
        if side == "dst":
            repeat.write(operand, gathered(table, places))
        else:
            scatter_values(table, places, repeat.read(operand))


def gather(dst: Any, src: Any, src_offset: Any, src_base: Any, *tail: Any, **named: Any) -> None:
    offsets = _offsets(src_offset, "src_offset")
    _indirect("gather", "dst", in_ub(dst, "dst"), in_ub(src, "src"), offsets, src_base, tail, named)


def scatter(dst: Any, src: Any, dst_offset: Any, dst_base: Any, *tail: Any, **named: Any) -> None:
    core().remark(_rules.UNPORTABLE, "these chips have no `scatter`", "use `gather` with the inverse offsets")
    offsets = _offsets(dst_offset, "dst_offset")
    _indirect("scatter", "src", in_ub(src, "src"), in_ub(dst, "dst"), offsets, dst_base, tail, named)


def _by_blocks(
    name: str, dst: Any, src0: Any, times: Any, params: Any, kind: Any
) -> tuple[Lanes, Operand, Window]:
    _parameters.expected(kind, params, "`repeat_params`")
    target = Operand.of("dst", in_ub(dst, "dst"), params.dst_blk_stride, params.dst_rep_stride)
    source = in_ub(src0, "src0")
    same_dtype(name, target.window, source)
    return masked(width_of(source), width_of(source), times), target, source


def gatherb(dst: Any, src0: Any, offset: Any, repeat_times: Any, repeat_params: Any) -> None:
    lanes, target, source = _by_blocks(
        "gatherb", dst, src0, repeat_times, repeat_params, _parameters.GatherRepeatParams
    )
    offsets, each = _offsets(offset, "offset"), lanes.width // _BLOCKS
    with repeats(
        "gatherb", lanes, [target], [MemorySpan("offset", offsets, lanes.repeats * BLOCK)], Overlap.NEVER
    ) as repeat:
        starts = repeat.read_at(offsets, repeat.position // each)
        repeat.write(
            target, gathered(source, _places("gatherb", repeat, source, starts, BLOCK, repeat.lane % each))
        )


def brcb(dst: Any, src0: Any, repeat_times: Any, repeat_params: Any) -> None:
    lanes, target, source = _by_blocks(
        "brcb", dst, src0, repeat_times, repeat_params, _parameters.BrcbRepeatParams
    )
    span = MemorySpan("src0", source, lanes.repeats * _BLOCKS * source.element.itemsize)
    with repeats("brcb", lanes, [target], [span], Overlap.NEVER, in_rows=True) as repeat:
        repeat.write(target, repeat.read_at(source, repeat.position // (lanes.width // _BLOCKS)))


def bilinear_interpolation(
    dst: Any,
    src0: Any,
    src0_offset: Any,
    src1: Any,
    mask: Any,
    h_repeat: Any,
    repeat_mode: Any,
    dst_blk_stride: Any,
    v_r_offset: Any,
    v_repeat: Any,
    shared_tmp_buffer: Any,
) -> None:
    name, builder = "bilinear_interpolation", core().trace.builder
    output, source, weights = in_ub(dst, "dst"), in_ub(src0, "src0"), in_ub(src1, "src1")
    dtype = same_dtype(name, output, source, weights)
    offsets = _offsets(src0_offset, "src0_offset")
    width = width_of(output)
    lint_dtype(name, dtype, [dtypes.float16])
    lanes = masked(width, mask, v_repeat)
    terms = repeat_count(h_repeat, "h_repeat", 2**16)
    each = width // _BLOCKS
    target = Operand(
        "dst", output, stride(dst_blk_stride, "dst_blk_stride") * each, stride(v_r_offset, "v_r_offset")
    )
    per_block, temporary = is_true(repeat_mode), in_ub(shared_tmp_buffer, "shared_tmp_buffer")
    steps, blocks = lanes.repeats * terms, (lanes.count + each - 1) // each
    used = (steps - 1) * _BLOCKS + blocks
    spans = [
        target.span(lanes),
        MemorySpan("src0_offset", offsets, used * 4),
        MemorySpan("src1", weights, choice(per_block, used, steps) * dtype.itemsize),
    ]
    total, shape = scratch("total", dtype, lanes.count), (lanes.count,)
    with instruction(name, "V", spans, all_of(lanes.active, terms > 0)), iterations(lanes.repeats) as row:
        repeat = Repeat(lanes, shape, row, maps.coordinates(shape)[0])
        builder.store(total, builder.constant(-0.0, dtype))
        with iterations(terms) as term:
            step = row * terms + term
            block = step * _BLOCKS + repeat.lane // each
            places = _places(name, repeat, source, repeat.read_at(offsets, block), BLOCK, repeat.lane % each)
            for has_own in cases(per_block):
                product = tensor_of(gathered(source, places)) * tensor_of(
                    repeat.read_at(weights, block if has_own else step)
                )
                builder.store(total, (tensor_of(builder.load(total)) + product)._read())
        repeat.write(target, builder.load(total))
    overwrite(name, scratch_span("shared_tmp_buffer", temporary))
