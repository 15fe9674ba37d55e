"""What docs/functions.md says of `tw`, in NumPy. A kernel's text runs with this module in place of `tw`.

Results are exact: a float sum whose order could matter is `Unsettled`. It imports nothing of Tilewright.
"""

import builtins
import contextvars
import functools
import itertools
import math
import operator
import types

import ml_dtypes
import numpy as np

from fuzzing import random_model
from fuzzing.cases import Unsettled
from fuzzing.data import dtype_named, is_float

DTYPES = """float32 int32 float64 int64 bfloat16 float16 int8 uint8 int16 bool uint16 uint32 uint64
    float8_e4m3fn float8_e5m2""".split()  # noqa: SIM905
FLOAT32, INT32, INT64, BOOL = map(np.dtype, ("float32", "int32", "int64", "bool"))
# Gradients are compared within a tolerance, so any sum will do.
allows_rounding = contextvars.ContextVar("allows_rounding", default=False)


def _require_room(*shapes):
    """Before NumPy tries to hold what two long axes broadcast to."""
    if math.prod(np.broadcast_shapes(*shapes)) > 1 << 20:
        raise Unsettled


def _kind(dtype):
    return 2 if is_float(dtype) else int(dtype != BOOL)


def _wide(dtype):
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def cast(values, to):
    values, to = np.asarray(values), np.dtype(to)
    if values.dtype == to:
        return values
    values = values.astype(_wide(values.dtype))
    if _kind(to) == 1 and is_float(values.dtype):
        info, whole = np.iinfo(to), np.nan_to_num(values.astype(np.float64))
        return np.where(whole >= info.max, to.type(info.max), np.maximum(whole, info.min).astype(to))
    values = values.astype(_wide(to))
    if is_float(to) and to.itemsize == 1:
        values = np.clip(values, float(ml_dtypes.finfo(to).min), float(ml_dtypes.finfo(to).max))
    return np.asarray(values).astype(to)


def _promoted(a, b):
    if a == b:
        return a
    low, high = sorted((a, b), key=lambda dtype: (_kind(dtype), dtype.itemsize))
    if "float8" in a.name + b.name or (
        not is_float(high) and {a.name, b.name} & {"uint16", "uint32", "uint64"}
    ):
        raise Unsettled
    if _kind(low) == _kind(high) and low.itemsize == high.itemsize:
        return FLOAT32 if is_float(high) else np.dtype("int16")
    return high


def _common_dtype(operands):
    tensors = [x for x in operands if isinstance(x, Tensor)]
    _require_room(*(x.shape for x in tensors))
    numbers = [FLOAT32 if isinstance(x, float) else INT64 for x in operands if not isinstance(x, Tensor)]
    ranks = [x.dtype for x in tensors if x.ndim], [x.dtype for x in tensors if not x.ndim], numbers
    result, *weaker = (functools.reduce(_promoted, rank) for rank in ranks if rank)
    for dtype in weaker:
        result = _promoted(result, dtype) if _kind(dtype) > _kind(result) else result
    return result


def _operand(x, dtype):
    if isinstance(x, Tensor) and x.ndim:
        return cast(cast(x.values, dtype), _wide(dtype))
    given = np.asarray(x.values if isinstance(x, Tensor) else x)
    if _kind(dtype) == 1 and not np.iinfo(dtype).min <= int(given) <= np.iinfo(dtype).max:
        raise Unsettled
    return cast(given, _wide(dtype))


def _elementwise(function, kinds=(1, 2), *, compares=False):
    def apply(*operands):
        dtype = _common_dtype(operands)
        dtype = FLOAT32 if kinds == (2,) and not is_float(dtype) else dtype
        if _kind(dtype) not in kinds:
            raise Unsettled
        inputs = [_operand(x, dtype) for x in operands]
        if function in (np.add, np.subtract) and builtins.any(getattr(x, "is_product", 0) for x in operands):
            _require_exact(np.stack(np.broadcast_arrays(*inputs)), 0)
        result = function(*inputs)
        return Tensor.of(result if compares else cast(result, dtype))

    return apply


def _require_exact(terms, axis):
    if is_float(terms.dtype) and not allows_rounding.get():
        units = np.abs(np.nan_to_num(terms.astype(np.float64), posinf=0, neginf=0)) * 4
        if (units % 1).any() or np.max(units.sum(axis), initial=0) >= 2 ** (np.finfo(terms.dtype).nmant + 1):
            raise Unsettled


class Tensor:
    """`places` are positions in a flat `memory`, so that anything that rearranges them is a view."""

    # A sum may join the accumulation of a product.
    is_product = False

    def __init__(self, memory, places):
        self.memory, self.places = memory, np.asarray(places)
        self.dtype, self.shape, self.ndim = memory.dtype, self.places.shape, self.places.ndim
        self.size = self.places.size

    @staticmethod
    def of(array, *, writable=True):
        array = np.asarray(array)
        memory = array.flatten()
        memory.flags.writeable = writable
        return Tensor(memory, np.arange(array.size).reshape(array.shape))

    @property
    def values(self):
        return np.asarray(self.memory[self.places])

    def astype(self, dtype):
        return Tensor.of(cast(self.values, dtype))

    def reshape(self, *shape):
        return reshape(self, shape)

    def view(self, dtype):
        if is_float(dtype) or not self.ndim or (is_float(self.dtype) and np.isnan(self.values).any()):
            raise Unsettled
        return Tensor.of(np.ascontiguousarray(self.values).view(dtype), writable=False)

    T = mT = property(lambda self: Tensor(self.memory, self.places.mT))

    def __getitem__(self, key):
        entries = _entries(key)
        chosen = Tensor(self.memory, self.places[entries])
        is_element = not chosen.ndim and not builtins.any(entry is ... for entry in entries)
        is_copy = is_element or builtins.any(isinstance(entry, np.ndarray) for entry in entries)
        return +chosen if is_copy else chosen

    def __setitem__(self, key, value):
        places = np.asarray(self.places[_entries(key)])
        values = np.broadcast_to(
            cast(value.values if isinstance(value, Tensor) else value, self.dtype), places.shape
        )
        self._require_writable(places)
        self.memory[places] = values

    def _require_writable(self, places):
        if not self.memory.flags.writeable or np.unique(places).size < places.size:
            raise Unsettled

    def __pos__(self):
        return Tensor.of(self.values)

    def __matmul__(self, other):
        return matmul(self, other)

    def __bool__(self):
        return builtins.bool(self.values)

    def __abs__(self):
        return abs(self)

    def __index__(self):
        return operator.index(self.values[()])


def _entries(key):
    def plain(entry):
        if not isinstance(entry, Tensor):
            return entry.slice if isinstance(entry, Tile) else entry
        if (entry.values < 0).any():
            raise Unsettled
        return entry.values.astype(np.int64) if entry.ndim else int(entry.values)

    return tuple(map(plain, key if isinstance(key, tuple) else (key,)))


def _define_operators():
    def in_place(apply):
        def update(self, other):
            if _kind((result := apply(self, other)).dtype) > _kind(self.dtype):
                raise Unsettled
            self[...] = result
            return self

        return update

    binary = {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "floordiv": np.floor_divide,
        "mod": np.remainder,
    }
    table = {name: _elementwise(function) for name, function in binary.items()}
    table |= {name: _elementwise(getattr(operator, f"__{name}__"), (0, 1)) for name in ("and", "or", "xor")}
    table |= {name: _elementwise(getattr(operator, name), (1,)) for name in ("lshift", "rshift")}
    for name, apply in (table | {"truediv": _elementwise(np.divide, (2,))}).items():
        setattr(Tensor, f"__{name}__", apply)
        setattr(Tensor, f"__r{name}__", lambda self, other, apply=apply: apply(other, self))
        setattr(Tensor, f"__i{name}__", in_place(apply))
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Tensor, f"__{name}__", _elementwise(getattr(operator, name), (0, 1, 2), compares=True))
    Tensor.__neg__, Tensor.__invert__ = _elementwise(np.negative), _elementwise(np.invert, (0, 1))


def _on_places(function):
    return lambda x, *args, **kwargs: Tensor(x.memory, function(x.places, *args, **kwargs))


def _on_values(function):
    return lambda x, *args, **kwargs: Tensor.of(function(x.values, *args, **kwargs))


def _in_float64(function):
    return _elementwise(lambda x: np.asarray(function(x.astype(np.float64))).astype(x.dtype), (2,))


def _accumulating(function):
    def apply(x, axis=None, *, dtype=None, **options):
        dtype = np.dtype(dtype or (x.dtype if is_float(x.dtype) or x.dtype == np.uint64 else INT64))
        terms = cast(cast(x.values, dtype), _wide(dtype))
        if function in (np.prod, np.cumulative_prod) and is_float(dtype) and not allows_rounding.get():
            raise Unsettled
        _require_exact(terms, axis)
        return Tensor.of(cast(function(terms, axis=axis, dtype=terms.dtype, **options), dtype))

    return apply


def _comparing(function, keeps_dtype=False):
    def apply(x, axis=None, **options):
        result = function(cast(x.values, _wide(x.dtype)), axis=axis, **options)
        return Tensor.of(cast(result, x.dtype) if keeps_dtype else result)

    return apply


_define_operators()
globals().update({name: dtype_named(name) for name in DTYPES})
reshape, permute_dims, flip, expand_dims, moveaxis = map(
    _on_places, (np.reshape, np.transpose, np.flip, np.expand_dims, np.moveaxis)
)
roll, repeat, tile, tril, triu, zeros_like = map(
    _on_values, (np.roll, np.repeat, np.tile, np.tril, np.triu, np.zeros_like)
)
maximum, minimum, abs, sign, square = map(_elementwise, (np.maximum, np.minimum, np.abs, np.sign, np.square))
floor, ceil, trunc, round = (
    _elementwise(lambda x, rounded=rounded: rounded(x) if is_float(x.dtype) else x)
    for rounded in (np.floor, np.ceil, np.trunc, np.rint)
)
sqrt, exp, log1p, tanh, sin, erf, sigmoid = map(
    _in_float64,
    (np.sqrt, np.exp, np.log1p, np.tanh, np.sin, np.vectorize(math.erf, "d"), lambda x: 1 / (1 + np.exp(-x))),
)
sum, prod, cumulative_sum, cumulative_prod = map(
    _accumulating, (np.sum, np.prod, np.cumulative_sum, np.cumulative_prod)
)
max, min = _comparing(np.max, keeps_dtype=True), _comparing(np.min, keeps_dtype=True)
argmax, argmin, any, all, count_nonzero = map(
    _comparing, (np.argmax, np.argmin, np.any, np.all, np.count_nonzero)
)


def broadcast_to(x, shape):
    memory = x.memory.view()
    memory.flags.writeable = False
    return Tensor(memory, np.broadcast_to(x.places, shape))


def mean(x, axis=None, *, keepdims=False):
    dtype = x.dtype if is_float(x.dtype) else FLOAT32
    total = sum(x.astype(_wide(dtype)), axis, keepdims=keepdims)
    return (total / (x.size // builtins.max(total.size, 1))).astype(dtype)


def where(condition, a, b):
    dtype = _common_dtype([a, b])
    sides = (
        x.values if isinstance(x, Tensor) and x.dtype == dtype else cast(_operand(x, dtype), dtype)
        for x in (a, b)
    )
    return Tensor.of(np.where(condition.values, *sides))


def clip(x, low, high):
    return minimum(maximum(x, low), high)


def _joining(function):
    def apply(parts, axis=0):
        dtype = functools.reduce(_promoted, (part.dtype for part in parts))
        return Tensor.of(function([cast(part.values, dtype) for part in parts], axis=axis))

    return apply


concat, stack = _joining(np.concatenate), _joining(np.stack)


def arange(*bounds, dtype=INT64):
    return Tensor.of(cast(np.arange(*bounds), dtype))


def zeros(shape, dtype=FLOAT32):
    return Tensor.of(np.zeros(shape, dtype))


def matmul(a, b, out_dtype=None):
    are_alike = a.dtype == b.dtype or {a.dtype.name, b.dtype.name} == {"float8_e4m3fn", "float8_e5m2"}
    if not are_alike or a.dtype == BOOL or not a.ndim or not b.ndim:
        raise Unsettled
    _require_room((*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1] if b.ndim > 1 else 1))
    default = a.dtype if a.dtype.itemsize > 1 else FLOAT32 if is_float(a.dtype) else INT32
    if is_float(a.dtype):
        left, right = (cast(x.values, np.float64) for x in (a, b))
        sizes = [np.abs(np.nan_to_num(x, posinf=0, neginf=0)) for x in (left, right)]
        if builtins.any((x % 1).any() for x in sizes) and not allows_rounding.get():
            raise Unsettled
        _require_exact(cast(sizes[0] @ sizes[1], _wide(a.dtype))[None], 0)
        sums = cast(left @ right, _wide(a.dtype))
    else:
        sums = cast(a.values, INT64) @ cast(b.values, INT64)
        sums = cast(sums, f"{a.dtype.kind}{builtins.max(a.dtype.itemsize, 4)}")
    result = Tensor.of(cast(sums, out_dtype or default))
    result.is_product = True
    return result


def argsort(x, axis=-1, *, descending=False):
    if not x.ndim:
        raise ValueError("NumPy alone takes a scalar for a vector here")
    keys = cast(x.values, _wide(x.dtype))
    if not descending:
        return Tensor.of(np.argsort(keys, axis, kind="stable"))
    return Tensor.of(
        keys.shape[axis] - 1 - np.flip(np.argsort(np.flip(keys, axis), axis, kind="stable"), axis)
    )


def sort(x, axis=-1, *, descending=False):
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


def topk(x, k, axis=-1, *, largest=True):
    if k > x.shape[axis]:
        raise ValueError
    places = Tensor.of(np.take(argsort(x, axis, descending=largest).values, np.arange(k), axis))
    return take_along_axis(x, places, axis), places


def take_along_axis(x, indices, axis):
    if indices.ndim != x.ndim:
        raise ValueError
    _require_room(indices.shape, (*x.shape[:axis], 1, *x.shape[axis:][1:]))
    return Tensor.of(np.take_along_axis(x.values, *_entries(indices), axis))


def take(x, indices, axis, *, fill_value):
    places, size = indices.values.astype(np.int64), x.shape[axis]
    filling = cast(np.full_like(x.values.sum(axis, keepdims=True), fill_value), x.dtype)
    padded = np.concatenate([x.values, filling], axis)
    return Tensor.of(np.take(padded, np.where((places >= 0) & (places < size), places, size), axis))


def _named(target, key, mask):
    """The places of `target[key]`, and which of them the mask keeps. With one, the last entry is a tensor."""
    if mask is None:
        return (places := np.asarray(target.places[_entries(key)])), np.ones(places.shape, BOOL)
    *before, index = key if isinstance(key, tuple) else (key,)
    size, after = target.shape[len(before)], (..., *[None] * (target.ndim - len(before) - 1))
    places = target.places[(*before, np.clip(index.values, 0, size - 1))]
    kept = np.broadcast_to(mask.values[after] if mask.ndim <= index.ndim else mask.values, places.shape)
    if (kept & ((index.values < 0) | (index.values >= size))[after]).any():
        raise Unsettled
    return places, kept


def scatter(target, key, value, *, mask):
    places, kept = _named(target, key, mask)
    target._require_writable(places[kept])
    target.memory[places[kept]] = np.broadcast_to(cast(value.values, target.dtype), places.shape)[kept]


def _require_exact_sums(memory, places, terms):
    if is_float(memory.dtype) and not allows_rounding.get():
        sizes = np.abs(cast(memory, np.float64))
        np.add.at(sizes, places, np.abs(cast(terms, np.float64)))
        is_whole = not (terms % 1).any() and not (memory[places] % 1).any()
        if not is_whole or not np.all(sizes[places] <= 2 ** (ml_dtypes.finfo(memory.dtype).nmant + 1)):
            raise Unsettled


def _atomic(combine):
    """Updates of one element come in the order of their indices, which is one of those allowed."""

    def update(target, key, *operands, mask=None):
        dtype, memory = target.dtype, target.memory
        operands = [x.values if isinstance(x, Tensor) else np.asarray(x) for x in operands]
        is_narrow = dtype.itemsize < (2 if is_float(dtype) else 4)
        if is_narrow or builtins.any(_kind(x.dtype) > _kind(dtype) for x in operands):
            raise Unsettled
        target._require_writable(target.places)
        places, kept = _named(target, key, mask)
        operands = [np.broadcast_to(cast(x, dtype), places.shape)[kept] for x in operands]
        places, old = places[kept], np.zeros(kept.shape, dtype)
        if combine is np.add:
            _require_exact_sums(memory, places, *operands)
        order = np.argsort(places, kind="stable")
        turns = np.arange(places.size) - np.searchsorted(places[order], places[order])
        found = np.empty(places.size, dtype)
        for turn in np.split(order[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1]):
            found[turn] = memory[places[turn]]
            memory[places[turn]] = combine(found[turn], *(x[turn] for x in operands))
        old[kept] = found
        return Tensor.of(old)

    return update


def _compare_exchange(old, expected, new):
    if is_float(old.dtype) and not (np.isfinite(old).all() and old.all()):
        raise Unsettled  # the bits of a NaN and the sign of a zero are open
    return np.where(old == expected, new, old)


atomic_add, atomic_max, atomic_min, atomic_exchange, atomic_compare_exchange = map(
    _atomic, (np.add, np.maximum, np.minimum, lambda old, new: new, _compare_exchange)
)


def _drawing(function):
    def draw(seed, at, *others, stream=0):
        positions = at.values if isinstance(at, Tensor) else np.arange(math.prod(at)).reshape(at)
        flat = positions.astype(np.uint64).reshape(-1)
        drawn = function(operator.index(seed), flat, *others, operator.index(stream))
        return Tensor.of(drawn.reshape(positions.shape))

    return draw


random = types.SimpleNamespace(
    **{name: _drawing(getattr(random_model, name)) for name in ("bits", "uniform", "normal", "randint")}
)


def associative_scan(f, xs, axis, reverse=False):
    """By doubling, so `f` must be associative to the last bit."""
    done = [Tensor.of(np.moveaxis(x.values, axis, 0)[:: -1 if reverse else 1]) for x in xs]
    for distance in (1 << bit for bit in range((len(done[0].places) - 1).bit_length())):
        for x, new in zip(done, f([x[:-distance] for x in done], [x[distance:] for x in done]), strict=True):
            x[distance:] = new
    return [Tensor.of(np.moveaxis(x.values[:: -1 if reverse else 1], 0, axis)) for x in done]


def reduce(f, xs, axis):
    if not xs[0].shape[axis]:  # NumPy allows it if the result is empty too
        raise ValueError
    return [Tensor.of(x.values.take(-1, axis)) for x in associative_scan(f, xs, axis)]


def pad(x, widths, mode):
    if not x.size:  # NumPy refuses more than it has to
        raise Unsettled
    return Tensor.of(np.pad(x.values, widths, mode))


def searchsorted(x1, x2, *, side):
    dtype = _common_dtype([x1, x2])
    return Tensor.of(np.searchsorted(*(_operand(x, dtype) for x in (x1, x2)), side=side))


def bit_count(x):
    if _kind(x.dtype) != 1:
        raise Unsettled
    return Tensor.of(np.bitwise_count(x.values.view(f"u{x.dtype.itemsize}")).astype(x.dtype))


class Tile:
    def __init__(self, start, stop):
        self.start, self.stop, self.size, self.slice = start, stop, stop - start, slice(start, stop)

    @property
    def indices(self):
        return arange(self.start, self.stop)


def tiles(extent, tile=None):
    ends = (extent.start, extent.stop) if isinstance(extent, slice | Tile) else (0, extent)
    start, stop = map(operator.index, ends)
    starts = range(start, stop, tile or 1)
    return [Tile(at, builtins.min(at + tile, stop)) for at in starts] if tile else starts


def grid(*extents, tile=None):
    return itertools.product(*map(tiles, extents, tile)) if extents[1:] else tiles(*extents, tile)


def tensors_for(arguments):
    """Identical views are one tensor. An array that otherwise overlaps an earlier one is only read."""

    def identity(x):
        if not isinstance(x, np.ndarray) or not x.size:
            return id(x)
        return (
            x.ctypes.data,
            x.shape,
            *(step * (size > 1) for size, step in zip(x.shape, x.strides, strict=True)),
        )

    made = {}
    for number, x in enumerate(arguments):
        if isinstance(x, np.ndarray) and identity(x) not in made:
            earlier = (y for y in arguments[:number] if isinstance(y, np.ndarray))
            is_shared = builtins.any(np.may_share_memory(x, y) for y in earlier)
            made[identity(x)] = Tensor.of(x, writable=x.flags.writeable and not is_shared)
    return [made.get(identity(x), x) for x in arguments]


def run(kernel, arguments):
    """Returns the results, and leaves in the arguments what the kernel would."""
    tensors = tensors_for(arguments)
    with np.errstate(all="ignore"):
        results = [result.values for result in kernel(*tensors)]
    for array, tensor in zip(arguments, tensors, strict=True):
        if isinstance(tensor, Tensor) and tensor.memory.flags.writeable:
            array[...] = tensor.values
    return results
