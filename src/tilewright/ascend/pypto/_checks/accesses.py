"""Checks slices that are stored to, and index tensors, against the sizes that they have at run time."""

from __future__ import annotations

from tilewright import language as tw
from tilewright.ascend.pypto import _rules
from tilewright.ascend.pypto._findings import is_checked, label_of, require, undefined, unless_empty
from tilewright.ascend.pypto._tensors.boxes import Contents
from tilewright.interpreter.checker.rules import BAD_INDEX
from tilewright.ir.index import ONE, ZERO, Expr, minimum
from tilewright.language.values import size_of, tensor_of
from tilewright.staging.trace import current


def check_slice(value: Contents, axis: int, start: Expr, stop: Expr, extent: Expr) -> None:
    """A `stop` may be meant for the value's shape or for its valid shape."""
    length, size, own = stop - start, value.shape[axis], value.valid[axis]
    message = f"the slice {{}}:{{}} of axis {axis} is given a value with {{}} along it; the `stop` is ignored"
    require(unless_empty(own <= length, value.valid), _rules.SLICE_OVERRUN, message, start, stop, own)
    require(size >= minimum(length, extent - start), _rules.SHORT_STORE, message, start, stop, size)


def in_range(index: tw.Tensor, target: tw.Tensor, axis: int, *, writes: bool = False) -> tw.Tensor:
    """Checks `index` and returns it. A read through an entry that is out of range becomes undefined."""
    if not is_checked() or ZERO in index._extents:
        return index
    wide, extent, label = index.astype(tw.int64), target._extents[axis], label_of(target)
    effect = ", so its write is lost" if writes else ""
    worst = current().bind(tw.max(wide.view(tw.uint64)).view(tw.int64)._read(), is_data=True)
    is_inside = unless_empty((worst >= 0) & (worst < extent), index._extents or (ONE,))
    message = f"index {{}} is out of range for an axis of size {{}} of {label}{effect}"
    require(is_inside, BAD_INDEX if writes else _rules.INDEX_RANGE, message, worst, extent)
    if writes:
        return index
    stray = (
        tensor_of(undefined(tw.int64, f"it was read from {label} at an index out of range", BAD_INDEX)) - 1
    )
    return tw.asarray(tw.where((wide >= 0) & (wide < size_of(extent)), wide, stray))
