"""Checks for casts that wrap."""

from __future__ import annotations

from typing import Any

from tilewright import language as tw
from tilewright.ascend.pypto import _rules
from tilewright.ascend.pypto._findings import is_checked, require
from tilewright.ir.dtypes import DType, Kind
from tilewright.staging import conditions


def check_wrapping(whole: Any, to: DType) -> None:
    """Reports whole numbers that do not fit `to`, in a cast with no saturation."""
    if not is_checked():
        return
    low, high = to.limits
    if whole.dtype.kind is Kind.FLOAT:
        fits = (whole >= float(low)) & (whole < float(high + 1))
    else:
        fits = (whole >= max(low, whole.dtype.limits[0])) & (whole <= min(high, whole.dtype.limits[1]))
    message = f"a value is outside the range of {to}; here it wraps, and a card may do otherwise"
    require(conditions.condition_of(tw.all(fits)._read()), _rules.CAST_OVERFLOW, message)
