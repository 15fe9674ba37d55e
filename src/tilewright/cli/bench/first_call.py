"""Run as a process of its own: prints the seconds that its first call of a jitted function takes."""

import time

import numpy as np

from tilewright import ops

if __name__ == "__main__":
    x, weight = np.ones((4, 4096), np.float32), np.ones(4096, np.float32)
    start = time.perf_counter()
    ops.rmsnorm(x, weight)
    print(time.perf_counter() - start)
