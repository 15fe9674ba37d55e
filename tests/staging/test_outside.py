"""What a kernel reads from, calls in and writes to the rest of the program."""

import collections
import dataclasses
import functools
import gc
import importlib
import itertools
import logging
import math
import os
import random
import sys
import threading
import time
import types
import weakref
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import pytest
import torch
from support.stagings import Stagings
from torch.utils._pytree import tree_map

import tilewright as tw

X = np.arange(1.0, 4.0)


pytestmark = pytest.mark.usefixtures("interpreted")


def agree(function, kernel, *arguments):
    np.testing.assert_allclose(kernel(X, *arguments), function(X, *arguments))


def a_key_that_appears():
    options = {}
    return lambda x: x * options.get("gain", 1), lambda: options.update(gain=4)


def a_key_that_goes():
    options = {"flip": None}
    return lambda x: -x if "flip" in options else x, options.clear


def an_attribute_named_at_run_time():
    gains = types.SimpleNamespace(layer3=2)
    return lambda x: x * getattr(gains, f"layer{len(x)}"), lambda: setattr(gains, "layer3", 7)


def an_instance_that_comes_to_shadow_its_class():
    class Settings:
        gain = 2

    settings = Settings()
    return lambda x: x * settings.gain, lambda: setattr(settings, "gain", 3)


def an_instance_that_comes_to_fit_a_protocol():
    @runtime_checkable
    class Gained(Protocol):
        gain: int

    class Settings:
        pass

    settings = Settings()
    return lambda x: -x if isinstance(settings, Gained) else x, lambda: setattr(settings, "gain", 3)


def a_method_that_a_subclass_comes_to_override():
    class Base:
        def gain(self):
            return 2

    class Derived(Base):
        pass

    layer = Derived()
    return lambda x: x * layer.gain(), lambda: setattr(Derived, "gain", lambda self: 5)


def a_slot_behind_a_property():
    class Layer:
        __slots__ = ("width",)
        gain = property(lambda self: self.width**-0.5)

    layer = Layer()
    layer.width = 4
    return lambda x: x * layer.gain, lambda: setattr(layer, "width", 16)


def a_default_of_a_helper():
    def helper(x, gain=2):
        return x * gain

    return lambda x: helper(x), lambda: setattr(helper, "__defaults__", (3,))


def the_sign_of_a_zero():
    zeros = [0.0]
    return lambda x: np.copysign(1, zeros[0]) * x, lambda: zeros.__setitem__(0, -0.0)


def a_deque():
    recent = collections.deque([1, 2], maxlen=2)
    return lambda x: x * sum(recent), lambda: recent.append(9)


def an_element_of_a_large_array():
    table = np.ones(1 << 16)
    return lambda x: x * table[40_000], lambda: table.fill(3)


def an_element_of_a_tensor():
    gain = torch.tensor([2.0])
    return lambda x: x * gain.item(), lambda: gain.mul_(2)


def an_attribute_of_a_module():
    norm = torch.nn.LayerNorm(3)
    return lambda x: x + norm.eps + norm.training, lambda: setattr(norm.eval(), "eps", 0.5)


def a_cache_that_is_cleared():
    source = {"gain": 2}
    gain = functools.cache(lambda: source["gain"])
    return lambda x: x * gain(), lambda: (source.update(gain=6), gain.cache_clear())


def a_keyword_of_a_partial():
    scaled = functools.partial(lambda x, gain: x * gain, gain=2)
    return lambda x: scaled(x), lambda: scaled.keywords.update(gain=3)


def the_order_of_the_bases():
    one, two = (type("Base", (), {"gain": gain}) for gain in (1, 2))
    both = type("Both", (one, two), {})
    return lambda x: x * both.gain, lambda: setattr(both, "__bases__", (two, one))


def a_function_that_is_registered_later():
    gain = functools.singledispatch(lambda value: 2)
    return lambda x: x * gain(len(x)), lambda: gain.register(int, lambda value: 3)


def a_class_that_is_registered_later():
    thing = type("Thing", (), {})()
    return lambda x: x * isinstance(thing, Sequence), lambda: Sequence.register(type(thing))


def a_listing_of_attributes():
    options = types.SimpleNamespace()
    return lambda x: x * ("gain" in dir(options)), lambda: setattr(options, "gain", 0)


def a_hook_on_a_module():
    class Double(torch.nn.Module):
        def forward(self, x):
            with torch.profiler.record_function("double"):
                return x * 2

    module = Double()
    return lambda x: module(x), lambda: module.register_forward_hook(lambda module, given, y: y + 1)


def a_lookup_that_goes_past_overrides():
    class Proxy:
        def __getattr__(self, name):
            return dict.get(object.__getattribute__(self, "values"), name)

    proxy = Proxy()
    proxy.values = {"gain": 2}
    return lambda x: x * proxy.gain, lambda: proxy.values.update(gain=3)


def a_polynomial():
    polynomial = np.poly1d([1, 2])
    return lambda x: x * polynomial(2), lambda: polynomial.__setitem__(0, 5)


def a_descriptor_derived_from_property():
    class ClassProperty(property):
        def __get__(self, instance, owner):
            return self.fget(owner)

    class Settings:
        width = 0
        is_wide = ClassProperty(lambda cls: cls.width > 1)

    return lambda x: -x if Settings.is_wide else x, lambda: setattr(Settings, "width", 2)


def a_cached_property():
    class Settings:
        gain = functools.cached_property(lambda self: 2)

    settings = Settings()
    return lambda x: x * settings.gain, lambda: setattr(settings, "gain", 3)


def the_level_of_a_logger():
    logging.getLogger("followed").setLevel(10)
    return lambda x: x * logging.getLogger("followed").level, lambda: logging.getLogger("followed").setLevel(
        20
    )


def the_length_of_a_dict():
    table = {1: 1}
    return lambda x: x * len(table), lambda: table.update({2: 2})


def a_helper_that_is_hidden_from_dynamo():
    gains = [2]
    helper = torch.compiler.disable(lambda x: tree_map(lambda y: y * gains[0], [x])[0])
    return lambda x: helper(x), lambda: gains.insert(0, 3)


@pytest.mark.parametrize(
    "case",
    [
        a_descriptor_derived_from_property,
        a_cached_property,
        the_level_of_a_logger,
        the_length_of_a_dict,
        a_helper_that_is_hidden_from_dynamo,
        a_hook_on_a_module,
        a_lookup_that_goes_past_overrides,
        a_polynomial,
        a_class_that_is_registered_later,
        a_listing_of_attributes,
        a_keyword_of_a_partial,
        the_order_of_the_bases,
        a_function_that_is_registered_later,
        a_key_that_appears,
        a_key_that_goes,
        an_attribute_named_at_run_time,
        an_instance_that_comes_to_shadow_its_class,
        an_instance_that_comes_to_fit_a_protocol,
        a_method_that_a_subclass_comes_to_override,
        a_slot_behind_a_property,
        a_default_of_a_helper,
        the_sign_of_a_zero,
        a_deque,
        an_element_of_a_large_array,
        an_element_of_a_tensor,
        an_attribute_of_a_module,
        a_cache_that_is_cleared,
    ],
)
def test_a_warm_kernel_follows(case):
    function, change = case()
    kernel, before = tw.jit(function), function(X)
    agree(function, kernel)
    change()
    assert (function(X) != before).any()
    agree(function, kernel)


def test_the_environment(monkeypatch):
    kernel = tw.jit(lambda x: x * int(os.environ.get("TEST_GAIN", "1")))
    assert kernel(X)[0] == 1
    monkeypatch.setenv("TEST_GAIN", "5")
    assert kernel(X)[0] == 5


@pytest.mark.parametrize("folder", ["site-packages", "vendored"])
def test_where_a_package_is_installed_does_not_matter(folder, tmp_path, monkeypatch):
    (home := tmp_path / folder).mkdir()
    (home / "gains.py").write_text("GAIN = 2\ndef apply(x):\n    return x * GAIN\n")
    monkeypatch.syspath_prepend(home)
    gains = importlib.import_module("gains")
    del sys.modules["gains"]
    kernel = tw.jit(lambda x: gains.apply(x))
    assert kernel(X)[0] == 2
    gains.GAIN = 3
    assert kernel(X)[0] == 3


def test_what_was_not_read_may_change():
    stagings, table = Stagings(), np.ones(1 << 16)
    settings, history = {"gain": 2, "step": 0}, [1.0]
    holder = types.SimpleNamespace(table=table, loss=0.0)

    @tw.jit
    def kernel(x):
        stagings.info("staged")
        return x * settings["gain"] * history[0] * holder.table[0] * holder.table.ndim

    for step in range(1, 4):
        assert kernel(X)[0] == 2
        settings["step"], settings[step], holder.loss, table[step] = step, None, step, step
        history.append(step)
    assert len(stagings) == 1


def test_a_large_array_is_not_read_whole():
    huge = np.broadcast_to(np.float32(2), (1 << 20, 1 << 20))
    kernel = tw.jit(lambda x: x * huge[5, 7] / huge.shape[0])
    assert kernel(X)[0] == kernel(X)[0] == 2**-19


STEPS, GENERATOR = itertools.count(), np.random.default_rng(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * random.random(),
        lambda x: x * np.random.rand(),
        lambda x: x * GENERATOR.random(),
        lambda x: x * np.random.default_rng().random(),
        lambda x: x * torch.rand(()).item(),
        lambda x: x * time.monotonic(),
        lambda x: x * next(STEPS),
        lambda x: x * os.urandom(1)[0],
    ],
)
def test_what_differs_in_each_call_is_refused(function):
    state = random.getstate()
    with pytest.raises(tw.StagingError, match=r"(?s)test_outside\.py.*argument"):
        tw.jit(function)(X)
    assert random.getstate() == state and repr(STEPS) == "count(0)"


@pytest.mark.parametrize("iterations", [3, 40])
def test_a_seeded_generator_gives_each_iteration_its_own_number(iterations):
    def function(x):
        generator = random.Random(7)
        for _ in range(iterations):
            x = x + generator.random()
        return x

    agree(function, tw.jit(function))


def test_a_library_can_log(caplog):
    logger = logging.getLogger("model")
    with caplog.at_level(logging.INFO):
        assert tw.jit(lambda x: logger.info("width %d", len(x)) or x + 1)(X)[0] == 2
    assert "width 3" in caplog.text


def test_writes_happen_in_every_call():
    log, state = [], types.SimpleNamespace()

    @tw.jit
    def kernel(x):
        log.append({"width": len(x)})
        state.is_used = True
        return x + state.is_used

    kernel.lower(X)
    assert not log
    for count in range(1, 4):
        state.is_used = None
        assert kernel(X)[0] == 2 and state.is_used is True and log == [{"width": 3}] * count
    assert log[0] is not log[1]


def test_a_step_counter_is_right_until_it_is_refused(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_INTERPRET")
    state = types.SimpleNamespace(step=0)

    @tw.jit
    def kernel(x):
        state.step += 1
        return x * state.step

    assert [kernel(X)[0] for _ in range(8)] == list(range(1, 9))
    with pytest.raises(tw.StagingError, match=r"(?s)reads and changes `state.step`.*state.step \+= 1"):
        kernel(X)
    assert state.step == 8


def test_another_thread_sees_nothing_of_staging():
    state, seen = types.SimpleNamespace(value=1.0), []

    class Onlooker(logging.Logger):
        def handle(self, record):
            (thread := threading.Thread(target=lambda: seen.append(state.value))).start()
            thread.join()

    onlooker = Onlooker("")

    @tw.jit
    def kernel(x):
        before, state.value = state.value, x * 2
        onlooker.info("halfway")
        result, state.value = state.value + 1, before
        return result

    assert kernel(X)[0] == 3 and seen == [1.0]


def replaces_an_item(items):
    items[0] = items[0] + 1


@pytest.mark.parametrize("items", [[X], {0: X}], ids=["list", "dict"])
def test_an_item_of_an_argument_cannot_be_replaced(items):
    with pytest.raises(tw.StagingError, match=r"(?s)changes the container `items`.*items\[0\] = "):
        tw.jit(replaces_an_item)(items)
    assert items[0] is X


def test_a_failed_call_writes_nothing():
    log = []

    @tw.jit
    def kernel(x, at):
        log.append(1)
        return x[at]

    with pytest.raises(tw.ShapeError):
        kernel(X, np.array([9]))
    assert not log


class Layer:
    def __init__(self, gain):
        self.gain = gain

    @tw.jit
    def apply(self, x):
        return x * self.gain


def test_a_method_follows_its_object_and_does_not_keep_it():
    first, second = Layer(2), Layer(3)
    assert (first.apply(X)[0], second.apply(X)[0]) == (2, 3)
    first.gain = 5
    assert first.apply(X)[0] == 5
    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}], ids=str)
def test_a_dataclass_of_tensors(options):
    @dataclasses.dataclass(**options)
    class Affine:
        weight: np.ndarray
        bias: np.ndarray
        is_biased: bool = True

    kernel = tw.jit(lambda x, p: Affine(x * p.weight, p.bias if p.is_biased else x))
    for weight, is_biased in [(X, True), (X + 1, True), (X, False)]:
        result = kernel(X, Affine(weight, -X, is_biased))
        assert type(result) is Affine
        np.testing.assert_equal((result.weight, result.bias), (X * weight, -X if is_biased else X))


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_an_argument_may_be_what_the_function_finds_outside(make):
    shared = make(4)

    def reads_first(x):
        x[...] = float(shared[0]) + len(shared) + (x is shared)

    def reads_last(x):
        x[0] = 5
        return x * float(shared[0])

    kernel = tw.jit(reads_first)
    kernel(other := make(4)), kernel(shared)
    assert (other[0], shared[0]) == (5, 6)
    kernel = tw.jit(reads_last)
    assert kernel(make(4))[0] == 30
    with pytest.raises(tw.StagingError, match=r"`shared.*` shares memory with an argument"):
        kernel(shared[:])


def test_an_item_that_is_put_back_goes_to_the_end():
    recent = {"a": 1, "b": 2}
    tw.jit(lambda x: recent.update(a=recent.pop("a")))(X)
    assert list(recent) == ["b", "a"]


def test_a_function_cannot_be_changed():
    def helper(gain=1):
        return gain

    with pytest.raises(tw.StagingError, match="cannot change the function `helper`"):
        tw.jit(lambda: setattr(helper, "__defaults__", (2,)))()


def test_a_function_sees_its_own_write_to_a_module():
    module = types.ModuleType("settings")
    module.gain = 1

    @tw.jit
    def kernel(x):
        module.gain = 3
        return x * module.gain * vars(module)["gain"]

    assert kernel(X)[0] == 9 and module.gain == 3


def test_a_container_keeps_its_class_and_attributes():
    class Batch(dict, metaclass=type("Meta", (type,), {})):
        def scaled(self):
            return self["x"] * self.gain

    def function(batch, top):
        return Batch(y=batch.scaled() + top.values)

    kernel, batch, top = tw.jit(function), Batch(x=torch.ones(2)), torch.arange(4.0).topk(2)
    for batch.gain in (2.0, 2.0, 5.0):
        result = kernel(batch, top)
        assert type(result) is Batch and result["y"].tolist() == function(batch, top)["y"].tolist()


def test_a_dtype_leaves_as_its_librarys():
    seen = []
    assert tw.jit(lambda x: seen.append(x.dtype) or x.dtype)(torch.ones(1)) is seen[0] is torch.float32


@pytest.mark.parametrize("kind", [float, np.float32, lambda number: complex(number, 0)])
def test_the_sign_of_a_nan_from_outside_is_followed(kind):
    x, outside = np.ones(2, np.float32), [kind(math.nan)]
    read = tw.jit(lambda x: x * math.copysign(1, outside[0].real))
    assert read(x)[0] == 1
    outside[0] = kind(-math.nan)
    assert read(x)[0] == -1


def test_the_sign_of_a_constant_nan_is_followed():
    @tw.jit
    def signed(x, sign: tw.Const):
        return x * math.copysign(1, sign)

    assert [signed(np.ones(2, np.float32), sign)[0] for sign in (math.nan, -math.nan)] == [1, -1]


def test_a_lock_may_be_waited_for_and_not_asked():
    x, lock, condition = np.ones(2, np.float32), threading.Lock(), threading.Condition()

    @tw.jit
    def waiting(x):
        with lock, condition:
            y = x + 1
        lock.acquire()
        lock.release()
        return y

    assert waiting(x)[0] == 2 and not lock.locked()
    for asking in (lambda x: x + lock.locked(), lambda x: x + lock.acquire(blocking=False)):
        with pytest.raises(tw.StagingError, match="another result each time"):
            tw.jit(asking)(x)
    assert not lock.locked()
