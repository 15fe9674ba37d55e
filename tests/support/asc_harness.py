"""Runs asc kernels natively or under the checker, and small pieces of code on tensors that are in UB."""

import contextlib
from dataclasses import dataclass

import numpy as np

from support.findings import checking
from tilewright.ascend import asc

MIX = asc.runtime.config.KernelType
VECCALC, ALL = asc.TPosition.VECCALC, asc.PipeID.PIPE_ALL


def errors(findings):
    return [
        f"{finding.rule.name}: {finding.message}" for finding in findings if finding.rule.severity == "error"
    ]


@contextlib.contextmanager
def running(way):
    """ "native", or "checked" with no error found."""
    with checking() if way == "checked" else contextlib.nullcontext([]) as found:
        yield
    assert not errors(found), errors(found)


def _padded(array):
    raw = array.reshape(-1).view(np.uint8)
    return np.concatenate([raw, np.zeros(-len(raw) % 32, np.uint8)])


def on_chip(*pieces):
    """Each piece is a function and its arrays. It gets them as local tensors; their contents are returned."""
    parts = [[_padded(array) for array in arrays] for _, *arrays in pieces]
    memory = np.concatenate([raw for part in parts for raw in part])
    layout, offset = [], 0
    for (_, *arrays), part in zip(pieces, parts, strict=True):
        sizes = [len(raw) for raw in part]
        layout.append(
            [(array.dtype, offset + sum(sizes[:at]), array.size) for at, array in enumerate(arrays)]
        )
        offset += sum(sizes)

    def tensors(whole, places):
        return [whole[start:].reinterpret_cast(asc.DataType(dtype.name)) for dtype, start, _ in places]

    def work(whole):
        for (function, *_), places in zip(pieces, layout, strict=True):
            locals_ = tensors(whole, places)
            for tensor, (_, _, size) in zip(locals_, places, strict=True):
                tensor.set_size(size)
            function(*locals_)

    @asc.jit
    def kernel(data, size: asc.ConstExpr):
        whole, buffer = asc.GlobalTensor(), asc.TBuf(VECCALC)
        whole.set_global_buffer(data)
        asc.TPipe().init_buffer(buffer, size)
        asc.data_copy(buffer.get(asc.uint8), whole, size)
        asc.pipe_barrier(ALL)
        work(buffer.get_with_offset(size, 0, asc.uint8))
        asc.pipe_barrier(ALL)
        asc.data_copy(whole, buffer.get(asc.uint8), size)

    kernel[1](memory, len(memory))
    return [
        [memory[start : start + size * dtype.itemsize].view(dtype) for dtype, start, size in places]
        for places in layout
    ]


@dataclass
class Case:
    """`function` gets `arrays` as local tensors, and must leave `expected` in the first."""

    name: str
    function: object
    arrays: tuple
    expected: np.ndarray
    tolerance: float = 0


def run_cases(way, cases):
    """All in one kernel, so that few are compiled."""
    with running(way):
        results = on_chip(*((case.function, *case.arrays) for case in cases))
    for case, (result, *_) in zip(cases, results, strict=True):
        expected = np.asarray(case.expected).astype(result.dtype).reshape(-1)
        if case.tolerance:
            np.testing.assert_allclose(
                result, expected, case.tolerance, case.tolerance / 16, err_msg=case.name
            )
        else:
            np.testing.assert_array_equal(result, expected, err_msg=case.name)


def global_tensor(address):
    tensor = asc.GlobalTensor()
    tensor.set_global_buffer(address)
    return tensor


def buffer_of(dtype, count):
    buffer = asc.TBuf(VECCALC)
    asc.get_tpipe_ptr().init_buffer(buffer, count * dtype.sizeof())
    return buffer.get(dtype)
