"""What rewritten code calls."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from tilewright.errors import Error
from tilewright.ir.index import ONE, Expr
from tilewright.ir.location import Frame
from tilewright.ir.ops import Check
from tilewright.staging.blocks import Nesting
from tilewright.staging.dependencies import is_library
from tilewright.staging.joins import Branch, Function, Join, Jump, Try, caught_in_region, choose
from tilewright.staging.loops import Loop
from tilewright.staging.merging import Merged
from tilewright.staging.source import HOOKS, Definition, definition_of
from tilewright.staging.trace import current, is_user_code
from tilewright.staging.transform import transformed

__all__ = ["Branch", "Function", "Join", "Jump", "Loop", "Try", "choose"]

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_HOOKS_CELL = types.CellType(sys.modules[__name__])
# By identity, as code objects from different files can be equal. `None` stands for one with no source.
_rewritten: dict[tuple[int, Any], types.CodeType | None] = {}
# Changes a syntax tree into the Python that means what a dialect takes it to mean.
Prepare = Callable[[Any], Any]


def callee(function: Any, *, in_loop_header: bool = False) -> Any:
    """What to call in place of `function`."""
    trace, kind = current(), type(function)
    if not trace.rewrites:
        return function
    if kind is types.FunctionType:
        return _function(function)
    if kind is types.MethodType:
        return types.MethodType(callee(function.__func__), function.__self__)
    if kind is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(call := inspect.getattr_static(kind, "__call__", None), types.FunctionType):
        return types.MethodType(_function(call), function)
    return trace.dialect.builtin(function, in_loop_header=in_loop_header)


iterator = functools.partial(callee, in_loop_header=True)


def _function(function: types.FunctionType) -> types.FunctionType:
    code = function.__code__
    is_plain = HOOKS in code.co_freevars or code.co_flags & _SUSPENDS or not current().rewrites_helpers
    return function if is_plain or not _is_helper(function) else rewritten(function)


def rewritten(function: types.FunctionType, prepare: Prepare | None = None) -> types.FunctionType:
    """With its control flow staged, or as it is if it has no source."""
    code = function.__code__
    if (key := (id(code), prepare)) not in _rewritten:
        _rewritten[key] = _rewrite(function, prepare)
        weakref.finalize(code, _rewritten.pop, key, None)
    new = _rewritten[key]
    if new is None:
        current().unreadable.append(function.__qualname__)
        return function
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True)) | {HOOKS: _HOOKS_CELL}
    closure = tuple(cells[name] for name in new.co_freevars)
    result = types.FunctionType(new, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def rewritten_from(definition: ast.FunctionDef, file: str, namespace: dict[str, Any]) -> types.FunctionType:
    """A function that is in no file as such."""
    module = compile(ast.Module([definition], []), file, "exec")
    [plain] = (constant for constant in module.co_consts if isinstance(constant, types.CodeType))
    code = Definition(transformed(definition), None).compiled(plain)
    return types.FunctionType(code, namespace, definition.name, None, (_HOOKS_CELL,))


def _is_helper(function: types.FunctionType) -> bool:
    """An installed module has helpers if it imports Tilewright or one of its dialects."""
    namespace = function.__globals__
    if not is_user_code(function.__code__) or function.__code__.co_filename.startswith("<frozen "):
        return False
    module = str(namespace.get("__name__"))
    if module.startswith("tilewright.") or not is_library(module, current().package):
        return True
    modules = (value for value in namespace.values() if isinstance(value, types.ModuleType))
    return any(module.__name__.partition(".")[0] == "tilewright" for module in modules)


def _rewrite(function: types.FunctionType, prepare: Prepare | None) -> types.CodeType | None:
    definition = definition_of(function)
    if definition is None:
        return None
    node = prepare(definition.node) if prepare else definition.node
    try:
        return definition._replace(node=transformed(node)).compiled(function.__code__)
    except SyntaxError:  # nested more deeply than Python can compile
        return None


def dialect() -> Any:
    return current().dialect


def use(value: Any) -> Any:
    return value.use() if type(value) is Merged else value


def assigned(value: Any, *names: str) -> Any:
    """Remembers the line, for an error about what is carried."""
    assignments, frame = current().assignments, sys._getframe(1)
    location = (Frame(frame.f_code, frame.f_lasti),)
    for part in (value, *value[:64]) if type(value) in (tuple, list) else (value,):
        assignments.setdefault((id(part), ""), (part, location))
        for name in names:
            assignments[id(part), f"`{name}`"] = part, location
    return value


def truth(value: Any) -> Any:
    return current().dialect.truth(value)


def negation(value: Any) -> Any:
    return current().dialect.negation(value)


def both(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, second, lambda: first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, lambda: first, second)


def is_in(value: Any, container: Any) -> Any:
    if not (isinstance(value, int | float) or getattr(value, "ndim", None) == 0):
        return value in container
    if not current().dialect.is_staged(value) or type(container) not in (tuple, list, set, frozenset):
        return value in container
    found = False
    for item in container:
        found = either(found, functools.partial(lambda item: truth(value == item), item))
    return found


def raised(error: Any) -> Any:
    """Under a run-time condition, `raise` becomes a check that fails."""
    trace = current()
    is_conditional = any(b.nesting is Nesting.BRANCH or b.is_left for b in trace.block.outwards())
    if not is_conditional or trace.tries or isinstance(error, Error):
        return error
    error = error() if isinstance(error, type) else error
    _check(-ONE, type(error).__name__, str(error))
    return Jump()


def require(condition: Any, message: Callable[[], Any]) -> None:
    margin = current().dialect.condition(condition)
    if margin is False:
        raise raised(AssertionError(message()))
    if margin is not True:
        _check(margin, "AssertionError", str(message()))


def _check(margin: Expr, kind: str, text: str) -> None:
    trace = current()
    pieces = trace.pieces(f"{kind}: {text}" if text else kind)
    values = [trace.dialect.index(value) for value, _ in pieces[1::2]]
    pieces[::2] = [piece.replace("{", "{{").replace("}", "}}") for piece in pieces[::2]]
    pieces[1::2] = ["?" if value is None else "{}" for value in values]
    trace.builder.add(Check(margin, "".join(pieces), tuple(value for value in values if value is not None)))


class Shielded:
    """A context manager, to which `break`, `continue` and `return` do not look like exceptions."""

    def __init__(self, manager: Any) -> None:
        self.manager = manager
        self.block = current().block

    def __enter__(self) -> Any:
        return self.manager.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if isinstance(error, Jump):
            self.manager.__exit__(None, None, None)
            return False
        trace = current()
        is_handled = self.manager.__exit__(kind, error, traceback)
        if error and is_handled and trace.block is not self.block:
            trace.failure = caught_in_region(error)
        return is_handled
