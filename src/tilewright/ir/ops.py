"""The ops. The same ones describe whole tensors and, inside a `Grid`, tiles."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.ir.dtypes import DType, bool_
from tilewright.ir.index import Axis, Expr, Shape, as_expr, ceil_divide, dense_strides, minimum, position
from tilewright.ir.location import Location
from tilewright.ir.maps import IndexMap
from tilewright.ir.operators import Operator


class Space(enum.Enum):
    ARGUMENT = "argument"
    RESULT = "result"
    WORKSPACE = "workspace"
    # Belongs to one tile.
    SCRATCH = "scratch"


@dataclass(frozen=True)
class Buffer:
    """Memory seen through strides, which count elements. Distinct buffers share no element."""

    name: str
    dtype: DType
    shape: Shape
    strides: Shape
    space: Space
    # In bytes, of the first element.
    alignment: int


WORKSPACE_ALIGNMENT = 64


def workspace_buffer(name: str, dtype: DType, shape: Shape) -> Buffer:
    return Buffer(name, dtype, shape, dense_strides(shape), Space.WORKSPACE, WORKSPACE_ALIGNMENT)


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    location: Location = field(kw_only=True, default=())
    # Ops are only ever appended to a block, so the order of creation is program order.
    serial: int = field(init=False, default_factory=itertools.count().__next__)

    @property
    def operands(self) -> tuple[Value, ...]:
        return ()


@dataclass(frozen=True, eq=False, repr=False)
class Value(Op):
    """An op with no effect, which stands for the tensor that it yields."""

    @cached_property
    def dtype(self) -> DType:
        return self.result_type()[0]

    @cached_property
    def shape(self) -> Shape:
        return self.result_type()[1]

    def __post_init__(self) -> None:
        # Settled now, while the operands' are known, so that a long chain of ops never recurses.
        _ = self.dtype, self.shape

    def result_type(self) -> tuple[DType, Shape]:
        raise NotImplementedError


def _common_shape(operands: Iterable[Value]) -> Shape:
    """Elementwise operands have one shape, apart from scalars, which stand for every element."""
    return max((operand.shape for operand in operands), key=len)


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Value):
    """A scalar; `value` is exactly representable in `of`."""

    of: DType
    value: float

    def result_type(self) -> tuple[DType, Shape]:
        return self.of, ()


@dataclass(frozen=True, eq=False, repr=False)
class Parameter(Value):
    """A floating-point scalar argument. Integer ones are symbols, and enter through `Iota`."""

    of: DType
    name: str

    def result_type(self) -> tuple[DType, Shape]:
        return self.of, ()


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Value):
    """An index expression of each element's coordinates, as data."""

    of: DType
    extents: Shape
    expr: Expr

    def result_type(self) -> tuple[DType, Shape]:
        return self.of, self.extents


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Value):
    """An elementwise operator on operands of one compute dtype."""

    operator: Operator
    arguments: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.arguments

    def result_type(self) -> tuple[DType, Shape]:
        return bool_ if self.operator.compares else self.arguments[0].dtype, _common_shape(self.arguments)


@dataclass(frozen=True, eq=False, repr=False)
class Select(Value):
    condition: Value
    yes: Value
    no: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.condition, self.yes, self.no

    def result_type(self) -> tuple[DType, Shape]:
        return self.yes.dtype, _common_shape(self.operands)


@dataclass(frozen=True, eq=False, repr=False)
class Choose(Value):
    """`yes` where `margin >= 0` at an element's coordinates, else `no`: concatenation and padding.

    The side that is not chosen may come from an index that is out of range.
    """

    extents: Shape
    margin: Expr
    yes: Value
    no: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.yes, self.no

    def result_type(self) -> tuple[DType, Shape]:
        return self.yes.dtype, self.extents


@dataclass(frozen=True, eq=False, repr=False)
class Unary(Value):
    source: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Unary):
    """Between two numeric compute dtypes, or between a narrow dtype and its compute dtype."""

    to: DType

    def result_type(self) -> tuple[DType, Shape]:
        return self.to, self.source.shape


@dataclass(frozen=True, eq=False, repr=False)
class Bitcast(Unary):
    """The same bits as another numeric dtype of the same size."""

    to: DType

    def result_type(self) -> tuple[DType, Shape]:
        return self.to, self.source.shape


@dataclass(frozen=True, eq=False, repr=False)
class Reindex(Unary):
    map: IndexMap

    def result_type(self) -> tuple[DType, Shape]:
        return self.source.dtype, self.map.shape


class Order(enum.Enum):
    """The order in which a reduction combines elements, which decides how it rounds."""

    OPEN = "open"
    # Element `i` goes to one of a fixed number of accumulators in turn, and those meet in a tree.
    INTERLEAVED = "interleaved"
    SEQUENTIAL = "sequential"


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Unary):
    """Fold away `axes`. Once its order is fixed, a reduction has one axis."""

    combiner: Operator
    axes: tuple[int, ...]
    order: Order = Order.OPEN

    def result_type(self) -> tuple[DType, Shape]:
        kept = (extent for axis, extent in enumerate(self.source.shape) if axis not in self.axes)
        return self.source.dtype, tuple(kept)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Value):
    """What `buffer` holds at this point. A `guarded` load may be out of range, and reads zero there."""

    buffer: Buffer
    map: IndexMap
    guarded: bool = False

    def result_type(self) -> tuple[DType, Shape]:
        return self.buffer.dtype, self.map.shape


@dataclass(frozen=True, eq=False, repr=False)
class Store(Op):
    """Write `value`, a scalar or of the map's shape. No two elements go to one place."""

    buffer: Buffer
    map: IndexMap
    value: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value,)


@dataclass(frozen=True)
class Tiling:
    """`range(extent)` cut into tiles of `tile` elements; the last may be ragged."""

    name: str
    extent: Expr
    tile: int

    @cached_property
    def count(self) -> Expr:
        return ceil_divide(self.extent, self.tile)

    @property
    def axis(self) -> Axis:
        return Axis(self.name, self.count)

    @cached_property
    def start(self) -> Expr:
        return position(self.name, self.count) * self.tile

    @cached_property
    def size(self) -> Expr:
        return minimum(as_expr(self.tile), self.extent - self.start)


@dataclass(frozen=True, eq=False, repr=False)
class Grid(Op):
    """Run `body` for every tile, in any order or at once. At the top level, it is one kernel."""

    tilings: tuple[Tiling, ...]
    body: tuple[Op, ...]


def walk(body: Iterable[Op]) -> Iterator[Op]:
    """Every op in program order, those inside regions included."""
    for op in body:
        yield op
        if isinstance(op, Grid):
            yield from walk(op.body)


def buffers(body: Iterable[Op]) -> list[Buffer]:
    return list(dict.fromkeys(op.buffer for op in walk(body) if isinstance(op, Load | Store)))


def written_buffers(body: Iterable[Op]) -> set[Buffer]:
    return {op.buffer for op in walk(body) if isinstance(op, Store)}
