"""Tells staging what PyPTO's values mean to Python's control flow, and how they are carried."""

from __future__ import annotations

import builtins
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ascend.pypto._boxes import are_equal
from tilewright.ascend.pypto._cells import Alias, Lessons, Variable
from tilewright.ascend.pypto._loops import Loop
from tilewright.ascend.pypto._tensor import Tensor, made
from tilewright.ascend.pypto.symbolic_scalar import SymbolicScalar, cond, expr_of, is_scalar
from tilewright.ir import dtypes, maps
from tilewright.ir.dtypes import DType
from tilewright.ir.index import Expr, Shape, nonnegative
from tilewright.ir.ops import Buffer, Iota, Load, Store, local_buffer
from tilewright.language import values
from tilewright.staging.blocks import Segment
from tilewright.staging.dialect import Carrier, Form, Mismatch, Steps
from tilewright.staging.merging import Edge
from tilewright.staging.storage import Memory
from tilewright.staging.trace import current


class Pypto:
    def __init__(self, rehearsal: Any = None) -> None:
        self.lessons = Lessons()
        # Set while the body of `with function(...)` runs as plain Python.
        self.rehearsal = rehearsal
        # How many additions into memory have been staged.
        self.adds = 0

    def condition(self, value: Any, *, guards: bool = True) -> Expr | bool:
        if not isinstance(value, SymbolicScalar):
            return bool(value)
        return nonnegative(value._margin) or (False if nonnegative(-value._margin - 1) else value._margin)

    def truth(self, value: Any) -> Any:
        return ~~value if isinstance(value, SymbolicScalar) else bool(value)

    def negation(self, value: Any) -> Any:
        return ~value if isinstance(value, SymbolicScalar) else not value

    def are_scalars(self, yes: Any, no: Any) -> bool:
        return is_scalar(yes) and is_scalar(no)

    def select(self, condition: Any, yes: Any, no: Any) -> Any:
        if no is condition and cond(yes)._comparison is not None:
            return condition & yes
        if yes is condition and condition._comparison is not None and cond(no)._comparison is not None:
            return condition | no
        return no + ~~condition * (cond(yes) - no)

    def steps(self, iterable: Any) -> Steps | None:
        return iterable.steps if isinstance(iterable, Loop) else None

    def builtin(self, function: Any, *, in_loop_header: bool) -> Any:
        if function is builtins.min or function is builtins.max:
            return functools.partial(_extreme, function)
        return _enumerate if function is builtins.enumerate else function

    def can_overflow(self, value: Any) -> bool:
        return False

    def index(self, value: Any) -> Expr | None:
        return value._expr if isinstance(value, SymbolicScalar) else None

    def is_staged(self, value: Any) -> bool:
        return isinstance(value, Tensor | SymbolicScalar)

    def same(self, a: Any, b: Any) -> bool:
        return isinstance(a, SymbolicScalar) and isinstance(b, SymbolicScalar) and a._expr == b._expr

    def is_visible(self, value: Any, at: Segment) -> bool:
        if isinstance(value, Tensor):
            return value._birth is None or at.sees(value._birth)
        return not isinstance(value, SymbolicScalar) or current().knows((value._expr,), at)

    def form(self, values: Sequence[Any], at: Sequence[Segment], *, exact: bool) -> Form | None:
        if all(map(is_scalar, values)):
            return _Integer()
        if not all(isinstance(value, Tensor) for value in values):
            return None
        first, *others = tensors = [value for value in values if not _is_unset(value)] or values[:1]
        for other in others:
            if (other._cell.dtype, other._cell.shape) != (first._cell.dtype, first._cell.shape):
                raise Mismatch("shape" if other.dtype == first.dtype else "dtype", first, other)

        def is_known(extents: Shape) -> bool:
            return all(current().knows(extents, segment) for segment in at)

        def steady(extents: Sequence[Expr | None]) -> Expr | None:
            one = extents[0]
            is_steady = one is not None and all(own is not None and are_equal(own, one) for own in extents)
            return one if is_steady and one is not None and is_known((one,)) else None

        cells = [tensor._cell for tensor in tensors]
        valid = tuple(map(steady, zip(*(cell.settled_valid() for cell in cells), strict=True)))
        is_shared = any(isinstance(cell, Alias) or getattr(cell, "is_parameter", False) for cell in cells)
        is_shared |= any(tensor._is_detached for tensor in tensors)
        return (
            _Tile(first._cell.shape, first._cell.dtype, valid, is_shared)
            if is_known(first._cell.shape)
            else None
        )


def _is_unset(tensor: Tensor) -> bool:
    return isinstance(tensor._cell, Variable) and tensor._cell.is_unset


def _extreme(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    items = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments
    if options or not any(isinstance(item, SymbolicScalar) for item in items):
        return function(*arguments, **options)
    return functools.reduce(getattr(SymbolicScalar, function.__name__), items[1:], cond(items[0]))


def _enumerate(iterable: Any, start: int = 0) -> Any:
    if not isinstance(iterable, Loop) or iterable.steps.then:
        return enumerate(iterable, start)
    item = iterable.steps.item
    return Loop(dataclasses.replace(iterable.steps, item=lambda at: (SymbolicScalar(at + start), item(at))))


def _buffer(dtype: DType, shape: Shape) -> Buffer:
    return local_buffer(current().fresh("local"), dtype, shape, current().block.space)


@dataclass(frozen=True)
class _Integer:
    buffer: Buffer | None = None

    def allocate(self, describe: Callable[[Any], str]) -> _Integer:
        return _Integer(_buffer(dtypes.int64, ()))

    def put(self, value: Any, edge: Edge) -> None:
        assert self.buffer
        with current().at(edge.stores):
            number = current().builder.add(Iota(dtypes.int64, (), expr_of(value)))
            current().builder.add(Store(self.buffer, maps.identity(()), number))

    def get(self, **bounds: Any) -> SymbolicScalar:
        assert self.buffer
        trace = current()
        return SymbolicScalar(
            trace.bind(trace.builder.add(Load(self.buffer, maps.identity(()))), is_data=True, **bounds)
        )


@dataclass(frozen=True)
class _Tile:
    shape: Shape
    dtype: DType
    # `None` for an extent that has to be carried too.
    valid: tuple[Expr | None, ...]
    # Whether one of the values is memory that others see.
    is_shared: bool

    def allocate(self, describe: Callable[[Any], str]) -> Carrier:
        lengths = {axis: _Integer().allocate(describe) for axis, own in enumerate(self.valid) if own is None}
        box = tuple(size if own is None else own for size, own in zip(self.shape, self.valid, strict=True))
        return _TileCarrier(self, values.Tensor(Memory(current(), _buffer(self.dtype, box))), lengths)


@dataclass(frozen=True, eq=False)
class _TileCarrier:
    form: _Tile
    memory: values.Tensor
    lengths: dict[int, _Integer]

    def put(self, value: Tensor, edge: Edge) -> None:
        trace, box = current(), self.memory._extents
        if _is_unset(value):
            valid, data = box, trace.builder.broadcast(trace.builder.constant(0, self.form.dtype), box)
        else:
            contents = value._cell.read()
            valid, data = contents.valid, contents.part(box)._read()
        for axis, length in self.lengths.items():
            length.put(SymbolicScalar(valid[axis]), edge)
        with trace.at(edge.stores):
            self.memory._write(data)

    def get(self) -> Tensor:
        valid = list(self.memory._extents)
        for axis, length in self.lengths.items():
            valid[axis] = length.get(low=0, limit=valid[axis])._expr
        tensor = made(self.memory, self.form.shape, valid)
        tensor._is_detached = self.form.is_shared
        return tensor
