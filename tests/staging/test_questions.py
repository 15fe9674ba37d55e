"""A stand-in answers as the argument would have, and a refusal cannot be caught."""

import contextlib
import copy
import math
from collections.abc import Sized

import numpy as np
import pytest
import torch

import tilewright as tw

pytestmark = pytest.mark.usefixtures("interpreted")


def matched(x, n):
    match x, n:
        case torch.Tensor(), int():
            return 1
        case np.ndarray(), float():
            return 2
    return 3


QUESTIONS = [
    matched,
    lambda x, n: isinstance(x, torch.Tensor),
    lambda x, n: isinstance(x * 2, np.ndarray),
    lambda x, n: torch.is_tensor(x[1:]),
    lambda x, n: type(x) is np.ndarray,
    lambda x, n: type(n) is int,
    lambda x, n: type(x.shape[0]) is int,
    lambda x, n: (n > 1) is True,
    lambda x, n: x.dtype is (torch.float32 if torch.is_tensor(x) else np.dtype(np.float32)),
    lambda x, n: x.dtype in {torch.float32, np.dtype(np.float32)},
    lambda x, n: hasattr(x, "numpy"),
    lambda x, n: isinstance(x.shape, torch.Size),
    lambda x, n: type(x.dtype) is torch.dtype,
    lambda x, n: f"{x.dtype}" == "torch.float32",
    lambda x, n: isinstance(x[0], Sized),
]


@pytest.mark.parametrize("question", QUESTIONS)
def test_the_answer_is_pythons(question):
    kernel = tw.jit(lambda x, n: x * (1 + question(x, n)))
    for x, n in [(torch.ones(2), 3), (np.ones(2, np.float32), 0.5), (torch.ones(2, dtype=torch.float64), 0)]:
        assert kernel(x, n)[0] == 1 + question(x, n)


def test_two_arguments_may_be_one():
    kernel, a, b = tw.jit(lambda a, b: a * (2 if a is b else 3)), np.ones(2), np.ones(2)
    assert [kernel(*pair)[0] for pair in [(a, a), (a, b), (a, a[:]), (b, b)]] == [2, 3, 3, 2]


@pytest.mark.parametrize("x", [np.ones(2), torch.ones(2)], ids=["numpy", "torch"])
def test_a_shallow_copy_shares_as_its_library_does(x):
    def function(x):
        y = x * 1
        copy.copy(y)[0] = 5
        return y

    assert tw.jit(function)(x).tolist() == function(x).tolist()


@pytest.mark.parametrize("pick", [min, max])
@pytest.mark.parametrize("pair", [(math.nan, 1.0), (1.0, math.nan)])
def test_the_extreme_of_a_nan_depends_on_its_place(pick, pair):
    kernel = tw.jit(lambda x, a, b: (pick(x[0], x[1]), pick(a, b), pick(x)))
    np.testing.assert_equal(kernel(np.array(pair), *pair), (pick(pair),) * 3)


def test_a_type_that_depends_on_a_branch_is_refused():
    def function(x):
        total = 0
        if x[0] > 0:
            total = 0.5
        return x * isinstance(total, int)

    with pytest.raises(tw.StagingError, match="known only at run time"):
        tw.jit(function)(np.ones(2))


def catches_everything(x):
    try:
        return x * math.erf(x[0])
    except Exception:
        return x


def suppresses_everything(x):
    with contextlib.suppress(Exception):
        x = x * x.item(0)
    return x


@pytest.mark.parametrize("function", [catches_everything, suppresses_everything])
def test_a_refusal_cannot_be_caught(function):
    with pytest.raises(tw.StagingError):
        tw.jit(function)(np.ones(2))


def test_pythons_own_errors_can_be():
    def function(x, n):
        try:
            return x * (6 // n)
        except ZeroDivisionError:
            return -x

    kernel = tw.jit(function)
    assert [kernel(np.ones(1), n)[0] for n in (2, 0, 3)] == [3, -1, 2]


def test_a_case_that_is_a_bool():
    def function(x, n):
        match n > 2:
            case True:
                return x
            case False:
                return -x

    kernel = tw.jit(function)
    assert [kernel(np.ones(1), n)[0] for n in (3, 1)] == [1, -1]


def test_is_needs_the_source():
    namespace = {}
    exec("def same(a, b): return a * (a is b)\ndef given(a, b): return a * (b is None)", namespace)
    assert tw.jit(namespace["given"])(np.ones(1), None)[0] == 1
    with pytest.raises(tw.StagingError, match="needs the source of `same`"):
        tw.jit(namespace["same"])(np.ones(1), np.ones(1))


def test_a_loop_may_end_in_stop_iteration():
    def function(x):
        gains = iter([2, 3])
        with contextlib.suppress(StopIteration):
            while True:
                x = x * next(gains)
        return x

    assert tw.jit(function)(np.ones(1))[0] == 6


def test_an_object_with_operators_of_its_own():
    class Gain:
        def __init__(self, value):
            self.value = value

        def __rmul__(self, x):
            return x * self.value

        def __bool__(self):
            return self.value > 2

    kernel = tw.jit(lambda x, n: x * Gain(n) if Gain(n) else x)
    assert [kernel(torch.ones(1), n)[0] for n in (2, 3)] == [1, 3]


def test_containers_that_swap_are_still_the_same_objects():
    def function(x, iterations):
        a, b = {"sum": 0.0}, {"sum": 1.0}
        first = a
        for _ in range(iterations):
            a["sum"] += x[0]
            a, b = b, a
        return first["sum"]

    assert tw.jit(function)(np.ones(1), 18) == 9


def test_the_text_of_a_run_time_number_can_only_be_shown():
    assert tw.jit(lambda x, gain: print(f"gain {gain}") or x * gain)(np.ones(1), 2.0)[0] == 2
    with pytest.raises(tw.StagingError, match="makes text of a number"):
        tw.jit(lambda x, gain: x * {"gain 2.0": 5}.get(f"gain {gain}", 1))(np.ones(1), 2.0)


def test_an_element_of_an_array_is_no_key():
    with pytest.raises(tw.StagingError, match="cannot be a key"):
        tw.jit(lambda x: x * len({x[0], x[1]}))(np.ones(2))


def repeated():
    yield from [1.0, 1.0, 2.0]


@pytest.mark.parametrize("make", [lambda: iter([1.0, 1.0, 2.0]), repeated])
def test_a_branch_cannot_advance_an_iterator(make):
    def function(x):
        gains = make()
        next(gains)
        if x[0] > 0:
            next(gains)
        return x * next(gains)

    with pytest.raises(tw.StagingError, match="advances a"):
        tw.jit(function)(np.zeros(1))


WEIGHT = torch.ones(2)
TAGGED = torch.ones(2)
TAGGED.gain = 3
IN_A_SET, RATES, BY_ADDRESS = {WEIGHT}, {WEIGHT: 3}, {id(WEIGHT): 3}


@pytest.mark.parametrize(
    ("question", "special"),
    [
        (lambda a, b: a in IN_A_SET, WEIGHT),
        (lambda a, b: RATES.get(a, 1), WEIGHT),
        (lambda a, b: len({a, b}), WEIGHT),
        (lambda a, b: getattr(a, "gain", 1), TAGGED),
    ],
)
def test_a_tensor_that_is_told_from_its_equals_is_refused(question, special):
    kernel, plain = tw.jit(lambda a, b: a * question(a, b)), torch.ones(2)
    assert kernel(plain, special)[0] == question(plain, special)
    with pytest.raises(tw.StagingError):
        kernel(special, special)


def test_an_address_is_no_key():
    with pytest.raises(tw.StagingError, match="by its identity"):
        tw.jit(lambda x: x * BY_ADDRESS.get(id(x), 1))(WEIGHT)


@pytest.mark.parametrize("function", [lambda x: x * float(x[0].reshape(())), lambda x: x * copy.deepcopy(x)])
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_what_pytorch_detaches_has_no_gradient(function):
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    got, want = (torch.autograd.grad(f(x).sum(), x)[0] for f in (tw.jit(function), function))
    assert got.tolist() == want.tolist()


def test_the_device_can_be_shown_but_not_asked_for():
    assert tw.jit(lambda x: print(f"on {x.device}") or x * (x.device == (x + 1).device))(WEIGHT)[0] == 1
    for question in (lambda x: x.device == "cpu", lambda x: "cuda" in str(x.device), lambda x: x.device.type):
        with pytest.raises(tw.StagingError, match="which device"):
            tw.jit(question)(WEIGHT)
