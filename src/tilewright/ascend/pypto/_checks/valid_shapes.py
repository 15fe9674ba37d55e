"""Checks for operands that are wholly valid only because they were given no `valid_shape`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.ascend.pypto import _rules
from tilewright.ascend.pypto._findings import listed, require
from tilewright.ascend.pypto._tensors.boxes import Contents
from tilewright.ir.index import ZERO, Shape, minimum
from tilewright.ir.location import Location
from tilewright.ir.rules import Related


def check_mixing(sources: Sequence[Contents], valid: Shape) -> None:
    """Reports an operand that has no `valid_shape` and meets one that is only partly valid."""
    for source in (source for source in sources if source.defaulted):
        sides = zip(reversed(source.shape), reversed(source.valid), reversed(valid), strict=False)
        gaps = (common - own for size, own, common in sides if size != 1)
        require(
            functools.reduce(minimum, gaps, ZERO) >= 0,
            _rules.MIXED_VALID_SHAPES,
            f"one operand has the valid shape {listed(len(source.valid))}, but only {listed(len(valid))} is "
            "valid in all, and on a card the result may get either",
            *source.valid,
            *valid,
            related=Related("it has no `valid_shape` from", source.defaulted or ()),
        )


def check_fill(fill: Contents, valid: Shape, location: Location) -> None:
    """Reports a stored or reduced constant that took its shape from a tensor valid only to `valid`."""
    if len(valid) == len(fill.valid):
        gaps = (model - own for model, own in zip(valid, fill.valid, strict=True))
        message = (
            f"all of this constant counts, but it has the shape of a tensor valid to {listed(len(valid))}"
        )
        related = Related("it comes from", location)
        require(
            functools.reduce(minimum, gaps) >= 0, _rules.DROPPED_VALID_SHAPE, message, *valid, related=related
        )
