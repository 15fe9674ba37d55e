"""Gradients of kernels on NumPy arrays, by way of the interface that a framework uses."""

import numpy as np
import torch

import tilewright as tw
from tilewright.language.gradients import plan_gradient
from tilewright.language.invocation import tensors_in, with_tensors


def is_array(x):
    return isinstance(x, np.ndarray)


def call(function, *args, **kwargs):
    return function(*args, **kwargs)


class Gradients:
    """One call's outputs, and the gradients of its float tensors for fixed random ones of those."""

    def __init__(self, function, *args, run=call, wanted=None, **kwargs):
        self.kernel = function if hasattr(function, "lower") else tw.jit(function)
        self.arguments = args, kwargs
        self.tensors = tensors_in(self.arguments, is_array)
        floats = [n for n, x in enumerate(self.tensors) if tw.isdtype(x.dtype, "real floating")]
        self.wanted = floats if wanted is None else wanted
        self.plan = plan = plan_gradient(self.kernel, self.wanted, args, kwargs)
        self.outputs = self.outputs_at(self.tensors)
        random = np.random.default_rng(1)
        self.grads = tuple(
            random.standard_normal(y.shape).astype(y.dtype) if flows and n not in self.extra else None
            for n, (y, flows) in enumerate(zip(self.outputs, plan.differentiable, strict=True))
        )
        self.results = tuple(y if n in plan.saved_outputs else None for n, y in enumerate(self.outputs))
        # Whatever the plan does not ask for is spoilt.
        kept = [x if n in plan.saved else np.full_like(x, 77) for n, x in enumerate(self.tensors)]
        args, kwargs = with_tensors(self.arguments, kept, is_array)
        before = [x.copy() for x in kept]
        self.found = run(plan.backward, self.grads, self.results, *args, **kwargs)
        assert [x.tobytes() for x in kept] == [x.tobytes() for x in before]
        for number, gradient in zip(self.wanted, self.found, strict=True):
            assert (gradient.shape, gradient.dtype) == (
                self.tensors[number].shape,
                self.tensors[number].dtype,
            )

    def outputs_at(self, tensors):
        copies = {id(x): x.copy() for x in tensors}
        copies = [copies[id(x)] for x in tensors]
        args, kwargs = with_tensors(self.arguments, copies, is_array)
        returned = self.plan.forward(*args, **kwargs)
        distinct = {id(y): y for y in tensors_in(returned, is_array)}
        new = [y for y in distinct.values() if all(y is not x for x in copies)]
        # The numbers of the outputs that are only there to be saved.
        self.extra = range(len(new) - (0 if self.plan.forward is self.kernel else len(returned[1])), len(new))
        return [*new, *(copies[number] for number in self.plan.written)]

    def check_differences(self, step=1e-6):
        """Central differences along one random direction for each tensor. Use float64."""
        random = np.random.default_rng(2)
        for number in self.wanted:
            x = self.tensors[number]
            gradient = sum(g for n, g in zip(self.wanted, self.found, strict=True) if self.tensors[n] is x)
            direction = random.standard_normal(x.shape)
            moved = (np.asarray(x + sign * step * direction) for sign in (1, -1))
            after, before = (self.outputs_at([new if y is x else y for y in self.tensors]) for new in moved)
            terms = [g * (a - b) for g, a, b in zip(self.grads, after, before, strict=True) if g is not None]
            size = sum(np.abs(term).sum() for term in terms) / (2 * step)
            slope = sum(term.sum() for term in terms) / (2 * step)
            assert abs((gradient * direction).sum() - slope) <= 1e-6 * (1 + size), f"tensor {number}"
        return self

    def check_second_order(self):
        args, kwargs = self.arguments
        nothing = (None,) * len(self.grads)
        Gradients(self.plan.backward, self.grads, nothing, *args, **kwargs).check_differences()

    def check_against(self, reference, tolerance=1e-10):
        """`reference` is PyTorch code, which gets float64."""
        floats = [tw.isdtype(x.dtype, "real floating") for x in self.tensors]
        leaves = [
            torch.tensor(x.astype(np.float64), requires_grad=True) if is_float else torch.tensor(x)
            for x, is_float in zip(self.tensors, floats, strict=True)
        ]
        args, kwargs = with_tensors(self.arguments, leaves, is_array)
        outputs = tensors_in(reference(*args, **kwargs), torch.is_tensor)
        grads = [g for number, g in enumerate(self.grads) if number not in self.extra]
        pairs = [(y, g) for y, g in zip(outputs, grads, strict=True) if g is not None]
        expected = torch.autograd.grad(
            [y for y, _ in pairs],
            [leaves[number] for number in self.wanted],
            [torch.tensor(g.astype(np.float64)) for _, g in pairs],
            materialize_grads=True,
        )
        for got, want in zip(self.found, expected, strict=True):
            size = want[want.isfinite()].abs().mean().nan_to_num().item()
            np.testing.assert_allclose(got.astype(np.float64), want, rtol=tolerance, atol=tolerance * size)
        return self
