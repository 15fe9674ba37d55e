"""What PyPTO's operations mean, in NumPy. A kernel's text runs with this module in place of `pypto`.

Elements are float64, and NaN stands for one that is undefined. It imports nothing of Tilewright.
"""

import builtins
import operator
import sys

import numpy as np

from fuzzing.cases import Unsettled
from fuzzing.data import dtype_named, is_float

DT_FP32, DT_FP16, DT_BF16, DT_INT32, DT_INT8 = map(
    dtype_named, ("float32", "float16", "bfloat16", "int32", "int8")
)
min, max = builtins.min, builtins.max


def _where(condition, a, b):
    return np.where(np.isnan(condition), np.nan, np.where(condition, a, b))


# These compute in FP32, and hand each other the unrounded value.
_ARITHMETIC = {operator.add, operator.sub, operator.mul}
_FOR_BF16 = {
    operator.neg,
    np.abs,
    np.maximum,
    np.minimum,
    np.triu,
    np.tril,
    np.sum,
    np.max,
    np.min,
    np.argmax,
}
_CHAINED = {DT_FP16: _ARITHMETIC, DT_BF16: _ARITHMETIC | _FOR_BF16 | {_where}}


def _box(extents, starts=None):
    return tuple(
        slice(start, start + size) for start, size in zip(starts or [0] * len(extents), extents, strict=True)
    )


def _clamped(extents, shape):
    return [max(min(int(extent), size), 0) for extent, size in zip(extents, shape, strict=True)]


def _rounded(values, dtype):
    if (np.abs(values) > (2**15 if is_float(dtype) else np.iinfo(dtype).max)).any():
        raise Unsettled  # below that, sums are exact
    return values.astype(np.float32).astype(dtype).astype(np.float64) if is_float(dtype) else values


class Tensor:
    # Of a link in a chain: its value in FP32, and where in the kernel it was computed.
    wide = place = None

    def __init__(self, data, dtype, valid=None, *, is_parameter=False):
        self.dtype, self.is_parameter, self.shape = dtype, is_parameter, list(data.shape)
        self.valid_shape = self.shape if valid is None else _clamped(valid, self.shape)
        self.data = data
        if not is_parameter:
            self.data = np.full(data.shape, np.nan)
            self.part[...] = _rounded(data[_box(self.valid_shape)], dtype)

    @property
    def part(self):
        return self.data[_box(self.valid_shape)]

    def move(self, other):
        if self.is_parameter:
            assemble(other, [0] * len(self.shape), self)
        else:
            self.data, self.valid_shape, self.wide = other.data.copy(), other.valid_shape, None

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if not isinstance(key[0], slice):
            return int(self.data[key])
        return view(self, [entry.stop - entry.start for entry in key], [entry.start for entry in key])

    def __setitem__(self, key, value):
        if key == slice(None):
            self.move(value)
        else:
            assemble(value, [entry.start for entry in key], self)


def _place():
    frame = sys._getframe()
    while frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_lineno, frame.f_lasti


def _widened(x):
    """Whether a chain reaches another line depends on loops and branches, which the model cannot see."""
    if x.wide is None or np.array_equal(x.wide.data, x.data, equal_nan=True):
        return Tensor(x.data, DT_FP32, x.valid_shape)
    line, offset = _place()
    if x.place[0] != line or x.place[1] >= offset:
        raise Unsettled
    return x.wide


def _chained(function, apply):
    def link(*operands, **options):
        dtype = [x for x in operands if isinstance(x, Tensor)][-1].dtype
        if function not in _CHAINED.get(dtype, ()):
            return apply(*operands, **options)
        wide = apply(*(_widened(x) if isinstance(x, Tensor) else x for x in operands), **options)
        if not is_float(wide.dtype):
            return wide
        result = Tensor(wide.data, dtype, wide.valid_shape)
        result.wide, result.place = wide, _place()
        return result

    return link


def _mapped(function):
    def apply(*operands):
        tensors = [x for x in operands if isinstance(x, Tensor)]
        result = function(*(x.data if isinstance(x, Tensor) else x for x in operands))
        valid = [
            min(x.valid_shape[axis] for x in tensors if x.shape[axis] == size)
            for axis, size in enumerate(result.shape)
        ]
        return Tensor(result, tensors[-1].dtype, valid)

    return _chained(function, apply)


maximum, minimum, abs, clone, clip, triu, tril = map(
    _mapped, (np.maximum, np.minimum, np.abs, np.copy, np.clip, np.triu, np.tril)
)
where = _mapped(_where)
Tensor.__gt__ = _mapped(lambda a, b: np.where(np.isnan(a + b), np.nan, a > b))
for _name in ("add", "sub", "mul", "mod", "neg"):
    setattr(Tensor, f"__{_name}__", _mapped(getattr(operator, _name)))


def tensor(shape, dtype):
    return Tensor(np.full(shape, np.nan), dtype)


def full(shape, value, dtype, *, valid_shape=None):
    return Tensor(np.full(shape, float(value)), dtype, valid_shape)


def cast(x, dtype):
    return Tensor(x.data, dtype, x.valid_shape)


def view(x, shape, offsets, *, valid_shape=None):
    data, inside = np.full(shape, np.nan), x.data[_box(shape, offsets)]
    data[_box(inside.shape)] = inside
    return Tensor(data, x.dtype, valid_shape or np.subtract(x.valid_shape, offsets))


def assemble(source, offsets, target):
    place = target.data[_box(source.valid_shape, offsets)]
    place[...] = source.data[_box(place.shape)]
    target.wide = None


def atomic_add(source, offsets, target):
    assemble(cast(source, source.dtype) + view(target, source.shape, offsets), offsets, target)


def reshape(x, shape, *, valid_shape=None, inplace=False):
    if inplace:
        return Tensor(x.data.reshape(shape), x.dtype, is_parameter=True)
    result = Tensor(x.data.reshape(shape), x.dtype, valid_shape)
    if valid_shape and result.part.size == x.part.size:
        result.part[...] = x.part.reshape(result.valid_shape)
    return result


def transpose(x, first, second):
    return Tensor(x.data.T, x.dtype, x.valid_shape[::-1])


def expand_clone(x, shape, *, valid_shape=None):
    return Tensor(np.broadcast_to(x.data, shape), x.dtype, valid_shape)


def concat(parts, dim):
    return Tensor(np.concatenate([x.data for x in parts], dim), parts[0].dtype)


def fillpad(x, mode, value):
    data = np.full(x.shape, float(value))
    data[_box(x.valid_shape)] = x.part
    return Tensor(data, x.dtype)


def gathermask(x, pattern):
    return Tensor(
        x.data[:, pattern - 1 :: 2], x.dtype, [x.valid_shape[0], (x.valid_shape[1] + 2 - pattern) // 2]
    )


def _along(function, x, dim, size=None, dtype=None):
    """`function` of each valid line along `dim`. One undefined element spoils its line."""
    shape, valid = list(x.shape), list(x.valid_shape)
    if size:
        shape[dim] = valid[dim] = size
    data = np.full(shape, np.nan)
    if x.part.size:
        found = np.where(np.isnan(x.part).any(dim, keepdims=True), np.nan, function(x.part))
        data[_box(found.shape)] = found
    return Tensor(data, dtype or x.dtype, valid)


def _reduction(function, dtype=None):
    def apply(x, dim, keepdim):
        return _along(lambda part: function(part, dim, keepdims=True), x, dim, 1, dtype)

    return _chained(function, apply)


sum, amax, amin = map(_reduction, (np.sum, np.max, np.min))
argmax = _reduction(np.argmax, DT_INT32)


def cumsum(x, dim):
    return _along(lambda part: np.cumsum(part, dim), x, dim)


def argsort(x, dim, descending):
    return _along(
        lambda part: np.argsort(-part if descending else part, dim, kind="stable"), x, dim, dtype=DT_INT32
    )


def topk(x, k):
    return (
        _along(lambda part: -np.sort(-part)[:, :k], x, 1, k),
        _along(lambda part: np.argsort(-part, kind="stable")[:, :k], x, 1, k, DT_INT32),
    )


def matmul(a, b, out_dtype, *, a_trans=False, b_trans=False):
    a, b = (transpose(x, 0, 1) if swaps else x for x, swaps in ((a, a_trans), (b, b_trans)))
    depth = a.valid_shape[1]
    sums = np.einsum("ik,kj", a.data[:, :depth], b.data[:depth])
    return Tensor(sums, out_dtype, [a.valid_shape[0], b.valid_shape[1]])


def gather(x, dim, index):
    places = np.nan_to_num(index.data, nan=x.shape[dim]).astype(int).clip(max=x.shape[dim])
    padded = view(x, np.add(x.shape, np.eye(2, dtype=int)[dim]), [0, 0])
    return Tensor(np.take_along_axis(padded.data, places, dim), x.dtype, index.valid_shape)


def index_select(x, dim, index):
    rows = np.concatenate([x.data, np.zeros((1, x.shape[1]))])
    return Tensor(
        rows[np.nan_to_num(index.data).astype(int).clip(max=x.shape[0])],
        x.dtype,
        [*index.valid_shape, x.shape[1]],
    )


def scatter_update(target, dim, index, source):
    for row, place in zip(source.data, index.part[0], strict=False):
        if place < target.shape[0]:
            target.data[int(place), : source.valid_shape[1]] = row[: source.valid_shape[1]]


def index_add_(target, dim, index, source):
    for row, place in zip(source.part, index.part, strict=False):
        atomic_add(Tensor(row[None], source.dtype), [int(place), 0], target)


class _Index(int):
    is_first = is_last = False


def loop(*bounds, **hints):
    turns = list(map(_Index, range(*bounds)))
    if turns:
        turns[0].is_first = turns[-1].is_last = True
    return turns


def loop_unroll(count, *, unroll_list):
    done = 0
    for factor in sorted({*unroll_list, 1}, reverse=True):
        while done + factor <= count:
            yield done, factor
            done += factor


is_loop_begin, is_loop_end = operator.attrgetter("is_first"), operator.attrgetter("is_last")


def run(kernel, arguments):
    """What each argument holds afterwards."""
    tensors = {id(x): Tensor(x.astype(np.float64), x.dtype, is_parameter=True) for x in arguments}
    with np.errstate(all="ignore"):
        kernel(*(tensors[id(x)] for x in arguments))
    return [tensors[id(x)].data for x in arguments]
