"""`with function(name, *tensors):`, which records a kernel with no decorator.

Python runs the block once, as a dry run that records nothing. Its source is what gets staged.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import sys
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any

from tilewright.ascend.pypto._enums import native
from tilewright.ascend.pypto._errors import translated
from tilewright.ascend.pypto._kernel.dialect import Pypto
from tilewright.ascend.pypto._kernel.kernel import PyptoKernel
from tilewright.ascend.pypto._kernel.parameters import is_dynamic
from tilewright.ascend.pypto._tensors.cells import VariableCell
from tilewright.ascend.pypto._tensors.tensor import Tensor
from tilewright.ascend.pypto.error import FeError, ParserError
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import Expr, as_expr, counter
from tilewright.ir.ops import local_buffer
from tilewright.language import values
from tilewright.staging.dialect import Steps
from tilewright.staging.hooks import callee, rewritten_from
from tilewright.staging.stage import new_trace
from tilewright.staging.storage import Memory
from tilewright.staging.trace import Trace, current, tracing

_recorded: list[PyptoKernel] = []


def _flattened(tensors: Sequence[Any]) -> list[Any]:
    return [x for given in tensors for x in (given if isinstance(given, list | tuple) else [given])]


class _DryRun:
    def __init__(self) -> None:
        self.asked: set[Any] = set()

    def iterations(self, steps: Steps | None) -> Iterator[Any]:
        trace = current()
        while steps:
            trace.scopes[name := trace.fresh_counter()] = trace.segment
            yield steps.item(counter(name, steps.extents[0]).expr)
            steps = steps.then

    def answer(self) -> bool:
        """True the first time at each line, so that accumulators get set; then false, so that loops end."""
        is_first = (place := current().locate()) not in self.asked
        self.asked.add(place)
        return is_first


class function:
    def __init__(self, name: str, *tensors: Any, **hints: Any) -> None:
        self.name = name
        self.tensors = _flattened(tensors)
        self.stack = contextlib.ExitStack()
        if not all(isinstance(tensor, Tensor) for tensor in self.tensors):
            raise FeError(f"the parameters of `{name}` must be PyPTO tensors")

    def __enter__(self) -> None:
        frame = sys._getframe(1)
        self.kernel = _kernel(self.name, self.tensors, *_block_at(frame))
        trace = new_trace(Assumptions(), Pypto(_DryRun()), frame.f_back or frame)
        self.stack.enter_context(tracing(trace))
        for number, tensor in enumerate(self.tensors):
            shape = tuple(_unknown_size(trace) if is_dynamic(n) else as_expr(n) for n in tensor._declared)
            buffer = local_buffer(f"parameter{number}", native(tensor.dtype), shape)
            tensor._current = VariableCell.parameter(buffer.name, values.Tensor(Memory(trace, buffer)))

    def __exit__(self, *failure: Any) -> None:
        try:
            self.stack.__exit__(*failure)
        except Exception as error:
            raise translated(error) from error.__cause__
        if isinstance(failure[1], Exception):
            raise translated(failure[1]) from failure[1].__cause__
        _recorded[:] = [self.kernel]


def _unknown_size(trace: Trace) -> Expr:
    size = trace.assumptions.symbol(2, low=1)
    trace.assumptions.unguarded.update(symbol.name for symbol in size.symbols)
    return size


def _block_at(frame: FrameType) -> tuple[FunctionType, dict[str, Any]]:
    """The body of the `with` statement that `frame` is entering as a function, and its arguments."""
    file = frame.f_code.co_filename
    statements = ast.walk(ast.parse("".join(linecache.getlines(file, frame.f_globals))))
    blocks = (node for node in statements if isinstance(node, ast.With))
    found = [n for n in blocks if n.lineno <= frame.f_lineno <= max(n.body[0].lineno - 1, n.lineno)]
    if not found:
        raise ParserError("`pypto.function` needs the source of its `with` statement; put that in a file")
    names = sorted({n.id for n in ast.walk(found[-1]) if isinstance(n, ast.Name)} & frame.f_locals.keys())
    definition: Any = ast.parse(f"def block({', '.join(names)}): pass").body[0]
    for node in ast.walk(definition):
        ast.copy_location(node, found[-1])
    definition.body = found[-1].body
    return rewritten_from(definition, file, frame.f_globals), {name: frame.f_locals[name] for name in names}


def _kernel(name: str, tensors: list[Tensor], block: FunctionType, variables: dict[str, Any]) -> PyptoKernel:
    def body(*parameters: Tensor) -> None:
        for tensor, parameter in zip(tensors, parameters, strict=True):
            tensor._current = parameter._cell
        outside = current().outside
        callee(block)(**{name: outside.mirror(value, name) for name, value in variables.items()})

    kind = inspect.Parameter.POSITIONAL_ONLY
    listed = [inspect.Parameter(f"tensor{n}", kind, annotation=tensor) for n, tensor in enumerate(tensors)]
    body.__name__, body.__signature__, body.__wrapped__ = name, inspect.Signature(listed), block  # type: ignore[attr-defined]
    return PyptoKernel(body, {"runtime_options": {"run_mode": 0}}, {})


def run_recorded(*tensors: Any) -> None:
    """Runs the function that was recorded last."""
    if not _recorded:
        raise FeError("no function has been recorded with `pypto.function`")
    _recorded[0](*_flattened(tensors))
