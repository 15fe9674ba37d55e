"""`Tensor`, which is both an annotation and a tensor. `_operations/methods.py` gives it its methods."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tilewright.ascend.pypto._enums import CachePolicy, DataType, Dimension, TileOpFormat, native
from tilewright.ascend.pypto._errors import misuse
from tilewright.ascend.pypto._findings import is_checked
from tilewright.ascend.pypto._rules import LOST_VALID_SHAPE
from tilewright.ascend.pypto._state import state
from tilewright.ascend.pypto._tensors.boxes import Contents, ParameterView, resized, snapshot
from tilewright.ascend.pypto._tensors.cells import Cell, MovedAlias, VariableCell
from tilewright.ascend.pypto.symbolic_scalar import SymbolicScalar, expr_of, size_of
from tilewright.ir.bounds import upper_bound
from tilewright.ir.dtypes import DType, Kind, int64
from tilewright.ir.index import ZERO, Shape, maximum
from tilewright.ir.location import Location
from tilewright.ir.ops import Iota
from tilewright.language import values
from tilewright.staging.blocks import Segment
from tilewright.staging.trace import current, is_staging

_ids = itertools.count()


@dataclass(frozen=True)
class Element:
    """A typed constant."""

    dtype: DataType
    value: Any


@dataclass(frozen=True)
class Unrounded:
    """The FP32 value behind a 16-bit tensor, for as long as that holds `contents` (see `chains.py`)."""

    contents: Contents
    value: Tensor
    scope: Hashable


class Tensor:
    def __init__(
        self, shape: Any = None, dtype: DataType | None = None, name: str = "", format: Any = None
    ) -> None:
        if shape is not None and not isinstance(shape, list | tuple):
            raise misuse(f"a tensor's shape must be a list, not {shape!r}")
        self.name, self.id = name, next(_ids)
        self._declared, self._dtype, self._format = list(shape or ()), dtype, format
        self._policies: dict[CachePolicy, Any] = {}
        self._defined_in = current().segment if is_staging() else None
        self._origin = current().locate() if is_staging() and is_checked() else ()
        self._current: Cell | None = None
        # The torch tensor, of one from `from_torch`.
        self._source: Any = None
        # Whether it is a copy of what a run-time loop or branch chose, where a write would not get through.
        self._is_detached = False
        self._unrounded: Unrounded | None = None
        # Whether it is the result of an in-place reshape.
        self._is_in_place = False

    def __class_getitem__(cls, items: Any) -> Tensor:
        given: dict[str, Any] = {}
        items = items if isinstance(items, tuple) else (items,)
        if all(isinstance(item, int | Dimension | SymbolicScalar) or item is ... for item in items):
            items = (list(items),)
        kinds = {"shape": list | tuple, "dtype": DataType, "format": TileOpFormat, "name": str}
        for item in items:
            given |= {key: item for key, kind in kinds.items() if isinstance(item, kind)}
            given |= item if isinstance(item, dict) else {}
        return cls(**given)

    @property
    def _is_bound(self) -> bool:
        return self._current is not None and is_staging() and self._current.trace is current()

    @property
    def _cell(self) -> Cell:
        if not self._is_bound:
            if self._current and self._defined_in:
                raise misuse("this tensor belongs to another call of a kernel")
            first = current().root.items[0]
            assert isinstance(first, Segment)
            dtype = native(self._dtype or DataType.DT_FP32)
            self._current = VariableCell(
                None, shape_of(self._declared or [1]), dtype, self._defined_in or first
            )
            self._current.origin = self._origin
        assert self._current
        return self._current

    @property
    def shape(self) -> list[Any]:
        if not self._is_bound:
            return [-1 if isinstance(size, Dimension) else size for size in self._declared]
        sizes = [size_of(extent) for extent in self._cell.shape]
        if is_checked():
            state().shapes[id(sizes)] = sizes, self._cell.settled_valid()
        return sizes

    @property
    def valid_shape(self) -> list[SymbolicScalar]:
        return list(map(SymbolicScalar, self._cell.read().valid if is_staging() else self.shape))

    @property
    def dtype(self) -> DataType:
        return DataType(self._cell.dtype.name) if self._is_bound else self._dtype or DataType.DT_FP32

    @property
    def dim(self) -> int:
        return len(self.shape)

    @property
    def format(self) -> TileOpFormat:
        return self._format or TileOpFormat.TILEOP_ND

    def set_cache_policy(self, policy: CachePolicy, value: Any) -> None:
        self._policies[policy] = value

    def get_cache_policy(self, policy: CachePolicy) -> Any:
        return self._policies.get(policy, False)

    def move(self, other: Tensor) -> None:
        if other is self:
            return
        contents, cell = read(other, "what is moved"), self._writable(whole=True)
        if other._cell.root is cell.root and not isinstance(cell, MovedAlias):
            return
        if isinstance(cell, VariableCell) and not cell.is_parameter:
            if other._is_in_place and (alias := MovedAlias.in_place_of(cell, other._cell)):
                self._current, self._is_in_place = alias, True
                return
            cell.is_copy_of_alias = other._is_in_place
        # On a card, two parameters that hold one cache are one memory, and this copy does not happen.
        state().shared_writes += cell.root.is_parameter and other._cell.root.is_parameter
        cell.replace(contents)

    def _writable(self, *, whole: bool = False) -> Cell:
        if self._cell.root.is_copy_of_alias and not whole:
            raise misuse(
                "this store would not reach the source of the in-place reshape that was moved into the "
                "tensor, as that move is in a run-time loop or branch, or is not the tensor's only one",
                "store into the result of `reshape` itself",
            )
        if self._is_detached:
            raise misuse(
                "which tensor this changes depends on an assignment in a run-time loop or branch",
                "store into it inside the loop or branch",
            )
        return self._cell

    def __iter__(self) -> NoReturn:
        raise misuse("a tensor cannot be iterated")

    def __bool__(self) -> bool:
        """As for any object, so that `if bias:` tells it from `None`. A comparison's result is a mistake."""
        if self._is_bound and self.dtype is DataType.DT_BOOL:
            raise misuse("a branch cannot depend on a tensor", "use `where`, or read one element")
        return True

    def __repr__(self) -> str:
        name = f", {self.name!r}" if self.name else ""
        return f"Tensor({self.shape}, {self.dtype}{name})"


def holding(cell: Cell) -> Tensor:
    tensor = Tensor()
    tensor._current = cell
    return tensor


def made(
    data: values.Tensor,
    shape: Sequence[Any],
    valid: Sequence[Any] | None = None,
    *,
    defaulted: Location | None = None,
    view_of: ParameterView | None = None,
) -> Tensor:
    """A computed tensor. By default, what `data` holds is what is valid."""
    contents = Contents(
        tuple(shape), data._extents if valid is None else tuple(valid), snapshot(data), defaulted, view_of
    )
    return holding(VariableCell(contents, contents.shape, data.dtype, current().segment))


def defaulted(valid_shape: Any) -> Location | None:
    """See `Contents.defaulted`."""
    return current().locate() if is_checked() and not valid_shape else None


def exposed(source: Contents, name: str, valid_shape: Any) -> Contents:
    """The input of an operation that makes all of its shape valid unless it has a `valid_shape`."""
    if valid_shape or not is_checked():
        return source
    why = f"it lay outside a valid shape, which `{name}` with no `valid_shape` has widened to the whole shape"
    data = resized(source.part(), source.shape, why, LOST_VALID_SHAPE)
    return Contents(source.shape, source.valid, data)


def read(tensor: Any, what: str = "the input") -> Contents:
    if not isinstance(tensor, Tensor):
        raise misuse(f"{what} must be a tensor, not {tensor!r}")
    cell = tensor._cell
    if cell.root.is_parameter:
        return dataclasses.replace(cell.read(), view_of=ParameterView(cell.read, (ZERO,) * len(cell.shape)))
    return cell.read()


def number_as(number: Any, dtype: DType) -> values.Tensor:
    """A tensor with no axes, from a number, an `Element` or a scalar."""
    builder, number = current().builder, number_in(number)
    if isinstance(number, SymbolicScalar):
        return values.tensor_of(builder.cast(builder.add(Iota(int64, (), number._expr)), dtype))
    if not isinstance(number, int | float):
        raise misuse(f"a number is needed here, not {number!r}")
    return values.tensor_of(builder.constant(number, dtype))


def number_in(given: Any) -> Any:
    """Unwraps an `Element`, or a scalar of NumPy's."""
    if isinstance(given, Element):
        number = number_in(given.value)
        is_truncated = isinstance(number, float) and native(given.dtype).kind is not Kind.FLOAT
        return int(number) if is_truncated else number
    return given.item() if isinstance(given, np.generic) else given


def shape_of(sizes: Any, what: str = "a shape", *, needs_bound: bool = True) -> Shape:
    """Memory is set aside before a kernel runs, so a size that `needs_bound` must have a bound by then."""
    if not isinstance(sizes, list | tuple) or not sizes:
        raise misuse(f"{what} must be a list with a size for each axis, not {sizes!r}")
    shape = tuple(expr_of(size, f"each size of {what}") for size in sizes)
    if any(size.high < 0 or (needs_bound and upper_bound(size) is None) for size in shape):
        raise misuse(
            f"{what} cannot be {list(shape)}", "give a constant shape, and a `valid_shape` within it"
        )
    return tuple(maximum(size, ZERO) for size in shape)


def axis_of(dim: Any, rank: int) -> int:
    if not isinstance(dim, numbers.Integral) or not -rank <= int(dim) < rank:
        raise misuse(f"dim {dim!r} is not an axis of a tensor of rank {rank}")
    return int(dim) % rank


def from_torch(
    tensor: Any, name: str = "", *, dynamic_axis: Any = None, tensor_format: Any = None, dtype: Any = None
) -> Tensor:
    if not hasattr(tensor, "is_contiguous") or not tensor.is_contiguous():
        raise misuse("`from_torch` takes a contiguous torch tensor")
    shape: list[Any] = list(tensor.shape) or [1]
    for axis in dynamic_axis or ():
        shape[axis_of(axis, len(shape))] = Dimension.DYNAMIC
    wrapped = Tensor(shape, dtype or data_type_of(tensor), name, tensor_format)
    wrapped._source = tensor
    return wrapped


def data_type_of(tensor: Any) -> DataType:
    try:
        return DataType(str(tensor.dtype).removeprefix("torch."))
    except ValueError:
        raise misuse(f"PyPTO has no dtype for {tensor.dtype}") from None
