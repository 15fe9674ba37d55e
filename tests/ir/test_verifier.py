"""The verifier rejects each breach of a stage's rules, and names the rule."""

import pytest

from tilewright.errors import InternalError
from tilewright.ir import maps, ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import float32, int64
from tilewright.ir.index import NEVER, ONE, Unknown, as_expr
from tilewright.ir.operators import OPERATORS
from tilewright.ir.ops import Buffer, Grid, Loop, Space, Tiling
from tilewright.ir.verifier import STAGED, verify
from tilewright.passes.stages import ISOLATED, LOWERED, ORDERED, TILED, UNMARKED

STAGES = [STAGED, UNMARKED, ORDERED, TILED, ISOLATED, LOWERED]
FOUR = as_expr(4)
X, Y = (Buffer(name, float32, (FOUR, FOUR), (FOUR, ONE), Space.ARGUMENT, 4) for name in "xy")
WHOLE, TILES = maps.identity(X.shape), Tiling("i", FOUR, 1)


def block(fill):
    fill(builder := Builder())
    return tuple(builder.ops)


def in_grid(fill):
    return (Grid((), block(fill)),)


def copy(b):
    b.store(Y, b.load(X))


def call(*buffers):
    function = ops.Function("f", (X, Y), block(copy), ())
    return (
        ops.Call(function, tuple(ops.Reference(buffer, maps.identity(buffer.shape)) for buffer in buffers)),
    )


def out_of_order():
    first, second = ops.Load(X, WHOLE), ops.Load(Y, WHOLE)
    return second, first


def entering():
    value = ops.Load(X, WHOLE)
    return value, Grid((), (ops.Store(Y, WHOLE, value),))


def for_a_library():
    view = ops.View(X, 0 * ONE, (ONE, FOUR, FOUR), (ONE, FOUR, ONE))
    library = ops.WholeMatmul(view, view, view, float32, False)
    return (Grid((), (ops.Check(NEVER, "no"),), library=library),)


def matmul(b, a):
    return b.add(ops.Matmul(a, b.load(X), float32))


BREACHES = {
    "operands come first": (STAGED, block(copy)[1:]),
    "an op stands in a block once": (STAGED, (ops.Constant(float32, 1.0),) * 2),
    "every unknown is bound": (STAGED, (ops.Iota(int64, (), Unknown("i").expr),)),
    "every axis is bound": (STAGED, (ops.Iota(int64, (), WHOLE.index[0]),)),
    "a break leaves a loop": (STAGED, (ops.Break(),)),
    "a break leaves a loop, and no grid": (STAGED, (Loop(TILES, (Grid((), (ops.Break(),)),)),)),
    "only a tile has scratch": (
        STAGED,
        block(lambda b: b.store(ops.local_buffer("s", float32, X.shape, Space.SCRATCH), b.load(X))),
    ),
    "one buffer has each name": (
        STAGED,
        block(lambda b: b.store(ops.local_buffer("x", float32, X.shape), b.load(X))),
    ),
    "a block's accesses are in the order": (STAGED, out_of_order()),
    "a stored value has the buffer's dtype": (STAGED, block(lambda b: b.store(X, b.constant(1, int64)))),
    "operands have one dtype": (STAGED, block(lambda b: b.apply("add", b.load(X), b.constant(1, int64)))),
    "each argument has its parameter's": (STAGED, call(X)),
    "only the host calls": (STAGED, (Grid((), call(X, Y)),)),
    "only the checker is given marks": (UNMARKED, (ops.Forget(X, WHOLE, "why"),)),
    "a buffer knows that it is passed": (UNMARKED, call(X, ops.local_buffer("t", float32, X.shape))),
    "arguments lie as their parameters do": (UNMARKED, call(X, X)),
    "a reduction has an order": (
        ORDERED,
        block(lambda b: b.add(ops.Reduce(b.load(X), OPERATORS["add"], (0,)))),
    ),
    "opaque ops, scatters and prints are in grids": (TILED, block(lambda b: matmul(b, b.load(X)))),
    "no value enters a region": (ISOLATED, entering()),
    "an opaque op reads matrices in memory": (
        ISOLATED,
        in_grid(lambda b: matmul(b, b.apply("negative", b.load(X)))),
    ),
    "only a store uses an opaque op": (
        ISOLATED,
        in_grid(lambda b: b.apply("negative", matmul(b, b.load(X)))),
    ),
    "a scalar is read from memory": (
        ISOLATED,
        block(lambda b: b.add(ops.Bind(Unknown("i"), b.constant(1, int64)))),
    ),
    "only kernels compute on tensors": (LOWERED, block(copy)),
    "no grid is within another": (LOWERED, (Grid((), in_grid(copy)),)),
    "a library's grid only stores": (LOWERED, for_a_library()),
}


@pytest.mark.parametrize("rule", BREACHES)
def test_a_breach_is_rejected_from_its_stage_on(rule):
    first, body = BREACHES[rule]
    for stage in STAGES[: STAGES.index(first)]:
        verify(body, stage)
    with pytest.raises(InternalError, match=f"in {first.name} IR, .* the rule that {rule}"):
        verify(body, first)
    with pytest.raises(InternalError):
        verify(body, LOWERED)


def test_a_lowered_program_keeps_the_rules_of_every_stage():
    for stage in STAGES:
        verify((Loop(TILES, (*in_grid(copy), ops.Break())), *call(X, Y)), stage)
