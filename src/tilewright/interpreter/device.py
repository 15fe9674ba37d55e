"""Runs kernels that have been planned for a GPU, where a wrong slot, wait or offset gives a wrong number."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tilewright.interpreter.cooperative import Coroutine
from tilewright.interpreter.evaluate import Machine
from tilewright.interpreter.places import Place
from tilewright.ir import device, ops
from tilewright.ir.bounds import capacity
from tilewright.ir.functions import inlined
from tilewright.ir.operators import Array
from tilewright.ir.ops import Buffer, Op
from tilewright.ir.placement import Shared


def interpret_planned(body: Iterable[Op], memory: Mapping[str, Array], scalars: Mapping[str, Any]) -> None:
    """Like `interpret`. All threads of a block run as one, so a missing barrier does not show."""
    _Block(memory, scalars).start(inlined(tuple(body)))


class _Block(Machine):
    # The slot and the value of each copy that has not landed, by group; the last group is still open.
    groups: list[list[tuple[Array, Array]]]

    def scratch_of(self, grid: ops.Grid) -> list[Buffer]:
        regions = (op for op in ops.walk(grid.body) if isinstance(op, device.Allocate))
        return [*super().scratch_of(grid), *(buffer for region in regions for buffer in region.buffers)]

    def allocate(self, buffers: Iterable[Buffer]) -> None:
        """Buffers with an offset are views of one array of bytes."""
        places = {b: b.placement.bytes if isinstance(b.placement, Shared) else range(0) for b in buffers}
        super().allocate(buffer for buffer, place in places.items() if not place)
        shared = np.full(max((place.stop for place in places.values()), default=0), 0xFF, np.uint8)
        for buffer, place in places.items():
            if place:
                self.memory[buffer.name] = self._view(buffer, shared[place.start : place.stop])

    def _view(self, buffer: Buffer, own: Array) -> Array:
        shape = list(self.sizes(tuple(map(capacity, buffer.shape))))
        strides = [stride * buffer.dtype.itemsize for stride in self.sizes(buffer.strides)]
        if shape and strides[0]:  # a guard may hold its rows to fewer than its capacity
            shape[0] = min(shape[0], len(own) // strides[0])
        return np.ndarray(shape, buffer.dtype.numpy, own, strides=strides)

    def run_tile(self, grid: ops.Grid) -> Coroutine:
        self.groups = [[]]
        return super().run_tile(grid)

    def control(self, op: Op) -> Coroutine:
        if isinstance(op, device.Allocate):
            for buffer in op.buffers:
                _fill_with_ones(self.memory[buffer.name])
        if isinstance(op, device.Allocate | device.ThreadNest):
            yield from self.run(op.body)
        else:
            yield from super().control(op)

    def execute(self, op: Op, *operands: Array) -> None:
        match op:
            case device.SharedCopy():
                slot = self.memory[op.buffer.name][self.integer(op.slot)]
                _fill_with_ones(slot)
                if op.is_asynchronous:
                    self.groups[-1].append((slot, operands[0]))
                else:
                    _land(slot, operands[0])
            case device.CommitCopies():
                self.groups.append([])
            case device.WaitCopies():
                done = len(self.groups) if op.latest is None else max(len(self.groups) - 1 - op.latest, 0)
                for group in self.groups[:done]:
                    for copy in group:
                        _land(*copy)
                self.groups = self.groups[done:] or [[]]
            case device.ReleaseSlot():
                _fill_with_ones(self.memory[op.buffer.name])
            case device.Clear():
                self.memory[op.buffer.name][...] = 0
            case _:
                super().execute(op, *operands)

    def load(self, op: ops.Read, source: Array, place: Place) -> Array:
        value = super().load(op, source, place)
        if (
            not isinstance(op, device.CachedLoad)
            or not op.cache
            or not (cache := self.array(op.cache)[0]).size
        ):
            return value
        at = np.broadcast_to(self.over(op.shape, op.map.index[-1] - op.first), value.shape)
        is_cached = (at >= 0) & (at < len(cache))
        return np.where(is_cached, cache[at.clip(0, len(cache) - 1)], value)


def _land(slot: Array, value: Array) -> None:
    slot[...] = 0
    slot[tuple(map(slice, value.shape))] = value


def _fill_with_ones(array: Array) -> None:
    """Sets every bit, which gives NaN in every float dtype."""
    array.view(f"u{array.itemsize}")[...] = 1 if array.dtype == bool else 256**array.itemsize - 1
