"""Five lines of Python become one fused native kernel. Needs only NumPy."""

import timeit

import numpy as np

import tilewright as tw


@tw.jit
def rmsnorm(x, weight, eps=1e-6):
    h = x.astype(tw.float32)
    scale = tw.rsqrt(tw.mean(h * h, axis=-1, keepdims=True) + eps)
    return (h * scale * weight).astype(x.dtype)


def numpy_rmsnorm(x, weight, eps=1e-6):
    return x * (1 / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)) * weight


rng = np.random.default_rng(0)
x, weight = rng.standard_normal((1024, 4096), np.float32), rng.standard_normal(4096, np.float32)

np.testing.assert_allclose(rmsnorm(x, weight), numpy_rmsnorm(x, weight), rtol=1e-5)
lowered = rmsnorm.lower(x, weight)
print(f"The result matches NumPy's. It took {lowered.launches} kernel:\n\n{lowered.ir}")

ours = min(timeit.repeat(lambda: rmsnorm(x, weight), number=5)) / 5
theirs = min(timeit.repeat(lambda: numpy_rmsnorm(x, weight), number=5)) / 5
print(f"Tilewright {ours * 1e3:.2f} ms, NumPy {theirs * 1e3:.2f} ms: {theirs / ours:.1f}x")
