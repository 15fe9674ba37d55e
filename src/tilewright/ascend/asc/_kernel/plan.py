"""Stages a kernel as a grid of cores, for one set of constants and dtypes, and runs it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright import errors
from tilewright.ascend._timeline.launch import modelled
from tilewright.ascend._timeline.pipes import pipe_timeline
from tilewright.ascend.asc._dtypes import DataType, KnownTypes, native
from tilewright.ascend.asc._hardware.core import Core, Launch, Memory
from tilewright.ascend.asc._hardware.integers import NEVER, bound, cases, least, most
from tilewright.ascend.asc._hardware.windows import Window
from tilewright.ascend.asc._kernel.arguments import Arguments
from tilewright.ascend.asc._kernel.dialect import Asc
from tilewright.ascend.asc._values.records import Struct
from tilewright.ascend.asc._values.scalars import Scalar, converted
from tilewright.ascend.asc._values.tensors import GlobalAddress
from tilewright.ascend.asc.runtime import config
from tilewright.ir import dtypes, ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.index import as_expr
from tilewright.ir.location import Location
from tilewright.ir.program import FloatInput, Input, IntegerInput, TensorInput
from tilewright.reporting.timeline import Timeline
from tilewright.runtime.lowered import Lowered
from tilewright.runtime.origin import Origin
from tilewright.runtime.signature import Call, Role, Staged
from tilewright.runtime.variant_cache import VariantCache
from tilewright.staging.blocks import Block, Nesting
from tilewright.staging.stage import stage, until_settled
from tilewright.staging.trace import Trace, current

MAX_BLOCKS = 65535
CPU_ONLY = "an asc kernel runs only on the CPU"


class Plan:
    """The program's inputs are a status word, the number of blocks, the arrays, and then the numbers."""

    def __init__(
        self,
        function: Any,
        body: Callable[[dict[str, Any]], Any],
        example: Arguments,
        options: dict[str, Any],
        prints: bool,
    ) -> None:
        self._function, self._body = function, body
        self._launch = Launch(options, config._cube_cores(), prints)
        # The names of the arrays that the kernel writes, once that is known.
        self._written: set[str] | None = None
        # What staging needs of the launch that is under way, on each thread.
        self._latest = threading.local()
        leaves = self._leaves(1, example)
        names = [
            "status",
            "blocks",
            *(array.name for array in example.arrays),
            *example.number_names,
        ]
        roles = [
            {np.ndarray: Role.TENSOR, int: Role.INTEGER, float: Role.FLOAT}[type(leaf)] for leaf in leaves
        ]
        origin = Origin.of(function, "asc", {name: example.values[name] for name in example.constants})
        origin = dataclasses.replace(origin, hidden=1, is_hand_scheduled=True, why_cpu_only=CPU_ONLY)
        self._variant_cache = VariantCache(origin, self._stage, names, roles, leaves, tuple, any_width=True)

    def run(self, blocks: int, arguments: Arguments) -> Location:
        """Returns a line that ran past the end of its memory, if any did."""
        if not any(array.is_on_device for array in arguments.arrays):
            return self._run(blocks, arguments)
        from tilewright.ascend import npu

        overrun: Location = ()

        def run() -> None:
            nonlocal overrun
            overrun = self._run(blocks, arguments)

        npu.launch(run)
        return overrun

    def lower(self, blocks: int, arguments: Arguments) -> Lowered:
        self._latest.arguments = arguments
        try:
            return self._variant_cache.lower(self._leaves(blocks, arguments))
        finally:
            del self._latest.arguments

    def timeline(self, blocks: int, arguments: Arguments) -> Timeline:
        """Runs nothing, and changes no argument."""

        def model(*program: Any) -> Timeline:
            return pipe_timeline(*program, at_once=self._launch.most_blocks_at_once)

        leaves, self._latest.arguments = self._leaves(blocks, arguments), arguments
        return modelled(self._variant_cache, leaves, self._stage, model, is_checked=True)

    def _leaves(self, blocks: int, arguments: Arguments) -> list[Any]:
        return [
            np.zeros(1, np.int64),
            blocks,
            *(array.flat for array in arguments.arrays),
            *arguments.plain_numbers(),
        ]

    def _run(self, blocks: int, arguments: Arguments) -> Location:
        arguments.require_writable(self._written or ())
        overlaps = list(arguments.overlaps(self._written))
        for array in itertools.chain(*overlaps):
            array.separate()
        leaves, self._latest.arguments = self._leaves(blocks, arguments), arguments
        try:
            self._variant_cache.call(*leaves)
        finally:
            del self._latest.arguments
        written = self._written or set()
        # As on a card, the last of the arrays that overlap is what the host is left with.
        shared = {array.name for pair in overlaps if {x.name for x in pair} & written for array in pair}
        for array in arguments.arrays:
            if array.is_copy and array.name in written | shared and array.owner.flags.writeable:
                array.owner[...] = array.flat.reshape(array.owner.shape)
            if array.tensor is not None and array.name in written and not array.tensor.is_inference():
                sys.modules["torch"].autograd.graph.increment_version(array.tensor)
        return list(self._launch.sites)[site - 1] if (site := leaves[0][0]) else ()

    def _stage(self, call: Call, inputs: dict[int, Input], assumptions: Assumptions) -> Staged:
        arguments: Arguments = self._latest.arguments
        assumptions.unguarded.update(assumptions.example)
        run = functools.partial(self._grid, arguments, [*inputs.values()])
        staged, _ = until_settled(lambda: stage(run, assumptions, Asc()), self._launch.uses)
        stored = ops.written_buffers(staged.body)
        pairs = zip(arguments.arrays, list(inputs.values())[2:], strict=False)
        written = [
            array for array, given in pairs if isinstance(given, TensorInput) and given.buffer in stored
        ]
        self._written = {array.name for array in written} | (self._written or set())
        arguments.require_writable(self._written)
        problems = arguments.problems(self._written) if assumptions.is_checked else ()
        lints = tuple(
            ops.Lint(NEVER >= 0, rule, text, memory=text.split()[0], location=(arguments.caller,))
            for rule, text in problems
        )
        return dataclasses.replace(staged, body=(*lints, *staged.body))

    def _grid(self, arguments: Arguments, inputs: Sequence[Any], trace: Trace) -> None:
        trace.rewriting.is_on, trace.rewriting.includes_helpers = True, False
        status, blocks, *given = inputs
        (cubes, vectors), home = self._launch.group, trace.block
        groups = least(most(blocks.value, 1), MAX_BLOCKS)
        group, member = (
            ops.Tiling(trace.fresh("core"), count, 1) for count in (groups, as_expr(cubes + vectors))
        )
        trace.open(functools.partial(ops.Grid, (group, member)), Block(Nesting.GRID, home))
        trace.scopes |= dict.fromkeys((group.name, member.name), trace.segment)
        for is_cube in cases(cubes - 1 - member.start):
            sub_block = None if is_cube else bound(member.start - cubes, 0, vectors - 1)
            here = Core(
                self._launch, bound(groups), group.start, sub_block, ops.overlay(status.buffer, dtypes.int64)
            )
            trace.dialect.core = here  # type: ignore[attr-defined]
            with here.end:
                if self._body(_stand_ins(arguments, given)) is not None:
                    raise errors.StagingError("a kernel cannot return a value", "write it to global memory")
            for check in here.at_end:
                check()
        trace.enter(home)


def _stand_ins(arguments: Arguments, inputs: Sequence[Any]) -> dict[str, Any]:
    values = dict(arguments.values)
    values |= {name: current().outside.argument(values[name], name) for name in arguments.constants}
    for number, (array, given) in enumerate(zip(arguments.arrays, inputs, strict=False)):
        buffer = given.buffer
        memory = Memory(f"`{array.name}`", buffer, buffer.shape[0] * buffer.dtype.itemsize, number)
        values[array.name] = GlobalAddress._on(Window(buffer.dtype, (memory,), as_expr(number)))
    pairs = zip(arguments.numbers, inputs[len(arguments.arrays) :], strict=True)
    numbers = (_number(dtype, given) for (dtype, _), given in pairs)
    for name, value in values.items():
        if name not in arguments.constants and not isinstance(value, GlobalAddress):
            values[name] = value._rebuilt(numbers) if isinstance(value, Struct) else next(numbers)
    return values


def _number(dtype: DataType, given: IntegerInput | FloatInput) -> Scalar:
    if isinstance(given, IntegerInput):
        return Scalar(dtype, bound(given.value, *(native(dtype).limits if dtype.sizeof() < 8 else ())))
    return converted(
        Scalar(KnownTypes.float64, current().builder.add(ops.Parameter(dtypes.float64, given.name))), dtype
    )
