"""Runs cases in eager mode and through the back end, and compares all that a caller can see."""

import contextlib
import traceback
from dataclasses import dataclass, field

import torch
from support.graphs import as_graph
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from tilewright.reporting.explanation import GraphReport
from tilewright.runtime import events
from tilewright.torch._backend.entry import backend

RIGHT, WRONG = "right", "wrong"
# PyTorch's tracing alone, with its own kernels, fails or gives what we give.
UNTRACEABLE, AS_TRACED = "untraceable", "as traced"
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3}
TOLERANCE = 2e-5


@dataclass
class Outcome:
    results: list
    gradients: list
    # All the memory of each argument, after the call.
    memories: list


@dataclass
class Verdict:
    case: object
    outcome: str
    detail: str = ""


@dataclass
class Division(events.Observer):
    """How many nodes of a forward the back end has kept, and what it has left to PyTorch."""

    kept: int = 0
    left: set = field(default_factory=set)

    def traced(self, report):
        if isinstance(report, GraphReport):
            self.kept += 0 if report.name.endswith("_backward") else report.operators
            self.left |= {(entry.operator, entry.reason) for entry in report.left}


def _eager(function, tensors):
    return function


def _ours(function, tensors):
    """With no Dynamo, which would take most of the time."""
    return backend(as_graph(function, tensors), tensors)


def _traced(function, tensors):
    compiler = aot_autograd(fw_compiler=lambda graph, _: torch._functorch.aot_autograd.make_boxed_func(graph))
    return compiler(as_graph(function, tensors), tensors)


def _dynamic(function, tensors, compiler=backend):
    torch._dynamo.reset()
    graph = as_graph(torch._dynamo.allow_in_graph(function), tensors)
    return torch.compile(graph, backend=compiler, dynamic=True)


def _traced_dynamically(function, tensors):
    return _dynamic(function, tensors, "aot_eager")


def _copy(x, dtype=None):
    """With the same strides, and the same neighbours in memory."""
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
    memory = memory.to(dtype if dtype and x.is_floating_point() else x.dtype, copy=True)
    return memory, torch.empty(0, dtype=memory.dtype).set_(
        memory.untyped_storage(), x.storage_offset(), x.shape, x.stride()
    )


def _results(returned):
    return [x for x in tree_leaves(returned) if isinstance(x, torch.Tensor)]


def _direction(result):
    """The same for a result of any float dtype."""
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    return weights.bfloat16().to(result.dtype)


def run(cases, prepare, dtype=None):
    """The outcome of each case, from one call of all of them."""
    copies = [[_copy(x, dtype) for x in case.tensors] for case in cases]
    inputs = [
        [copy.requires_grad_(case.needs_gradients and x.requires_grad) for x, (_, copy) in pairs]
        for case, pairs in (
            (c, zip(c.tensors, own, strict=True)) for c, own in zip(cases, copies, strict=True)
        )
    ]
    counts = []

    def together(*tensors):
        rest = iter(tensors)
        results = [_results(case(*(next(rest) for _ in case.tensors))) for case in cases]
        counts[:] = map(len, results)
        return tuple(x for own in results for x in own)

    flat = [x for own in inputs for x in own]
    function = prepare(together, flat)
    torch.manual_seed(0)
    results = list(function(*flat))
    ends = [x for x in results if x.requires_grad and x.layout is torch.strided]
    if ends:
        torch.autograd.backward(ends, list(map(_direction, ends)))
    rest = iter(results)
    return [
        Outcome([next(rest).detach() for _ in range(count)], [x.grad for x in own], [m for m, _ in pairs])
        for count, own, pairs in zip(counts, inputs, copies, strict=True)
    ]


def _strides(x):
    is_strided = x.layout is torch.strided and x.numel()
    return [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1] if is_strided else []


def _differs(got, want, exact):
    """An element may also be as near to the float64 result as eager mode's are, within a factor of two."""
    got, want = (torch.zeros_like(y) if x is None else x for x, y in ((got, want), (want, got)))
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype} {tuple(got.shape)}, not {want.dtype} {tuple(want.shape)}"
    got, want = (x.to_dense() for x in (got, want))
    if got.is_floating_point() or got.is_complex():
        tolerance, wide = (
            TOLERANCES.get(got.dtype, TOLERANCE),
            torch.cdouble if got.is_complex() else torch.double,
        )
        got, want = got.to(wide), want.to(wide)
        sizes = want[want.isfinite()].abs()
        slack = tolerance * max(float(sizes.median()) if sizes.numel() else 0, 0.1)
        is_near = torch.isclose(got, want, tolerance, slack, equal_nan=True)
        if exact is not None and exact.shape == want.shape and exact.numel():
            slack += 2 * float((want - exact).abs().nan_to_num(0, 0).max())
            is_near |= torch.isclose(got, exact.to(wide), tolerance, slack, equal_nan=True)
    else:
        is_near = got == want
    if is_near.all():
        return ""
    got, want = got[~is_near], want[~is_near]
    return f"has {got[:4].tolist()} for {want[:4].tolist()}, in {len(got)} places"


def difference(got, want, exact=None, strides=None):
    for part in ("results", "gradients", "memories"):
        own, wanted = getattr(got, part), getattr(want, part)
        if len(own) != len(wanted):
            return f"there are {len(own)} {part}, not {len(wanted)}"
        for n, (x, y) in enumerate(zip(own, wanted, strict=True)):
            if (x is not None or y is not None) and (
                why := _differs(x, y, exact and getattr(exact, part)[n])
            ):
                return f"{part}[{n}] {why}"
    for n, (x, y) in enumerate(zip(got.results, want.results, strict=True)):
        if _strides(x) not in (_strides(y), strides and strides[n]):
            return f"results[{n}] has the strides {x.stride()}, not {y.stride()}"
    return ""


def _attempt(function, *args):
    with contextlib.suppress(Exception):
        return function(*args)


def _declared_strides(case):
    """What Dynamo has told the code after the operator to expect."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return list(map(_strides, _results(case(*(mode.from_tensor(x.detach()) for x in case.tensors)))))


def _verdict(case, got, want):
    if not difference(got, want):
        return Verdict(case, RIGHT)
    [exact] = _attempt(run, [case], _eager, torch.float64) or [None]
    if not (why := difference(got, want, exact)):
        return Verdict(case, RIGHT)
    [traced] = _attempt(run, [case], _traced) or [None]
    is_as_traced = traced and not difference(got, traced, exact, _attempt(_declared_strides, case))
    return Verdict(case, AS_TRACED if is_as_traced else WRONG, why)


def judge(cases, is_dynamic=False):
    """Cases share a graph, unless one fails or is random. Those that eager mode refuses are left out."""
    prepare = _dynamic if is_dynamic else _ours
    wanted = [(case, outcome[0]) for case in cases if (outcome := _attempt(run, [case], _eager))]
    if len(wanted) > 1:
        outcomes = _attempt(run, [case for case, _ in wanted], prepare)
        if outcomes and torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state()):
            return [_verdict(case, got, want) for (case, want), got in zip(wanted, outcomes, strict=True)]
    return [_alone(case, want, prepare) for case, want in wanted]


def judge_refusal(case):
    if _attempt(run, [case], _eager) or not _attempt(run, [case], _ours):
        return Verdict(case, RIGHT)
    return Verdict(case, AS_TRACED if _attempt(run, [case], _traced) else WRONG, "eager mode raises an error")


def _alone(case, want, prepare):
    try:
        [got] = run([case], prepare)
    except Exception:
        is_traceable = _attempt(run, [case], _traced if prepare is _ours else _traced_dynamically)
        return Verdict(case, WRONG if is_traceable else UNTRACEABLE, traceback.format_exc())
    return _verdict(case, got, want)
