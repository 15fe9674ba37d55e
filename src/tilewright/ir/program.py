"""One specialisation of a function: what it is called with, what it assumes, and what it does."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from tilewright.ir.assumptions import Assumptions, Guard
from tilewright.ir.dtypes import DType
from tilewright.ir.functions import functions_in, inlined
from tilewright.ir.index import Expr, Symbol, as_expr, exact_quotient
from tilewright.ir.ops import Buffer, Op


@dataclass(frozen=True)
class TensorInput:
    """A tensor argument. Arguments that are the same view, and are written, share one `buffer`."""

    buffer: Buffer
    # The dtype that DLPack reports, which is a plain unsigned one for an `ml_dtypes` array.
    exported_as: DType


@dataclass(frozen=True)
class IntegerInput:
    value: Expr


@dataclass(frozen=True)
class FloatInput:
    name: str


Input = TensorInput | IntegerInput | FloatInput


class Field(NamedTuple):
    """An integer that a call supplies, and the expression that it must equal."""

    input: int
    part: Literal["value", "shape", "strides"]
    axis: int
    expr: Expr


@dataclass(frozen=True)
class Program:
    name: str
    inputs: tuple[Input, ...]
    results: tuple[Buffer, ...]
    body: tuple[Op, ...]
    assumptions: Assumptions

    @cached_property
    def code(self) -> tuple[Op, ...]:
        """The ops of its body, followed by those of each function."""
        return *self.body, *(op for function in functions_in(self.body) for op in function.body)

    def inlined(self) -> Program:
        return dataclasses.replace(self, body=inlined(self.body))

    def copy(self) -> Program:
        """Lowering adds guards to a program, so each lowering needs its own."""
        example, guards = dict(self.assumptions.example), dict(self.assumptions.guards)
        return dataclasses.replace(
            self, assumptions=dataclasses.replace(self.assumptions, example=example, guards=guards)
        )

    @property
    def tensors(self) -> dict[int, Buffer]:
        """The buffer of each input that is a tensor, by the input's number."""
        return {n: given.buffer for n, given in enumerate(self.inputs) if isinstance(given, TensorInput)}

    @cached_property
    def fields(self) -> list[Field]:
        """All integers that a call supplies.

        Strides come last, from the innermost on, so that a symbol is read from a size and not from a stride
        that repeats it.
        """
        fields = []
        for number, given in enumerate(self.inputs):
            if isinstance(given, IntegerInput):
                fields.append(Field(number, "value", 0, given.value))
            elif isinstance(given, TensorInput):
                fields += [Field(number, "shape", *entry) for entry in enumerate(given.buffer.shape)]
                strides = [Field(number, "strides", *entry) for entry in enumerate(given.buffer.strides)]
                fields += reversed(strides)
        return sorted(fields, key=lambda field: field.part == "strides")

    @cached_property
    def sources(self) -> dict[Symbol, tuple[Field, Expr]]:
        """For each symbol, a field that is a multiple of it, and the factor in terms of earlier symbols."""
        found: dict[Symbol, tuple[Field, Expr]] = {}
        for field in self.fields:
            match list(field.expr.terms.items()):
                case [((Symbol() as symbol,), factor)]:
                    found.setdefault(symbol, (field, as_expr(factor)))
        given = set(found)
        for field in self.fields:
            match [symbol for symbol in field.expr.symbols if symbol not in given]:
                case [quotient] if (divisor := exact_quotient(field.expr, quotient.expr)) is not None:
                    if quotient not in divisor.symbols:
                        found.setdefault(quotient, (field, divisor))
        return found

    @property
    def guards(self) -> list[Guard]:
        """What a call must satisfy so far: the lower bounds of the symbols, and then the assumptions."""
        bounded = (symbol for symbol in self.sources if math.isfinite(symbol.interval[0]))
        found = [Guard(symbol.expr - int(symbol.interval[0]), ">=") for symbol in bounded]
        found += (Guard(self.assumptions.resolve(x.expr), x.relation) for x in self.assumptions.guards)
        return [guard for guard in dict.fromkeys(found) if guard.expr.symbols]

    def symbol_values(self, read: Callable[[Field], int | None]) -> dict[str, int]:
        """Each symbol's value in a call. Where `read` gives `None`, a symbol keeps its compile-time value."""
        values: dict[str, int] = {}
        for symbol, (field, factor) in self.sources.items():
            given = read(field)
            known = self.assumptions.example[symbol.name]
            values[symbol.name] = known if given is None else given // (factor.evaluate(values) or 1)
        return values
