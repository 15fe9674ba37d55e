"""Run in a process of its own: prints the bytes by which one causal attention of a length raises the peak."""

import re
import sys
from pathlib import Path

import numpy as np

from tilewright import ops

HEADS, SIZE = 8, 64


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, HEADS, int(sys.argv[1]), SIZE), np.float32)
    # Held, so that the second call cannot reuse its memory.
    first = ops.attention(q, k, v, causal=True)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    second = ops.attention(q, k, v, causal=True)
    print(_status("VmHWM") - before)
