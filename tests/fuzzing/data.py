"""The arguments of random programs."""

import ml_dtypes
import numpy as np

LAYOUTS = ("dense", "transposed", "padded", "every other", "reversed", "rotated", "expanded")


def dtype_named(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def _strides(shape, layout):
    order = {"transposed": range(len(shape)), "rotated": np.roll(range(len(shape))[::-1], -1)}
    strides, step = [0] * len(shape), 2 if layout == "every other" else 1
    for axis in order.get(layout, range(len(shape))[::-1]):
        strides[axis] = step
        step *= max(shape[axis], 1) + (layout == "padded") * (8 if shape[axis] % 16 == 0 else 3)
    if shape and layout in ("reversed", "expanded"):
        strides[-1 if layout == "reversed" else 0] *= -(layout == "reversed")
    return strides


def _values(shape, dtype, kind, seed):
    """Small integers keep sums exact in any order. A range, as a tuple, suits indices."""
    random = np.random.default_rng(seed)
    if kind == "permutation":
        return random.permutation(int(np.prod(shape))).reshape(shape)
    if kind == "normal":
        return random.standard_normal(shape)
    low, high = kind if isinstance(kind, tuple) else (0, 2) if dtype.kind == "b" else (-4, 5)
    values = random.integers(low, high, shape)
    if kind != "extreme" or dtype.kind == "b":
        return np.abs(values) if dtype.kind == "u" else values
    if is_float(dtype):
        rare = random.choice([np.nan, np.inf, -np.inf, -0.0, 0.25, -1.5, 300], shape)
        return np.where(random.random(shape) < 2 / (values.size + 8), rare, values)
    info = np.iinfo(dtype)
    edges = random.choice(np.array([info.min, info.max, info.max // 2 + 1, info.min + 1], dtype), shape)
    return np.where(random.random(shape) < 0.2, edges, values.astype(dtype))


def array_maker(memory=None):
    """The `array` of a program's text, which takes its memory from a `GuardedMemory` if there is one."""

    def array(shape, dtype, layout="dense", values="small", seed=0):
        dtype = dtype_named(dtype)
        with np.errstate(all="ignore"):
            contents = np.asarray(_values(shape, dtype, values, seed)).astype(dtype)
        is_expanded = layout == "expanded" and len(shape) > 0
        if is_expanded:
            contents = np.broadcast_to(contents[:1], shape)
        if memory is None:
            return contents
        placed = memory.empty(shape, dtype, _strides(shape, layout))
        placed[...] = contents
        placed.flags.writeable = not is_expanded
        return placed

    return array


def assert_output(number, got, want, where=True):
    """Equal in dtype, shape and value; NaN equals NaN."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (
        f"output {number} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    )
    if is_float(got.dtype):
        got, want = got.astype(np.float64), want.astype(np.float64)
    wrong = np.argwhere((got != want) & ((got == got) | (want == want)) & where)
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"output {number} has {len(wrong)} wrong elements of {got.size}; "
            f"{first} is {got[first]}, not {want[first]}"
        )
