"""A launch against the streams of other GPU libraries: models of them, and then the real ones."""

import contextlib
import types
import weakref

import numpy as np
import pytest
import torch
import tvm_ffi
from support.arrays import assert_close, normal
from support.emulated_gpu import DRIVER, NAMESPACE, DeviceArray
from support.emulated_streams import Order

import tilewright as tw

PRODUCER_STREAM = 0x50


class Producer:
    """A library with a stream of its own, on which it makes, fills and reuses all its memory."""

    def __init__(self, order, *, names_stream):
        self.order, self.stream = order, PRODUCER_STREAM
        self.writes, self.reuses, self.exports = [], [], []
        producer = self

        class Array(DeviceArray):
            def __dlpack__(self, *, stream=None, **options):
                assert stream is None or stream > 0  # JAX takes -1 for a handle, and the protocol forbids 0
                producer.exports.append(stream)
                order.wait(stream or 1, on=producer.stream)
                return super().__dlpack__(**options)

            def __array_namespace__(self):
                return producer

            shape = property(lambda self: self.array.shape)
            dtype = property(lambda self: self.array.dtype)

        if names_stream:
            Array.__cuda_array_interface__ = property(lambda _: {"version": 3, "stream": producer.stream})
        self.Array, self.__name__ = Array, "producer"

    def __getattr__(self, dtype):
        return getattr(NAMESPACE, dtype)

    def asarray(self, x, copy=False):
        array = self.Array(x.array.copy() if copy else x)
        self.writes.append(self.order.queue(self.stream))
        weakref.finalize(array, lambda: self.reuses.append(self.order.queue(self.stream))).atexit = False
        return array

    def empty(self, shape, *, dtype, device):
        return self.asarray(NAMESPACE.empty(shape, dtype=dtype, device=device).array)


@pytest.fixture
def order(monkeypatch):
    return Order(monkeypatch)


@pytest.fixture(params=["names its stream", "names no stream"])
def producer(request, order):
    return Producer(order, names_stream=request.param == "names its stream")


def launching_on(stream):
    return tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), stream)


def centred(x):
    """This takes several launches and a workspace."""
    x = tw.sort(x, axis=1)
    return x - tw.mean(x, axis=0)


@pytest.mark.parametrize("stream", [0, 0x77])
def test_a_call_comes_between_the_producers_earlier_and_later_work(order, producer, stream):
    kernel, x = tw.jit(centred), normal(6, 40)
    for _ in ("cold", "warm"):
        producer.writes.clear()
        given = producer.asarray(x)
        producer.reuses.clear()
        with launching_on(stream):
            result = kernel(given)
        launches = order.launches()
        assert len(launches) > 1 and len(producer.writes) == 3  # the input, the result and the workspace
        assert order.precedes(producer.writes, launches)
        assert len(producer.reuses) == 1 and order.precedes(launches, producer.reuses)
        assert order.precedes(launches, [order.queue(producer.stream)])
        assert_close(result.array, np.sort(x) - np.sort(x).mean(0))
        del given, result
    assert not order.events and not DRIVER.contexts


def test_a_write_in_place_and_the_copy_of_an_overlapping_input(order, producer):
    def shift(to, source):
        to[...] = source

    kernel, memory = tw.jit(shift), np.arange(9, dtype=np.float32)
    to, source = producer.asarray(memory[1:]), producer.asarray(memory[:-1])
    kernel(to, source)
    launches = order.launches()
    assert len(producer.writes) == 3 and order.precedes(producer.writes, launches)
    assert len(producer.reuses) == 1 and order.precedes(launches, producer.reuses)
    assert memory.tolist() == [0, *range(8)]


def test_the_producer_may_change_its_stream(order, producer):
    kernel = tw.jit(lambda x: x + 1)
    for producer.stream in (1, 2, 0x60):
        given = producer.asarray(normal(8))
        kernel(given)
        launches = order.launches()
        assert launches and order.precedes(producer.writes[-2:], launches)
        assert order.precedes(launches, [order.queue(producer.stream)])


@pytest.mark.parametrize(("own", "launch", "waits"), [(1, 0, 0), (0x50, 0x50, 0), (0x50, 0, 1)])
def test_a_named_stream_costs_one_event_at_most(order, own, launch, waits):
    producer = Producer(order, names_stream=True)
    producer.stream = own
    with launching_on(launch):
        tw.jit(lambda x, y: x + y)(producer.asarray(normal(8)), producer.asarray(normal(8)))
    assert (order.stream_waits, order.host_waits) == (waits, 0)


def test_a_capture_touches_no_other_stream_and_does_not_wait(order, producer, monkeypatch):
    monkeypatch.setattr(DRIVER, "is_capturing", True)
    with launching_on(PRODUCER_STREAM):
        tw.jit(lambda x: tw.sum(x, axis=1))(producer.asarray(normal(3, 8)))
    assert set(producer.exports) == {PRODUCER_STREAM}
    assert (len(order.launches()), order.stream_waits, order.host_waits) == (1, 0, 0)


def test_a_failed_wait_is_reported_and_the_kernel_runs_once(order, producer):
    def increment(x):
        x += 1

    kernel, x = tw.jit(increment), producer.asarray(np.zeros(4, np.float32))
    kernel(x)
    order.error = 1
    with pytest.raises(tw.ToolchainError, match="CUDA_ERROR_INVALID_VALUE"):
        kernel(x)
    assert x.array.tolist() == [2] * 4 and not order.events


def test_a_result_that_the_library_narrows_is_refused(order, producer):
    empty = producer.empty
    producer.empty = lambda shape, *, dtype, device: empty(shape, dtype=np.int32, device=device)
    with pytest.raises(tw.ArgumentError, match="has the dtype int64, but producer made it int32"):
        tw.jit(lambda x: tw.argmax(x, axis=1))(producer.asarray(normal(3, 8)))
    assert not order.launches()


def test_results_are_allocated_on_the_device_of_the_arguments(order):
    """As in CuPy, `empty` uses the current device, and a tensor's `device` makes its own current."""
    current = [0]

    class Device(int, contextlib.AbstractContextManager):
        def __enter__(self):
            current.append(self)

        def __exit__(self, *error):
            current.pop()

    class Array(DeviceArray):
        def __array_namespace__(self):
            return types.SimpleNamespace(
                float32=np.float32, empty=lambda shape, dtype, device: Array(normal(*shape), current[-1])
            )

    result = tw.jit(lambda x: x + 1)(Array(np.zeros(8, np.float32), Device(1)))
    assert (result.device, result.array.tolist(), current) == (1, [1] * 8, [0])


def needs_a_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")(test))


@needs_a_gpu
def test_cupy_on_a_non_blocking_stream():
    cupy, kernel = pytest.importorskip("cupy"), tw.jit(centred)
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(4):
            x = cupy.random.random((8192, 2048), cupy.float32)
            want = cupy.sort(x, axis=1)
            want -= want.mean(axis=0)
            result = kernel(cupy.sort(x, axis=1)[:, ::-1].copy())
            # This takes the memory of the input, which is now free.
            cupy.full(x.shape, cupy.nan, cupy.float32)
            cupy.testing.assert_allclose(result + 0, want, atol=1e-4)


@needs_a_gpu
def test_cupy_captures_a_graph():
    cupy, kernel = pytest.importorskip("cupy"), tw.jit(lambda x, out: tw.ops.softmax(x, out=out))
    with cupy.cuda.Stream(non_blocking=True) as stream, launching_on(stream.ptr):
        x, out = cupy.ones((4, 64), cupy.float32), cupy.zeros((4, 64), cupy.float32)
        stream.begin_capture()
        kernel(x, out)
        stream.end_capture().launch(stream)
        assert bool((out == 1 / 64).all())


@needs_a_gpu
def test_jax_reuses_and_donates_its_arrays_after_a_call(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, kernel = pytest.importorskip("jax"), tw.jit(centred)
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU support installed")
    spoil = jax.jit(lambda x: x * np.nan, donate_argnums=0)
    for seed in range(4):
        x = jax.random.uniform(jax.random.key(seed), (8192, 2048))
        want = jax.numpy.sort(x, axis=1)
        result = kernel(given := want[:, ::-1])
        spoil(given)
        np.testing.assert_allclose(result + 0, want - want.mean(axis=0), atol=1e-4)
    with pytest.raises(tw.ArgumentError, match="made it int32"), pytest.warns(UserWarning, match="int64"):
        tw.jit(lambda x: tw.argmax(x, axis=1))(x)
