"""The IR as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilewright.ir import ops
from tilewright.ir.index import Expr
from tilewright.ir.ops import Op, Value


def format_ir(body: Iterable[Op]) -> str:
    """`d0`, `d1`, ... are the coordinates of the element within the op's own shape."""
    body = tuple(body)
    header = [
        f"{buffer.space.value} {buffer.name}: {buffer.dtype}[{_join(buffer.shape)}] "
        f"strides [{_join(buffer.strides)}]"
        for buffer in ops.buffers(body)
    ]
    return "\n".join([*header, *_format_block(body, {}, "")]) + "\n"


def _join(items: Iterable[Expr | str]) -> str:
    return ", ".join(map(str, items))


def _format_block(body: Iterable[Op], names: dict[Op, str], indent: str) -> Iterator[str]:
    for op in body:
        if isinstance(op, ops.Grid):
            tiles = _join(f"{tiling.name} in tiles({tiling.extent}, {tiling.tile})" for tiling in op.tilings)
            yield f"{indent}grid {tiles}".rstrip() + ":"
            yield from _format_block(op.body, names, indent + "  ")
            continue
        text = _format_op(op, _join(names.get(operand, "<undefined>") for operand in op.operands))
        if isinstance(op, Value):
            names[op] = f"%{len(names)}"
            text = f"{names[op]}: {op.dtype}[{_join(op.shape)}] = {text}"
        yield indent + text


def _format_op(op: Op, operands: str) -> str:
    match op:
        case ops.Constant():
            return f"constant {op.value}"
        case ops.Parameter():
            return f"parameter {op.name}"
        case ops.Iota():
            return f"iota {op.expr}"
        case ops.Apply():
            return f"{op.operator} {operands}"
        case ops.Choose():
            return f"choose {op.margin} >= 0, {operands}"
        case ops.Reindex():
            return f"{operands}[{_join(op.map.index)}]"
        case ops.Reduce():
            return f"reduce {op.combiner} {operands} over {list(op.axes)}, {op.order.value}"
        case ops.Load():
            return f"load {'guarded ' * op.guarded}{op.buffer.name}[{_join(op.map.index)}]"
        case ops.Store():
            return f"store {op.buffer.name}[{_join(op.map.index)}] = {operands}"
    return f"{type(op).__name__.lower()} {operands}"
