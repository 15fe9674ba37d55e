"""The kernel that `tilewright doctor` tries on each GPU."""

import ctypes
import re

import pytest
import torch
from support.emulated_gpu import DRIVER
from support.emulated_streams import Streams

from tilewright.backends.cuda import driver
from tilewright.errors import ToolchainError
from tilewright.runtime import devices

PASSED = "a kernel compiled and gave the right result"


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(driver, "device_name", lambda number: "Emulated")
    return Streams(monkeypatch)


@pytest.fixture
def doctor(tilewright, monkeypatch):
    """The exit status, and the row of the trial."""
    monkeypatch.setenv("COLUMNS", "200")

    def run():
        status, output, _ = tilewright("doctor")
        return status, re.sub(r"\s+", " ", output.partition("GPU trial")[2]).strip()

    return run


def test_each_gpu_runs_a_kernel(doctor, gpus):
    first = len(DRIVER.launches)
    assert doctor() == (0, f"ok cuda:0: {PASSED} cuda:1: {PASSED}")
    assert [launch.device for launch in DRIVER.launches[first:]] == [0, 1]
    assert not gpus.allocations and not DRIVER.contexts


def test_a_wrong_result_on_one_gpu(doctor, gpus, monkeypatch):
    def read(gpu, memory, read=devices.Gpu.read):
        if gpu.name == "cuda:1":
            ctypes.memset(memory.address + 4, 0, 4)
        return read(gpu, memory)

    monkeypatch.setattr(devices.Gpu, "read", read)
    status, row = doctor()
    assert status == 1
    assert row.startswith(
        f"failed cuda:0: {PASSED} cuda:1: a kernel gave [1498500, 0, 1500500, 1501500] in place"
    )


def test_a_full_gpu(doctor, gpus):
    gpus.room = 0
    status, row = doctor()
    assert status == 1 and row.startswith("failed cuda:0: cuMemAlloc_v2 failed with CUDA_ERROR_OUT_OF_MEMORY")


def no_driver():
    raise ToolchainError("the CUDA driver was not found")


@pytest.mark.parametrize(
    ("name", "stand_in"), [("library", no_driver), ("architecture_of", lambda number: 75)]
)
def test_without_a_usable_gpu_nothing_fails(doctor, gpus, monkeypatch, name, stand_in):
    monkeypatch.setattr(driver, name, stand_in)
    assert doctor() == (0, "missing it needs NVRTC and a GPU of sm_80 or later")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_card(doctor):
    status, row = doctor()
    assert status == 0 and row.startswith(f"ok cuda:0: {PASSED}")
