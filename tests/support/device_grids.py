"""Small grids, written as IR, and what CUDA's passes make of them."""

import numpy as np

from tilewright.backends.cuda.chips import Chip
from tilewright.backends.cuda.knobs import Knobs
from tilewright.backends.cuda.passes.pipeline import run_device_passes
from tilewright.backends.cuda.schedule import Schedule
from tilewright.interpreter.device import interpret_planned
from tilewright.ir import dtypes, maps, ops
from tilewright.ir.assumptions import Assumptions
from tilewright.ir.builder import Builder
from tilewright.ir.index import Unknown, as_expr, dense_strides
from tilewright.ir.operators import OPERATORS
from tilewright.ir.verifier import verify


def buffer(name, *shape, dtype=dtypes.float32, space=ops.Space.ARGUMENT):
    shape = tuple(map(as_expr, shape))
    return ops.Buffer(name, dtype, shape, dense_strides(shape), space, 16)


def scratch(name, *shape, dtype=dtypes.float32):
    return buffer(name, *shape, dtype=dtype, space=ops.Space.SCRATCH)


def at(shape, index):
    """The map of that shape whose index is `index(*coordinates)`."""
    shape = tuple(map(as_expr, shape))
    return maps.IndexMap(shape, tuple(map(as_expr, index(*maps.coordinates(shape)))))


def tiles(name, extent, tile=1):
    return ops.Tiling(name, as_expr(extent), tile)


def centred_rows(width):
    """`y[i] = x[i] - max(x[i])`"""
    x, y, rows, code = buffer("x", 2, width), buffer("y", 2, width), tiles("i", 2), Builder()
    row = at([width], lambda j: (rows.start, j))
    value = code.add(ops.Load(x, row))
    peak = code.add(ops.Reduce(value, OPERATORS["maximum"], (0,), ops.Order.INTERLEAVED))
    code.add(ops.Store(y, row, code.apply("subtract", value, peak)))
    return ops.Grid((rows,), tuple(code.ops))


def matmul_loop():
    """`y = a @ b`, with a loop over K."""
    a, b = buffer("a", 16, 96, dtype=dtypes.float16), buffer("b", 96, 16, dtype=dtypes.float16)
    sums, k, code, body = scratch("sums", 16, 16), tiles("k", 96, 16), Builder(), Builder()
    code.store(sums, code.constant(0, dtypes.float32))
    left = body.add(ops.Load(a, at([16, 16], lambda i, j: (i, k.start + j))))
    right = body.add(ops.Load(b, at([16, 16], lambda i, j: (k.start + i, j))))
    body.store(sums, body.add(ops.Matmul(left, right, dtypes.float32, addend=body.load(sums))))
    code.add(ops.Loop(k, tuple(body.ops)))
    code.store(buffer("y", 16, 16), code.load(sums))
    return ops.Grid((), tuple(code.ops))


def matmul_in_memory():
    """`y = a @ b`, straight into `y`."""
    code = Builder()
    a, b = (code.load(buffer(name, 16, 16, dtype=dtypes.float16)) for name in "ab")
    code.store(buffer("y", 16, 16), code.add(ops.Matmul(a, b, dtypes.float32)))
    return ops.Grid((), tuple(code.ops))


def reversed_twice():
    """`s = x; t = 2 * s[::-1]; y = t[::-1] + s`, so that each thread reads what others wrote."""
    s, t, code, backwards = scratch("s", 256), scratch("t", 256), Builder(), at([256], lambda j: [255 - j])
    code.store(s, code.load(buffer("x", 256)))
    code.store(t, code.apply("add", *[code.add(ops.Load(s, backwards))] * 2))
    code.store(buffer("y", 256), code.apply("add", code.add(ops.Load(t, backwards)), code.load(s)))
    return ops.Grid((), tuple(code.ops))


def counter_read():
    """`n = count; count = 0`"""
    count, code = buffer("count", dtype=dtypes.int64), Builder()
    code.add(ops.Bind(Unknown("n"), code.load(count)))
    code.store(count, code.constant(0, dtypes.int64))
    return ops.Grid((), tuple(code.ops))


def running_sums():
    code = Builder()
    code.store(buffer("y", 1, 1024), code.add(ops.Scan(code.load(buffer("x", 1, 1024)), OPERATORS["add"], 1)))
    return ops.Grid((), tuple(code.ops))


def planned(grid, **knobs):
    """The result of each pass, by its name. Each keeps the rules of its stage."""
    results = list(run_device_passes(grid, Schedule(4, Assumptions(), Chip(90), Knobs(**knobs))))
    for result in results:
        verify([result.grid], result.stage)
    return {result.name: result for result in results}


def interpreted(grid):
    """`y`, for arguments of small integers."""
    random = np.random.default_rng(0)
    given = sorted((b for b in ops.buffers([grid]) if b.space is ops.Space.ARGUMENT), key=lambda b: b.name)
    memory = {
        b.name: random.integers(9, size=[n.constant for n in b.shape]).astype(b.dtype.numpy) for b in given
    }
    interpret_planned([grid], memory, {})
    return memory["y"]
