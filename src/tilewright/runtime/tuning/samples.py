"""A copy of one launch's memory, on which any variant of its program can be run, checked and timed."""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.analysis.work import sizes_of
from tilewright.backends.entry import MISMATCH
from tilewright.backends.target import UNTUNED, Tuning
from tilewright.ir import dtypes, ops
from tilewright.ir.dtypes import DType, Kind
from tilewright.ir.operators import Array
from tilewright.ir.program import Program
from tilewright.runtime.devices import PAGE_BYTES, Device, RawMemory
from tilewright.runtime.lowered import EntryPoint
from tilewright.runtime.recipes import Stager
from tilewright.runtime.tensors import TensorArgument, library_of

# What results hold before a run: a NaN in every float dtype, so that an element left unwritten shows.
POISON = 0xFF
# Two schedules may round differently by this many units in the last place: of a sum, or of a narrow result.
WIDE_UNITS, NARROW_UNITS = 256, 2
COMPARED_AT_ONCE = 1 << 22


class Refused(Exception):
    """The entry point was not made for the sample."""


class OtherResults(Refused):
    """A choice of tunables has changed more than the speed."""


class OverlappingArguments(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


@dataclass
class _Region:
    """Tensors whose memory overlaps or interleaves, and so is copied as one piece."""

    start: int
    end: int
    # Numbers of arguments.
    tensors: list[int]


def inspected(program: Program, launch: Sequence[Any]) -> dict[int, TensorArgument]:
    """The tensors among an entry point's arguments, but for the workspace."""
    given = enumerate(launch[: len(program.inputs) + len(program.results)])
    return {number: library.inspect("", x) for number, x in given if (library := library_of(x))}


class Sample:
    """A copy of a launch's memory, with the same strides, alignments, overlaps and aliases."""

    def __init__(
        self, program: Program, device: Device, launch: Sequence[Any], stager: Stager | None = None
    ) -> None:
        self.device, self._stager = device, stager
        # Calls that it stands for.
        self.weight = 1
        tensors, inputs = inspected(program, launch), len(program.inputs)
        self._arguments = [
            None if n in tensors else x for n, x in enumerate(launch[: inputs + len(program.results)])
        ]
        self._sizes = program.assumptions.example | sizes_of(
            program, [tensors.get(n, launch[n]) for n in range(inputs)]
        )
        self._program, self.tunables = program, program.assumptions.tunables.offered
        self._staged_for = [
            dataclasses.replace(tensors[n], value=None) if n in tensors else launch[n] for n in range(inputs)
        ]
        buffers = program.tensors | dict(enumerate(program.results, inputs))
        written, read = ops.written_buffers(program.body), ops.read_buffers(program.body)
        # The memory that a run changes, with what it held before, and the tensors there to compare.
        self._outputs: list[tuple[RawMemory, RawMemory | None, list[TensorArgument]]] = []
        self._inputs: list[RawMemory] = []
        self._updates = any(b in written and b in read for n, b in buffers.items() if n < inputs)
        # If so, what it does may depend on what an earlier run has left.
        self._follows_data = self._updates and any(map(_follows_data, ops.walk(program.code)))
        for region in _regions(tensors):
            start = region.start - region.start % PAGE_BYTES
            memory = device.allocate(region.end - start)
            changed = []
            for number in region.tensors:
                place = dataclasses.replace(
                    tensors[number], value=None, address=tensors[number].address - start
                )
                self._arguments[number] = device.tensor(
                    memory.address + place.address, place.dtype, place.shape, place.strides
                )
                if buffers[number] in written or number >= inputs:
                    changed.append(dataclasses.replace(place, dtype=buffers[number].dtype))
            # Results start as poison. Inputs that a run changes need a second copy, to reset them from.
            original = None
            if region.tensors[0] < inputs:
                original = device.allocate(memory.size) if changed else memory
            if original and region.end > region.start:
                device.copy(original.address + region.start - start, region.start, region.end - region.start)
            if changed:
                self._outputs.append((memory, original, changed))
            else:
                self._inputs.append(memory)
        self._workspace = device.allocate(0)

    @property
    def bytes(self) -> int:
        changed = (memory.size * (2 if original else 1) for memory, original, _ in self._outputs)
        return sum(memory.size for memory in self._inputs) + sum(changed)

    def free(self) -> None:
        pairs = (pair[:2] for pair in self._outputs)
        for memory in filter(None, (self._workspace, *self._inputs, *itertools.chain(*pairs))):
            memory.free()

    def program(self, tuning: Tuning = UNTUNED) -> Program:
        """A new program, as if staged for this call."""
        if self._stager and self._program.assumptions.tunables.offered:
            program = self._stager.for_launch(self._staged_for)(tuning).program
            if _footprint(program, program.assumptions.example) != _footprint(self._program, self._sizes):
                raise OtherResults("it returns or writes other tensors than it did")
            return program
        program = self._program.copy()
        program.assumptions.example = dict(self._sizes)
        return program

    def results(self, native: EntryPoint) -> list[Array]:
        """What one run leaves in each tensor that it writes."""
        arguments = self._arguments_for(native)
        self._reset()
        with self.device.launching():
            if status := native.entry(*arguments):
                native.raise_if_failed(status)
                raise (
                    Refused("the kernel refuses them") if status == MISMATCH else OverlappingArguments(status)
                )
        found = []
        for memory, _, tensors in self._outputs:
            content = self.device.read(memory)
            for t in (t for t in tensors if 0 not in t.shape):
                strides = [stride * t.dtype.itemsize for stride in t.strides]
                found.append(np.ndarray(t.shape, t.dtype.numpy, content, t.address, strides))
        return found

    def seconds(self, native: EntryPoint, calls: int) -> float:
        """The mean time of `calls` calls. A reset before each would leave all data in one core's cache."""
        arguments, entry, device = self._arguments_for(native), native.entry, self.device
        marks = []
        with device.launching():
            for _ in range(calls if self._follows_data else 1):
                if self._updates:
                    self._reset()
                start = device.mark()
                for _ in range(1 if self._follows_data else calls):
                    entry(*arguments)
                marks.append((start, device.mark()))
        return sum(device.seconds(start, end) for start, end in marks) / calls

    def _reset(self) -> None:
        for memory, original, _ in self._outputs:
            if original:
                self.device.copy(memory.address, original.address, memory.size)
            else:
                self.device.fill(memory.address, POISON, memory.size)

    def _arguments_for(self, native: EntryPoint) -> list[Any]:
        workspace = []
        if native.workspace_bytes is not None:
            size = int(native.workspace_bytes.evaluate(self._sizes))
            if size > self._workspace.size:
                self._workspace = self.device.allocate(size)
            workspace.append(self.device.tensor(self._workspace.address, dtypes.uint8, (size,)))
        return [*self._arguments, *workspace, ctypes.addressof(native.state)]


def _footprint(program: Program, sizes: dict[str, int]) -> Any:
    """The memory that a run writes. An entry point trusts its results to be large enough."""
    written = ops.written_buffers(program.body)
    results = [(b.dtype, [int(extent.evaluate(sizes)) for extent in b.shape]) for b in program.results]
    return results, [number for number, buffer in program.tensors.items() if buffer in written]


def _follows_data(op: ops.Op) -> bool:
    return isinstance(op, ops.Gather | ops.Scatter | ops.Sort) or (
        isinstance(op, ops.Bind) and not isinstance(op.source, ops.Iota)
    )


def _regions(tensors: dict[int, TensorArgument]) -> list[_Region]:
    regions: list[_Region] = []
    for (start, end), number in sorted((tensor.span, number) for number, tensor in tensors.items()):
        if regions and start < min(regions[-1].end, end):
            regions[-1].end = max(regions[-1].end, end)
            regions[-1].tensors.append(number)
        else:
            regions.insert(len(regions) if end > start else 0, _Region(start, end, [number]))
    return regions


def agree(got: Sequence[Array], expected: Sequence[Array]) -> bool:
    """Integers must be equal, and floats within the rounding that another order of a sum brings."""
    return all(_agrees(a.reshape(-1), b.reshape(-1)) for a, b in zip(got, expected, strict=True))


def _agrees(got: Array, expected: Array) -> bool:
    dtype = dtypes.as_dtype(got.dtype)
    bits = dtypes.UNSIGNED_OF_SIZE[dtype.itemsize].numpy
    for start in range(0, got.size, COMPARED_AT_ONCE):
        a, b = got[start : start + COMPARED_AT_ONCE], expected[start : start + COMPARED_AT_ONCE]
        differ = np.flatnonzero(a.view(bits) != b.view(bits))
        if differ.size and not (dtype.kind is Kind.FLOAT and _are_close(a[differ], b[differ], b, dtype)):
            return False
    return True


def _are_close(got: Array, expected: Array, neighbours: Array, dtype: DType) -> bool:
    """Compares with a tolerance. Near zero that follows the neighbours' size, to allow for cancellation."""
    tolerance = float(ml_dtypes.finfo(dtype.numpy).eps) * (WIDE_UNITS if dtype.bits >= 32 else NARROW_UNITS)
    with np.errstate(all="ignore"):
        sizes = np.abs(neighbours[:: neighbours.size // 4099 + 1].astype(np.float64))
        sizes = sizes[np.isfinite(sizes)]
        usual = float(np.median(sizes)) if sizes.size else 0.0
        a, b = got.astype(np.float64), expected.astype(np.float64)
        return bool(np.allclose(a, b, tolerance, tolerance * usual, equal_nan=True))
