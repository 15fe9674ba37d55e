"""The function that is being staged: where its ops go, and how its errors are reported."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

from tilewright.errors import RAISED, Error, StagingError
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.bounds import upper_bound
from tilewright.ir.dtypes import DType
from tilewright.ir.index import Condition, Expr, Shape, Unknown
from tilewright.ir.location import Frame, Location, format_location
from tilewright.ir.ops import Bind, Buffer, If, Iota, Loop, Op, Space, Tiling, Value, local_buffer
from tilewright.runtime.argument_guards import ArgumentGuard, Formula
from tilewright.staging import program_limits
from tilewright.staging.blocks import Block, Nesting, Region, Segment
from tilewright.staging.dialect import Dialect

if TYPE_CHECKING:
    from tilewright.staging.copies import Copies
    from tilewright.staging.outside import Outside
    from tilewright.staging.torch_modes import StagedModes

T = TypeVar("T")
_PACKAGE = Path(__file__).parent.parent
_current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def is_user_code(code: CodeType) -> bool:
    """The operator library and the benchmarks are written in the language, so they count."""
    file = code.co_filename
    if not file.startswith((f"{_PACKAGE}/", "<tilewright ")):
        return True
    return file.startswith(f"{_PACKAGE}/ops/") or "/bench/" in file.removeprefix(str(_PACKAGE))


def _is_shown(code: CodeType) -> bool:
    return is_user_code(code) and code.co_filename != contextlib.__file__


class NotConstant(StagingError):
    """Python needs a value that only the running program has. Staging in another way may avoid that."""


def refusal(message: str, hint: str = "pass it as an argument") -> StagingError:
    return StagingError(message, hint)


def is_ours(frame: FrameType) -> bool:
    """Whether Tilewright's own code runs in it, and not the user's or another library's."""
    return type(frame.f_globals) is dict and frame.f_globals.get("__name__", "").startswith("tilewright.")


class Trace:
    # `stage.new_trace` adds these.
    outside: Outside
    carried: Copies
    modes: StagedModes

    def __init__(self, assumptions: Assumptions, dialect: Dialect, base: FrameType) -> None:
        self.assumptions = assumptions
        self.dialect = dialect
        self.builder = program_limits.LimitedBuilder(self.locate)
        # Whether functions run with their control flow rewritten, and those that could not.
        self.rewrites = False
        # Whether a plain function that it calls is rewritten too, or is just Python.
        self.rewrites_helpers = True
        self.unreadable: list[FunctionType] = []
        # Whether it has met a function that only works if it is rewritten, and what those became.
        self.wants_rewriting = False
        self.rewritten: dict[Any, Any] = {}
        # The call's own numbers and tensors, by the names that they have in a warm call.
        self.arguments: dict[str, Any] = {}
        self.written_arguments: set[str] = set()
        self.hashed_arguments: set[str] = set()
        # The name of the tensor that each storage is.
        self.leaves: dict[Any, str] = {}
        # What it assumes of those, in Python, and the classes that the tensors' libraries give to results.
        self.conditions: list[ArgumentGuard] = []
        self.tensor_classes: set[type] = set()
        # What `.shape` has given, as PyTorch's has a class of its own.
        self.shapes: dict[int, tuple[Any, ...]] = {}
        # The stand-ins whose `id` has been asked for.
        self.identified: list[Any] = []
        # How many checks of Python's numbers are left to run time, which unrolling would settle.
        self.number_checks = 0
        # Whether loops that compute Python numbers are unrolled, and whether one could have been.
        self.unrolls_numbers = False
        self.has_number_loop = False
        # How many copies of innermost bodies the unrolling of short loops has staged.
        self.copies = 0
        # The rewritten functions that are running, and the edges that have yet to reach their joins.
        self.functions: list[Any] = []
        self.edges: list[Any] = []
        # How many `try` statements are running, and an error that must not be lost to one of them.
        self.tries = 0
        self.failure: Error | None = None
        self.raised: list[Error] = []
        # Where each value was assigned.
        self.assignments: dict[tuple[int, str], tuple[Any, Location]] = {}
        # Told of each assignment to a function's parameter: its name, its argument, and the new value.
        self.on_rebinding: Callable[[str, Any, Any], None] | None = None
        # The run-time values that were formatted into strings, and the numbers of those that went astray.
        self._formatted: list[tuple[Any, str]] = []
        self._format_locations: list[Location] = []
        self.unprinted: set[int] = set()
        self._number_count = 0
        # The variable that is being given memory, as messages name it.
        self.carrying = ""
        # Where each unknown is defined.
        self.scopes: dict[str, Segment] = {}
        self._remembered: dict[Hashable, list[tuple[Segment, Any]]] = {}
        self._numbers = itertools.count()
        self._segments = itertools.count()
        self._base = base
        self._is_user: dict[CodeType, bool] = {}
        self.root = Block(Nesting.FUNCTION)
        self.enter(self.root)

    @property
    def block(self) -> Block:
        return self.segment.block

    @property
    def is_certain(self) -> bool:
        """Whether every call that gets no error comes to this point."""
        return all(block.is_entered and not block.is_left for block in self.block.outwards())

    def enter(self, block: Block) -> Segment:
        """Go on at the end of `block`, in a new segment."""
        self.segment: Segment = Segment(block, next(self._segments))
        block.items.append(self.segment)
        self.builder.ops = self.segment.ops
        return self.segment

    @contextmanager
    def at(self, segment: Segment) -> Iterator[None]:
        """Add to an earlier segment."""
        before, self.segment, self.builder.ops = self.segment, segment, segment.ops
        try:
            yield
        finally:
            self.segment, self.builder.ops = before, before.ops

    def open(self, make: Callable[..., Op], *blocks: Block) -> None:
        """Append a region, and enter its first block."""
        program_limits.check_regions(len(list(self.block.outwards())))
        self.block.items.append(Region(make, blocks, self.locate()))
        self.enter(blocks[0])

    def branch(self, condition: Condition, state: Any = None) -> Block:
        """Enter the first side of an `If`. Returns the other."""
        yes, no = (
            Block(Nesting.BRANCH, self.block, is_entered=False, condition=known, state=state)
            for known in (condition, ~condition)
        )
        self.open(functools.partial(If, condition), yes, no)
        return no

    @contextmanager
    def looping(self, count: Expr) -> Iterator[Expr]:
        """A loop of a dialect's own, which carries nothing but memory. Yields the number of the iteration."""
        home, tiling = self.block, Tiling(self.fresh("loop"), count, 1)
        self.open(functools.partial(Loop, tiling), Block(Nesting.LOOP, home, is_entered=False))
        self.scopes[tiling.name] = self.segment
        yield tiling.start
        self.enter(home)

    def bind(self, source: Value, **bounds: Any) -> Expr:
        variable = Unknown(self.fresh("read"), **bounds)
        self.scopes[variable.name] = self.segment
        self.builder.add(Bind(variable, source))
        return variable.expr

    def store_integer(self, buffer: Buffer, value: Expr) -> None:
        self.builder.store(buffer, self.builder.add(Iota(buffer.dtype, (), value)))

    def load_integer(self, buffer: Buffer, *, is_data: bool = True, **bounds: Any) -> Expr:
        return self.bind(self.builder.load(buffer), is_data=is_data, **bounds)

    def loops_since(self, segment: Segment) -> list[Block]:
        """The outermost loop that is being staged and began after `segment`, if there is one."""
        return [block for block in self.block.outwards(segment.block) if block.repeats][-1:]

    def knows(self, exprs: Shape, at: Segment) -> bool:
        return all(at.sees(self.scopes[unknown.name]) for expr in exprs for unknown in expr.unknowns)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for `key` before, if that is still in scope."""
        known = self._remembered.setdefault(key, [])
        for segment, made in reversed(known):
            if self.segment.sees(segment):
                return made  # type: ignore[no-any-return]
        known.append((self.segment, made := make()))
        return made

    def holds(self, formula: Formula, **objects: Any) -> bool:
        """Whether it is true of this call's arguments. The variant then takes only calls that agree."""
        condition = ArgumentGuard.observed(formula, self.arguments, self.assumptions, objects)
        self.conditions.append(condition)
        return condition.holds

    def fresh_number(self) -> int:
        """Counts a run-time number, which adds no op until it is read."""
        self._number_count += 1
        return self._number_count

    @property
    def progress(self) -> Hashable:
        """Stays the same for as long as only Python is at work."""
        return self.segment, len(self.segment.ops), self._number_count

    def placeholder(self, value: Any, spec: str) -> str:
        """The text of a run-time value, in which `pieces` finds it again."""
        self.unprinted.add(number := len(self._formatted))
        self._formatted.append((value, spec))
        self._format_locations.append(self.locate())
        return f"<run-time value {number}>"

    def pieces(self, text: str) -> list[Any]:
        """Text and run-time values in turn, the latter each with its format."""
        pieces: list[Any] = re.split(r"<run-time value (\d+)>", text)
        numbers = [int(number) for number in pieces[1::2]]
        self.unprinted.difference_update(numbers)
        pieces[1::2] = [self._formatted[number] for number in numbers]
        return pieces

    def lost_texts(self) -> list[tuple[Any, Location]]:
        """The values whose placeholders have gone into no message of the kernel's."""
        return [(self._formatted[number][0], self._format_locations[number]) for number in self.unprinted]

    def note(self, *event: Any) -> None:
        if self.rewrites:
            self.segment.events.append(event)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def new_buffer(self, dtype: DType, shape: Shape, space: Space) -> Buffer:
        return dataclasses.replace(
            local_buffer(self.fresh("local"), dtype, shape, space), label=self.carrying
        )

    def resolve(self, shape: Shape) -> Shape:
        return tuple(map(self.assumptions.resolve, shape))

    def show(self, shape: Shape | Expr) -> str:
        """Sizes as they are in the call being staged."""
        if not isinstance(shape, Expr):
            return f"({', '.join(map(self.show, shape))}{',' * (len(shape) == 1)})"
        if shape.is_fixed:
            return str(self.assumptions.value(shape))
        bound = upper_bound(shape)
        return "?" if bound is None else f"up to {self.assumptions.value(bound)}"

    def locate(self) -> Location:
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self._base:
            code = frame.f_code
            if code not in self._is_user:
                self._is_user[code] = _is_shown(code)
            if self._is_user[code]:
                frames.append(Frame(code, frame.f_lasti))
            frame = frame.f_back
        program_limits.check_calls(chain := tuple(reversed(frames)))
        return chain


def is_staging() -> bool:
    return _current.get() is not None


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise StagingError("this works only inside a kernel", "decorate the calling function with `@tw.jit`")
    return trace


@contextmanager
def suspended() -> Iterator[None]:
    """For code that runs as it would outside a kernel."""
    token, raised = _current.set(None), RAISED.set(None)
    try:
        yield
    finally:
        _current.reset(token)
        RAISED.reset(raised)


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """Whatever the code that is staged raises comes out as an `Error` that shows the user's lines."""
    token, raised = _current.set(trace), RAISED.set(trace.raised)
    try:
        yield
    except Error as error:
        error.where = error.where or _user_lines(error)
        raise
    except program_limits.Exceeded as exceeded:
        exceeded.error.where = _user_lines(exceeded)
        raise exceeded.error from None
    except RecursionError as cause:
        deep = StagingError("calls nest too deeply for Python in this kernel", program_limits.RECURSION_HINT)
        deep.where = _user_lines(cause)
        raise deep from None
    except Exception as cause:
        raise as_refusal(cause) from cause
    finally:
        _current.reset(token)
        RAISED.reset(raised)
        del trace._base
        trace.arguments = {}  # the trace is freed only by the collector


def as_refusal(cause: BaseException) -> Error:
    hint = "inside a kernel, tensors and run-time numbers work with operators and `tw` functions only"
    error = StagingError(
        f"{type(cause).__name__}: {cause}", None if isinstance(cause, ArithmeticError) else hint
    )
    error.where = _user_lines(cause)
    return error


def _user_lines(error: BaseException) -> str:
    frames, entry = dict[FrameType, Frame](), error.__traceback__
    while entry:
        # A loop raises its body's error again, which puts the frame in twice.
        if _is_shown(entry.tb_frame.f_code):
            frames[entry.tb_frame] = Frame(entry.tb_frame.f_code, entry.tb_lasti)
        entry = entry.tb_next
    return format_location(tuple(frames.values()))
