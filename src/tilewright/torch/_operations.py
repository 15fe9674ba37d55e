"""A kernel as PyTorch sees it: a function from a flat list of tensors and numbers to new tensors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.errors import Error, StagingError
from tilewright.ir import ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.dtypes import DType
from tilewright.ir.program import Input
from tilewright.language.products import products_in
from tilewright.passes.simplify import simplify
from tilewright.runtime.constants import snapshot
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.family import Family, bounded
from tilewright.runtime.signature import Call, Returned, Role, Staged, frozen_constants, specialise
from tilewright.runtime.tensors import PYTORCH
from tilewright.runtime.trees import Tree
from tilewright.torch import _symbolic
from tilewright.torch._outlines import Outline

# An input of each role, for where only its type counts. A tracer may be running, and must not see the tensor.
with torch.utils._python_dispatch._disable_current_modes():
    BLANKS = {Role.TENSOR: torch.empty(0, device="cpu"), Role.INTEGER: 0, Role.FLOAT: 0.0}


class Abstract(NamedTuple):
    """As much of a tensor as staging needs."""

    shape: tuple[Any, ...]
    dtype: Any


@dataclasses.dataclass(frozen=True)
class BoxedFloat:
    """A float argument in a 0-d tensor, which is the only way for a compiled graph to let it vary."""

    tensor: torch.Tensor


class Options(NamedTuple):
    # For each leaf of the arguments, the number of its input, or `None` for a constant.
    slots: tuple[int | None, ...]
    # The dtype of matrix products under autocast.
    products: DType | None = None
    # Tensors that were not saved for a backward, and have a shape but no contents.
    absent: tuple[int, ...] = ()


class Operation:
    """A kernel with its constants and the structure of its arguments fixed. The rest are its *inputs*."""

    def __init__(
        self, dispatcher: Dispatcher, family: Family, constants: Sequence[Any], options: Options
    ) -> None:
        self.dispatcher, self.family, self.constants, self.options = dispatcher, family, constants, options
        self.name = dispatcher.name
        count = max((slot + 1 for slot in options.slots if slot is not None), default=0)
        self.first_leaves = [options.slots.index(number) for number in range(count)]
        self.names = [family.names[leaf] for leaf in self.first_leaves]
        self.roles = [family.roles[leaf] for leaf in self.first_leaves]
        self.tensors, self.integers, self.floats = (
            [number for number, role in enumerate(self.roles) if role is wanted]
            for wanted in (Role.TENSOR, Role.INTEGER, Role.FLOAT)
        )
        self._template = list(zip(options.slots, constants, strict=True))
        self._variations: dict[Options, Operation] = {options: self}
        self._outlines: dict[Hashable, list[Outline]] = {}
        self._by_sizes: dict[Hashable, Outline] = {}

    @classmethod
    def of(cls, dispatcher: Dispatcher, family: Family, leaves: Sequence[Any]) -> Operation:
        """The same one whatever the types of the tensors, as tracers pass through several."""
        frozen = frozen_constants(family.names, family.roles, leaves)
        key = (*dispatcher.trees[family], *family.roles, *frozen)
        if key not in dispatcher.operations:
            numbers = iter(range(len(leaves)))
            slots = tuple(None if role is Role.CONSTANT else next(numbers) for role in family.roles)
            constants = [snapshot(x) if slot is None else None for slot, x in zip(slots, leaves, strict=True)]
            bounded(dispatcher.operations).setdefault(key, cls(dispatcher, family, constants, Options(slots)))
        operation: Operation = dispatcher.operations[key]
        return operation

    def varied(self, **changes: Any) -> Operation:
        options = self.options._replace(**changes)
        if options not in self._variations:
            other = Operation(self.dispatcher, self.family, self.constants, options)
            other._variations = self._variations
            self._variations.setdefault(options, other)
        return self._variations[options]

    def leaves(self, inputs: Sequence[Any]) -> list[Any]:
        return [constant if slot is None else inputs[slot] for slot, constant in self._template]

    def values(self, inputs: Sequence[Any]) -> list[Any]:
        """One for each of the kernel's parameters."""
        return self.dispatcher.values(self.family, self.leaves(inputs))

    def run(self, outline: Outline, inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        """On real tensors, and unseen by PyTorch."""
        if self.floats and type(inputs[self.floats[0]]) is BoxedFloat:
            inputs = [x.tensor.item() if type(x) is BoxedFloat else x for x in inputs]
        # A width that is returned is a result only while it is symbolic, so that has to be as in the outline.
        family = self._for_any_width if outline.may_return_width else self._for_each_width
        results: tuple[torch.Tensor, ...] = family.call(*self.leaves(inputs))
        return results

    def key(self, inputs: Sequence[Any]) -> Hashable:
        """All that staging can see of the inputs. It cannot be hashed if a size is symbolic."""
        return *[(inputs[n].shape, inputs[n].dtype) for n in self.tensors], *[
            inputs[n] for n in self.integers
        ]

    def outline(self, inputs: Sequence[Any]) -> Outline:
        """With symbolic sizes, this adds the guards that keep it true."""
        key = self.key(inputs)
        try:
            outline = self._by_sizes.get(key)
        except TypeError:
            outline = self.outline(self.example(inputs))
            _symbolic.guard(outline, inputs)
            return outline
        if outline is None or outline.is_outdated():
            bounded(self._by_sizes)[key] = outline = self._find(self.example(inputs))
        return outline

    def example(self, inputs: Sequence[Any]) -> list[Any]:
        """Inputs with plain ints for sizes, and no memory."""
        example: list[Any] = [0.0] * len(inputs)
        for number in self.tensors:
            example[number] = Abstract(tuple(map(_symbolic.hint, inputs[number].shape)), inputs[number].dtype)
        for number in self.integers:
            example[number] = _symbolic.hint(inputs[number])
        return example

    def _find(self, example: list[Any]) -> Outline:
        kind = tuple((len(example[number].shape), example[number].dtype) for number in self.tensors)
        known = self._outlines[kind] = [
            each for each in self._outlines.get(kind, ()) if not each.is_outdated()
        ]
        if found := next((outline for outline in known if outline.fits(example)), None):
            return found
        try:
            outline = self.new_outline(example, any_width=True)
        except Error:
            outline = None  # the function may need its width to be a real `int`
        known.append(outline := outline or self.new_outline(example, any_width=False))
        return outline

    def new_outline(self, example: list[Any], *, any_width: bool) -> Outline:
        stand_ins = list(example)
        for number in self.tensors:
            shape, dtype = example[number]
            stand_ins[number] = PYTORCH.contiguous(self.names[number], shape, dtype, number)
        call = self.family.describe(self.leaves(stand_ins))
        outline = Outline(
            self,
            specialise(self.name, call, self._stage, 1, any_width=any_width),
            example,
            any_width=any_width,
        )
        self._check_absent(outline)
        return outline

    def _check_absent(self, outline: Outline) -> None:
        read = ops.read_buffers(simplify(outline.program.body)) if self.options.absent else set()
        for number in self.options.absent:
            if outline.buffers[number] in read:
                raise StagingError(
                    f"at these sizes `{self.name}` reads `{self.names[number]}`, which was not saved for it",
                    "compile with `dynamic=False`",
                )

    def _stage(self, call: Call, inputs: dict[int, Input], assumptions: Assumptions) -> Staged:
        with products_in(self.options.products):
            return self.family.stage(call, inputs, assumptions)

    @functools.cached_property
    def _for_each_width(self) -> Family:
        return self._unwatched(any_width=False)

    @functools.cached_property
    def _for_any_width(self) -> Family:
        return self._unwatched(any_width=True)

    def _unwatched(self, *, any_width: bool) -> Family:
        def stage(call: Call, inputs: dict[int, Input], assumptions: Assumptions) -> Staged:
            staged = self._stage(call, inputs, assumptions)
            numbers = tuple(range(len(staged.results)))
            flat = Tree(tuple, numbers, (None,) * len(numbers))
            return dataclasses.replace(staged, tree=flat, returned=list(map(Returned, numbers)))

        family, example = self.family, self.leaves([BLANKS[role] for role in self.roles])
        cast = f" with products in {self.options.products.name}" if self.options.products else ""
        origin = dataclasses.replace(family.origin, route=f"as a PyTorch operator{cast}")
        return Family(origin, stage, family.names, family.roles, example, family.invoke, any_width=any_width)
