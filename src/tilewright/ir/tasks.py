"""Marks for the timeline of a program on whole tensors, which a chip would cut into tiles for its cores."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.index import Expr, Shape
from tilewright.ir.ops import Mark


@dataclass(frozen=True, eq=False, repr=False)
class BeginTask(Mark):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class EndTask(Mark):
    """The ops since `BeginTask` are one operation on `extents`, in pieces of `tile`, for cores of `kind`.

    Its tiles together move `traffic` bytes and do so many `multiplications`.
    """

    name: str
    kind: str
    extents: Shape
    tile: Shape
    traffic: Expr
    multiplications: Expr
