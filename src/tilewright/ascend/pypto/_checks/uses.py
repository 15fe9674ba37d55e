"""One call of an operation by the program, as the checker and the timeline see it."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.ascend.pypto._enums import TileOpFormat
from tilewright.ascend.pypto._tensors.tensor import Tensor


class Unit(enum.Enum):
    # It only names or moves memory, so it takes dynamic shapes and any format.
    NONE = enum.auto()
    VECTOR = enum.auto()
    REDUCTION = enum.auto()
    # A vector operation that picks from, or writes into, a first operand of any size.
    INDEXING = enum.auto()
    CUBE = enum.auto()


UNITS = {
    name: unit
    for unit, names in {
        Unit.NONE: "view reshape subscript assign assemble atomic_add unsqueeze pack unpack loop loop_unroll",
        Unit.REDUCTION: "sum prod amax amin argmax argmin var softmax rms_norm",
        Unit.INDEXING: "gather index_select gather_in_ub gather_in_l1 scatter scatter_ scatter_update "
        "index_put_ index_add index_add_",
        Unit.CUBE: "matmul transposed_batchmatmul",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Use:
    name: str
    arguments: Mapping[str, Any]
    inputs: list[Tensor]
    results: list[Tensor]
    is_nz: Callable[[Tensor], bool]

    @property
    def unit(self) -> Unit:
        return UNITS.get(self.name, Unit.VECTOR)

    @property
    def tiled(self) -> list[Tensor]:
        """The tensors that are cut into tiles."""
        whole = self.inputs[:1] if self.unit is Unit.INDEXING else []
        return [x for x in (*self.inputs, *self.results) if all(x is not other for other in whole)]

    def axis(self, parameter: str = "dim") -> int:
        return int(self.arguments[parameter]) % self.inputs[0].dim


def use_of(function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> Use:
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    return Use(function.__name__, arguments, [*_tensors(arguments)], [*_tensors(result)], has_nz_format)


def has_nz_format(tensor: Tensor) -> bool:
    return tensor.format is TileOpFormat.TILEOP_NZ


def _tensors(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _tensors(part)
