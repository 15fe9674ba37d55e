"""A grid as a CUDA kernel: a block runs one tile, step by step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tilewright.analysis.steps import backward_slice
from tilewright.backends.code import Variable, element_type, suffix
from tilewright.backends.cuda import opaque_ops
from tilewright.backends.cuda.assertions import assertion
from tilewright.backends.cuda.passes.barriers import Touch
from tilewright.backends.cuda.passes.matmuls import MANY_THREADS, matmuls_in, subdivide
from tilewright.backends.cuda.passes.operands import MatmulPrinter
from tilewright.backends.cuda.schedule import ACCESS_BYTES, WARP, Schedule
from tilewright.backends.cuda.segments import SegmentPrinter
from tilewright.ir import dtypes, ops
from tilewright.ir.bounds import upper_bound
from tilewright.ir.index import Expr, as_expr, minimum
from tilewright.ir.ops import Buffer, Grid, Op, Reduce, Space, Store, Value, View
from tilewright.ir.rewrite import exprs_of

# Scratch beyond this is in the workspace, so that a multiprocessor still has room for two blocks.
SHARED_BYTES = 112 << 10
TRANSPOSED_BYTES = 20 << 10
MIN_CACHED_BYTES = 8 << 10
# A kernel whose scratch is in the workspace runs this many blocks, each of which takes many tiles.
SPILLING_BLOCKS = 256
# CUDA's `printf` takes no more.
PRINTED_VALUES = 32


def plan_kernel(name: str, grid: Grid, schedule: Schedule) -> CudaKernel:
    """Few warps share the most of what they read from shared memory, but each needs more registers."""
    kernel = _plan(name, grid, schedule)
    if kernel.all_fit or not kernel.schedule.fragments or schedule.knobs.product_warps:
        return kernel
    knobs = dataclasses.replace(schedule.knobs, product_warps=MANY_THREADS // WARP)
    is_tall = any(rows.high > kernel.schedule.fragments.height for rows in kernel.schedule.fragments.rows)
    return _plan(name, grid, dataclasses.replace(schedule, knobs=knobs)) if is_tall else kernel


def _plan(name: str, grid: Grid, schedule: Schedule) -> CudaKernel:
    """A matmul whose destination turns out not to be in registers gets sums of its own."""
    in_memory: set[Buffer] = set()
    while True:
        kernel = CudaKernel(name, *subdivide(grid, schedule, in_memory))
        missing = {store.buffer for store, _ in matmuls_in([kernel.grid])} - kernel.held.keys()
        if not missing:
            return kernel
        assert not missing <= in_memory, "a piece is always in registers"
        in_memory |= missing


class CudaKernel(SegmentPrinter):
    def __init__(self, name: str, grid: Grid, schedule: Schedule) -> None:
        super().__init__(name, grid, schedule, min(TRANSPOSED_BYTES, SHARED_BYTES // 2))
        # Each reduction and each binding may have a small array of its own beside what is planned.
        arrays = sum(isinstance(s.op, Reduce) for nest in self.nests for s in nest.statements)
        arrays *= 2 if schedule.fragments else 1  # those loop nests are printed for full and for ragged tiles
        arrays += sum(isinstance(op, ops.Bind) for op in ops.walk(grid.body))
        self.shared_limit = schedule.chip.shared_bytes - arrays * self.threads // WARP * 16
        self.matmuls = MatmulPrinter(grid, schedule, self.held, self.barriers)
        for step in self.lifetimes.steps:
            if (op := step[0]) in self.segments:
                self.plan_segment(op)
        # A GPU has no instruction for these, so the host divides once for all threads.
        exprs = (self.tiles, *(expr for op in ops.walk([grid]) for expr in exprs_of(op)))
        divisions = (
            d for expr in exprs for d in expr.divisions if d.expr.is_fixed and d.right.constant is None
        )
        self.quotients = {self.code.fresh("quotient"): division for division in dict.fromkeys(divisions)}
        for parameter, division in self.quotients.items():
            self.code.remember(division, Variable(parameter))
        # The function of each scan and sort, and the scratch of those that need some.
        self.functions: dict[Op, str] = {}
        self.op_scratch: dict[Op, Buffer] = {}
        # For each loop that is open, what has been touched where a `break` leaves it.
        self.exits: list[set[Touch]] = []

    @property
    def blocks(self) -> Expr:
        return minimum(self.tiles, as_expr(SPILLING_BLOCKS)) if self.spills else self.tiles

    def print(self) -> str:
        code = self.code
        for step in self.lifetimes.steps:
            if isinstance(op := step[0], Store) and isinstance(op.value, ops.Scan | ops.Sort):
                self._plan_opaque_op(op, op.value)
        self._place_scratch()

        code.add(f"TW_ASSUME(tw_thread() < {self.threads});", "tw_await_previous_kernel();")
        loop = f"for (int64_t tile = tw_block(); tile < {code.index(self.tiles)}; tile += tw_blocks())"
        with code.block(loop if self.spills else ""):
            self.bind_tile()
            code.add(*["tw_let_next_kernel_start();"] * (self._first_step not in self.segments))
            self.print_block(self.grid.body)
            code.add(*["tw_barrier();"] * bool(self.spills))
        return self.code.text(
            f"TW_KERNEL({self.threads})", f"{self.name}({', '.join(self.parameters().values())})"
        )

    def parameters(self) -> dict[str, str]:
        return super().parameters() | {name: f"int64_t {name}" for name in self.quotients}

    def bind_tile(self) -> None:
        """A block's number has 32 bits, and dividing those is many times cheaper."""
        if self.spills:
            super().bind_tile()
            return
        rest, bindings = "tw_block()", []
        for tiling in reversed(self.grid.tilings):
            count = f"(uint32_t)({self.code.index(tiling.count)})"
            bindings.append((tiling, rest if tiling is self.grid.tilings[0] else f"{rest} % {count}"))
            rest += f" / {count}"
        for tiling, value in reversed(bindings):
            self.code.bind(tiling.counter, tiling.name, value)

    @property
    def _first_step(self) -> Op | None:
        return next((op for op in self.grid.body if ops.has_effect(op) and type(op) is not ops.Check), None)

    def _plan_opaque_op(self, store: Store, op: ops.Scan | ops.Sort) -> None:
        if isinstance(op, ops.Scan):
            function, size = opaque_ops.scan(op, self.view(store), self.threads, self.assumptions)
        else:
            function, size = opaque_ops.sort(op, self.threads, self.assumptions)
        self.functions[store] = function
        if size is None:
            return
        scratch = self.op_scratch[store] = ops.local_buffer(
            self.code.fresh("scratch"), dtypes.uint8, (size,), Space.SCRATCH
        )
        self.scratch_sizes[scratch] = size
        self.lifetimes.extend(scratch, store)

    def _place_scratch(self) -> None:
        """Registers, else shared memory, else the workspace."""
        self.matmuls.place(self.shared, self.shared_limit)
        limit = min(SHARED_BYTES, self.shared_limit)
        tiles = upper_bound(self.tiles)
        workers = as_expr(SPILLING_BLOCKS) if tiles is None else minimum(tiles, as_expr(SPILLING_BLOCKS))
        for buffer, size in sorted(self.scratch_sizes.items(), key=lambda entry: entry[1].high):
            if buffer in self.held:
                layout, along_lanes = self.held[buffer]
                sizes = f"[{layout.outer_steps}]" + f"[{layout.lane_steps}]" * along_lanes
                self.code.add(f"tw_{suffix(buffer.dtype)} {buffer.name}{sizes} = {{}};")
            elif buffer in self.lifetimes.spans:
                bound = self.assumptions.bound(size, limit)
                if bound is None or not self.shared.place(buffer, bound, max(limit, self.shared.bytes)):
                    self.spill(buffer, workers, "(int64_t)tw_block()")
        self._place_rows()
        for buffer, place in self.shared.places.items():
            kind = element_type(buffer.dtype)
            self.code.add(f"{kind} *const {buffer.name} = ({kind} *)(tw_shared_memory() + {place.start});")

    def _place_rows(self) -> None:
        """They share what is left."""
        kilobytes = self.schedule.knobs.row_cache_kilobytes
        limit = self.shared_limit if kilobytes is None else min(kilobytes << 10, self.shared_limit)
        for rows in (plan.rows for plan in self.plans.values()):
            for number, row in enumerate(rows):
                share = (limit - self.shared.bytes) // (len(rows) - number) // ACCESS_BYTES * ACCESS_BYTES
                if share >= MIN_CACHED_BYTES:
                    whole = self.assumptions.bound(row.wanted_bytes, share)
                    row.bytes, row.is_whole = whole or share, bool(whole)
                    self.shared.place(row.scratch, row.bytes, limit)

    def print_work(self, step: list[Op]) -> None:
        op, moment = step[0], self.lifetimes.moments[step[0]]
        for buffer, holding in self.held.items():
            # A ragged edge is not written, so its registers would keep what an earlier iteration left.
            if self.exits and holding.along_lanes and self.lifetimes.spans[buffer].start == moment:
                self.code.add(f"tw_clear({buffer.name});")
        if isinstance(op, ops.Check):
            failed = f"{self.code.fails(op.condition)} && tw_thread() == 0"
            self.code.add(assertion(failed, op.static_message, op.location))
        elif op in self.segments:
            self.print_segment(op, lets_next_kernel_start=op is self._first_step)
        elif isinstance(op, Store) and isinstance(op.value, ops.Matmul):
            self.matmuls.print_matmul(op, op.value)
        else:
            self.barriers.before(self._touches(step))
            if isinstance(op, ops.Print):
                self._print_text(op)
            else:
                assert isinstance(op, Store)
                self._print_opaque_op(op)

    def print_loop(self, loop: ops.Loop) -> None:
        """An iteration may follow anything that the iteration before it has done."""
        barriers, during = self.barriers, self.lifetimes.during(loop)
        with self.matmuls.around(loop):
            self.exits.append(set(barriers.pending))
            for step in self.lifetimes.steps:
                if self.lifetimes.moments[step[0]] in during and not step[0].blocks:
                    barriers.note(self._touches(step))
            super().print_loop(loop)
            barriers.note(self.exits.pop())

    def begin_iteration(self, loop: ops.Loop) -> None:
        self.matmuls.begin_iteration(loop)

    def branches(self, condition: str, has_otherwise: bool) -> Iterator[bool]:
        return self.barriers.branches(condition, has_otherwise)

    def print_break(self) -> None:
        self.exits[-1] |= self.barriers.pending
        super().print_break()

    def print_binding(self, binding: ops.Bind) -> None:
        self.barriers.before(self._touches([binding]))
        super().print_binding(binding)

    def read(self, view: View) -> str:
        return f"{view.buffer.name}[0][0]" if view.buffer in self.held else super().read(view)

    def bound_value(self, source: Value) -> str:
        """Were other tiles to write it meanwhile, threads that read it for themselves could part ways."""
        value, buffer = super().bound_value(source), self.view(source).buffer
        if buffer.space is Space.SCRATCH or buffer not in ops.written_buffers([self.grid]):
            return value
        self.code.add(f"TW_SHARED int64_t {(agreed := self.code.fresh('agreed'))};", depth=0)
        self.code.add(*["tw_barrier();"] * bool(self.exits), f"if (tw_thread() == 0) {agreed} = {value};")
        self.barriers.wait()
        return agreed

    def _touches(self, step: list[Op]) -> set[Touch]:
        """Everything in memory that a step may touch."""
        used, first = backward_slice(step), step[0]
        own = self.plans[first].memory if first in self.plans else filter(None, [self.op_scratch.get(first)])
        written = {*ops.written_buffers(used), *own}
        touches = [Touch(buffer, buffer in written) for buffer in (*ops.buffers(used), *written)]
        return {touch for touch in (*touches, *self.matmuls.touches(first)) if touch.buffer not in self.held}

    def _print_opaque_op(self, store: Store) -> None:
        op, scratch = store.value, self.op_scratch.get(store)
        source = self.view(op.operands[0])
        sizes = (*source.shape, op.count) if isinstance(op, ops.Sort) else source.shape
        arguments = [*map(self.code.index, sizes), *self.pointer_and_strides(source)]
        arguments += self.pointer_and_strides(self.view(store))
        if scratch:
            arguments += [scratch.name, *[self.code.index(scratch.shape[0])] * isinstance(op, ops.Sort)]
        self.code.add(f"{self.functions[store]}({', '.join(arguments)});")

    def _print_text(self, op: ops.Print) -> None:
        for first in range(0, len(op.texts), PRINTED_VALUES):
            values = op.values[first : first + PRINTED_VALUES]
            texts = (*op.texts[first : first + PRINTED_VALUES], "")[: len(values) + 1]
            arguments = self.print_format(dataclasses.replace(op, texts=texts, values=values))
            self.code.add(f"if (tw_thread() == 0) printf({', '.join(arguments)});")
