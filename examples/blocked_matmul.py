"""A matrix product in tiles, with an epilogue. No size has to be a multiple of a tile."""

import numpy as np

import tilewright as tw


@tw.jit
def matmul_relu(a, b):
    out = tw.empty((a.shape[0], b.shape[1]), dtype=a.dtype)
    for rows, columns in tw.grid(*out.shape, tile=(128, 128)):
        total = tw.zeros((rows.size, columns.size), dtype=tw.float32)
        for depth in tw.tiles(a.shape[1], tile=64):
            total += tw.matmul(a[rows, depth], b[depth, columns], out_dtype=tw.float32)
        out[rows, columns] = tw.maximum(total, 0)
    return out


if __name__ == "__main__":
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in [(300, 200), (200, 520)])

    expected = np.maximum(a.astype(np.float32) @ b.astype(np.float32), 0)
    np.testing.assert_allclose(matmul_relu(a, b), expected, rtol=1e-3, atol=1e-3)

    on_gpu = matmul_relu.lower(a, b, target="cuda:sm_90")
    print(f"right on the CPU; {on_gpu.launches} kernel on a GPU")
