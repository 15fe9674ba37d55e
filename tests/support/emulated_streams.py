"""Memory and events for the emulated GPU. Its clock advances by what `cost` says for each launch."""

import ctypes
import functools

import numpy as np

from support.emulated_gpu import DRIVER, ERROR_NAMES, INVALID_CONTEXT
from tilewright.runtime import devices

CAPTURE_UNSUPPORTED, OUT_OF_MEMORY = 900, 2


class Streams:
    def __init__(self, monkeypatch):
        self.allocations, self.events, self.streams = {}, [], set()
        self.room = 1 << 30
        self.milliseconds, self.counted = 0.0, len(DRIVER.launches)
        self.cost = lambda launch: 1.0
        DRIVER.install(monkeypatch)
        monkeypatch.setitem(ERROR_NAMES, OUT_OF_MEMORY, b"CUDA_ERROR_OUT_OF_MEMORY")
        for name in filter(lambda name: name.startswith("cu"), dir(self)):
            monkeypatch.setitem(vars(DRIVER), name, self._guarded(getattr(self, name)))
        monkeypatch.setitem(vars(DRIVER), "cuStreamIsCapturing", self._is_capturing)
        monkeypatch.setattr(devices, "_gpu", functools.cache(devices.Gpu))

    def _guarded(self, function):
        def call(*arguments):
            if not DRIVER.contexts:
                return INVALID_CONTEXT
            return CAPTURE_UNSUPPORTED if DRIVER.is_capturing else function(*arguments) or 0

        return call

    def _is_capturing(self, stream, status):
        status._obj.value = DRIVER.is_capturing
        return 0

    def cuMemAlloc_v2(self, start, size):
        if size.value > self.room:
            return OUT_OF_MEMORY
        array = np.empty(size.value, np.uint8)
        start._obj.value = array.ctypes.data
        self.allocations[array.ctypes.data] = array

    def cuMemFree_v2(self, start):
        self.allocations.pop(start.value, None)

    def cuMemcpyDtoDAsync_v2(self, to, source, size, stream):
        self.streams.add(stream.value or 0)
        ctypes.memmove(to, source, size.value)

    def cuMemsetD8Async(self, address, byte, size, stream):
        self.streams.add(stream.value or 0)
        ctypes.memset(address, byte.value, size.value)

    def cuEventCreate(self, event, flags):
        self.events.append(None)
        event._obj.value = len(self.events)

    def cuEventRecord(self, event, stream):
        self.streams.add(stream.value or 0)
        self.milliseconds += sum(map(self.cost, DRIVER.launches[self.counted :]))
        self.events[event.value - 1], self.counted = self.milliseconds, len(DRIVER.launches)

    def cuEventQuery(self, event):
        pass

    def cuEventSynchronize(self, event):
        pass

    def cuEventElapsedTime_v2(self, answer, start, end):
        answer._obj.value = self.events[end.value - 1] - self.events[start.value - 1]
