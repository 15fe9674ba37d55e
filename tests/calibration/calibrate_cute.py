"""Operands that CuTe has laid out must give right results on the executor, in the places where CuTe looks."""

import itertools
import json
import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import hopper
from support.ptx.tensor_map import tensor_map

SPANS = [0, 32, 64, 128]


@pytest.fixture(scope="module")
def cute(tmp_path_factory):
    packages, program = Path(sysconfig.get_path("purelib")), tmp_path_factory.mktemp("cute") / "layouts"
    folders = ("cutlass_library/source/include", "nvidia/cu13/include", "nvidia/cu13/include/cccl")
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++17",
        "-w",
        *(f"-I{packages / folder}" for folder in folders),
    ]
    subprocess.run([*command, Path(__file__).with_name("cute_layouts.cpp"), "-o", program], check=True)
    lines = subprocess.check_output([program], text=True).splitlines()
    return {(layout := json.loads(line))["name"]: layout for line in lines if line.startswith("{")}


def fragments(matrix, places):
    return matrix.reshape(-1, order="F")[np.array(places)]


def image_of(matrix, layout):
    image = np.zeros(matrix.size, matrix.dtype)
    image[np.array(layout["bytes"]) // matrix.itemsize] = matrix
    return image.view(np.uint8)


@pytest.mark.parametrize(
    ("types", "k"),
    [
        *[("f32.f16.f16", 8), ("f32.f16.f16", 16), ("f16.f16.f16", 16), ("f32.bf16.bf16", 16)],
        *[("f32.tf32.tf32", 4), ("f32.tf32.tf32", 8), ("s32.s8.s8", 16), ("s32.u8.s8", 32)],
        *[("f32.e4m3.e4m3", 32), ("f32.e5m2.e4m3", 32), ("f16.e4m3.e5m2", 32)],
    ],
)
def test_mma(cute, types, k):
    layout, (c, a, b) = cute[f"{types} {k}"], hopper.operands_for(types, 16, 8, k)
    sums = fragments(c, layout["d"])
    hopper.mma_kernel(types, k)(sums, fragments(a, layout["a"]), fragments(b, layout["b"]))
    assert_array_equal(sums, fragments(hopper.exact(c, a, b), layout["d"]))


@pytest.mark.parametrize("span", SPANS)
@pytest.mark.parametrize(
    ("types", "a_order", "b_order"),
    [
        *itertools.product(["f32.bf16.bf16", "f16.f16.f16"], ["K", "MN", "registers"], ["K", "MN"]),
        *itertools.product(["f32.tf32.tf32", "f32.e4m3.e5m2", "s32.s8.s8"], ["K", "registers"], ["K"]),
    ],
)
def test_wgmma(cute, types, a_order, b_order, span):
    matmul = hopper.Wgmma(types, 128, a_order, b_order)
    c, a, b = hopper.operands_for(types, 128, 128, 4 * matmul.k)
    registers = cute[f"wgmma {a.itemsize}"]
    left, right = (
        cute[f"{order.replace('registers', 'K')} {a.itemsize} {span}"] for order in (a_order, b_order)
    )
    image, sums = np.concatenate([image_of(a, left), image_of(b, right)]), fragments(c[:64], registers["d"])
    for step, part in enumerate(np.split(a[:64], 4, axis=1)):
        descriptors = left["descriptors"][step], right["descriptors"][step] + a.nbytes // 16
        arguments = sums, fragments(part, registers["a"]), image, image.size, *descriptors, 1
        matmul.module()["one_wgmma"](*arguments, block=128, shared_bytes=image.size)
    assert_array_equal(sums, fragments(hopper.exact(c, a, b)[:64], registers["d"]))


@pytest.mark.parametrize("span", SPANS)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_tensor_copies(cute, dtype, span):
    """A box is one column of CuTe's atoms."""
    size, row_bytes = np.dtype(dtype).itemsize, span or 16
    x = np.random.default_rng(0).integers(0, 256, (128, 128), np.uint8).view(dtype)
    images, stored = image_of(x, cute[f"K {size} {span}"]).reshape(-1, 128 * row_bytes), np.zeros_like(x)
    loaded, copies = np.zeros_like(images), hopper.module("hopper_copies.cu")
    for name, array, tiles in ("load", x, loaded), ("store", stored, images):
        described = tensor_map(array, (128, row_bytes // size), swizzle=span)
        for column, tile in enumerate(tiles):
            arguments = described, column * row_bytes // size, 0, tile, tile.size, 1024
            copies[name](*arguments, memory=[array], shared_bytes=1024 + tile.size)
    assert_array_equal(loaded, images)
    assert_array_equal(stored, x)
