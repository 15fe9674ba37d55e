"""Chooses what one sweep keeps for the next, so that it is not read or computed twice."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.backends.sweeps import WORTH_SAVING, Access, Domain, Sweep, cost, needed
from tilewright.ir.elements import Element
from tilewright.ir.index import Axis
from tilewright.ir.ops import Cast, Load, Store

# Reserves room to keep an element over a domain, or says that there is none.
Reserve = Callable[[Element, Domain], bool]


def keep_repeated(sweeps: list[Sweep], reserve: Reserve, *, loads: bool) -> None:
    """Keep costly elements, and with `loads` every load, that a later sweep over the same domain needs."""
    computed_in: dict[tuple[Domain, Element], Sweep] = {}
    for sweep in sweeps:
        lane = sweep.domain.lane
        if lane is None or sweep.domain.serial:
            continue
        for statement in sweep.statements:
            wanted = {statement.source}
            for node, operands in statement.graph.items():
                if node not in wanted or node in sweep.takes:
                    continue
                keeper = computed_in.get((sweep.domain, node))
                widens = (
                    isinstance(node.value, Cast) and node.value.to.itemsize > node.value.source.dtype.itemsize
                )
                if keeper and lane in node.axes and not (loads and widens):
                    below = [n for n in needed(statement.graph, node, sweep.takes) if lane in n.axes]
                    costly = cost(below) >= WORTH_SAVING or any(
                        _gathers(n, lane) for n in below if n not in statement.inputs
                    )
                    worthwhile = costly or (
                        loads and isinstance(node.value, Load) and node not in statement.inputs
                    )
                    if node in keeper.keeps or (worthwhile and reserve(node, sweep.domain)):
                        keeper.keeps += [node] * (node not in keeper.keeps)
                        sweep.takes.add(node)
                        continue
                wanted.update(operands)
        for node in sweep.evaluated():
            computed_in.setdefault((sweep.domain, node), sweep)


def _gathers(node: Element, lane: Axis) -> bool:
    return isinstance(node.value, Load) and Access(node.value, node.buffer_index).is_scattered_along(lane)


def load_ahead(sweeps: list[Sweep], reserve: Reserve) -> list[Sweep]:
    """Sweeps that come first and only load, so that all of a tile's reads are in flight together."""
    stores = [s.op for sweep in sweeps for s in sweep.statements if isinstance(s.op, Store)]
    ahead: dict[Domain, Sweep] = {}
    for sweep in sweeps:
        domain = sweep.domain
        if domain.lane is None or domain.serial:
            continue
        loader = ahead.setdefault(domain, Sweep(domain))
        for node in reversed(sweep.evaluated()):
            op = node.value
            if not isinstance(op, Load) or domain.lane not in node.axes:
                continue
            if any(store.buffer == op.buffer and store.serial < op.serial for store in stores):
                continue
            if node not in loader.keeps and reserve(node, domain):
                loader.keeps.append(node)
            if node in loader.keeps:
                sweep.takes.add(node)
    return [loader for loader in ahead.values() if loader.keeps]
