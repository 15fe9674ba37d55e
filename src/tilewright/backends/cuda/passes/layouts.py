"""Finds the loop nests of a grid, the size of its block, and how the threads share each nest."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from tilewright.analysis.lifetimes import Lifetimes
from tilewright.backends.cuda.passes.shared_memory import transposed_bytes
from tilewright.backends.cuda.schedule import WARP, Schedule
from tilewright.backends.loop_nests import Domain, LoopNest, plan_nests
from tilewright.backends.lowering import plan_segments
from tilewright.ir import ops
from tilewright.ir.ops import Grid, Op, Space
from tilewright.ir.placement import Layout

# A kernel with a scan or a sort has this many threads at least.
COLLECTIVE_THREADS = 256


@dataclass(frozen=True)
class ThreadPlan:
    grid: Grid
    schedule: Schedule
    threads: int
    # The loop nests of each segment, by its first op.
    segments: dict[Op, list[LoopNest]]
    layouts: dict[Domain, Layout]
    lifetimes: Lifetimes


def assign_layouts(grid: Grid, schedule: Schedule) -> ThreadPlan:
    plan = partial(plan_nests, save_broadcasts=False, transposed_bytes=transposed_bytes())
    if schedule.fragments:
        plan = partial(plan, domain_of=schedule.fragments.domain_of)
    segments = plan_segments(grid, plan)
    domains = [nest.domain for nests in segments.values() for nest in nests]
    has_collectives = any(isinstance(op, ops.Scan | ops.Sort) for op in ops.walk(grid.body))
    threads = schedule.block_threads(domains, COLLECTIVE_THREADS if has_collectives else WARP)
    layouts = {domain: schedule.layout(domain, threads) for domain in domains}
    lifetimes = Lifetimes(grid.body, Space.SCRATCH, schedule.assumptions)
    return ThreadPlan(grid, schedule, threads, segments, layouts, lifetimes)
