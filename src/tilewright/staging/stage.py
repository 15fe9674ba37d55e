"""Stages a function in the cheapest way that works: as it is, or with its control flow rewritten."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence, Sized
from typing import Any, TypeVar

from tilewright.errors import Error
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.ops import Op
from tilewright.staging.aliases import check_aliases
from tilewright.staging.blocks import check_scopes, finished
from tilewright.staging.dependencies import package_of
from tilewright.staging.dialect import Dialect
from tilewright.staging.joins import Jump
from tilewright.staging.state import State
from tilewright.staging.trace import NotConstant, Trace, tracing

T = TypeVar("T")


def until_settled(attempt: Callable[[], T], learnt: Sized) -> T:
    """Stages again while that adds to what a dialect has `learnt`; an error counts only once it does not."""
    while True:
        known = len(learnt)
        try:
            result = attempt()
        except Error:
            if len(learnt) == known:
                raise
        if len(learnt) == known:
            return result


def stage(
    run: Callable[[Trace], T], roots: Sequence[Any], assumptions: Assumptions, dialect: Dialect
) -> tuple[tuple[Op, ...], T]:
    """`roots` are the function that `run` calls by way of `hooks.callee`, and its constant arguments."""
    package = package_of(roots[0])
    before = State(roots, package)
    # Left to Python, a loop over sizes would be unrolled with no sign that it need not have been.
    rewrites, unrolls = before.has_loops, False
    first_error: Error | None = None
    while True:
        trace = Trace(assumptions, dialect, sys._getframe(), package)
        trace.rewrites, trace.unrolls_numbers = rewrites, unrolls
        try:
            return _attempt(run, trace)
        except Error as error:
            if not isinstance(error, NotConstant) or (rewrites and (unrolls or not trace.has_number_loop)):
                raise first_error or _explained(error, trace) from error.__cause__
            first_error = _explained(error, trace) if rewrites else None
        rewrites, unrolls = True, rewrites
        before.restore(State(roots, package))


def _attempt(run: Callable[[Trace], T], trace: Trace) -> tuple[tuple[Op, ...], T]:
    with tracing(trace):
        try:
            result = run(trace)
        except Jump:
            raise trace.failure or NotConstant(
                "every path through this kernel raises an error, or never ends"
            ) from None
        if trace.failure:
            raise trace.failure
        body = finished(trace.root)
        if len(trace.root.items) > 1:
            check_aliases(trace.root.items)
            check_scopes(body)
    return body, result


def _explained(error: Error, trace: Trace) -> Error:
    if trace.unreadable and isinstance(error, NotConstant):
        error.hint = (
            f"run-time control flow needs the source of `{trace.unreadable[-1]}`, which is missing or has "
            "changed since it was loaded; define it in a file or a notebook cell"
        )
    return error
