"""Windows, stores and reshapes, and the subscripts that stand for them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright import language as tw
from tilewright.ascend.pypto import _boxes
from tilewright.ascend.pypto._boxes import Contents, are_equal, clamped, reshaped, resized, start_of
from tilewright.ascend.pypto._cells import Alias
from tilewright.ascend.pypto._enums import DataType, native
from tilewright.ascend.pypto._failures import misuse, operation
from tilewright.ascend.pypto._tensor import Tensor, holding, made, read, shape_of
from tilewright.ascend.pypto.symbolic_scalar import SymbolicScalar, expr_of, is_scalar
from tilewright.ir import dtypes, maps
from tilewright.ir.dtypes import Kind
from tilewright.ir.index import ONE, ZERO, Expr, Shape, exact_quotient, minimum, nonnegative, product
from tilewright.ir.maps import IndexMap
from tilewright.ir.ops import Iota
from tilewright.language import integers
from tilewright.language.values import tensor_of
from tilewright.staging.trace import current


def _for_each_axis(given: Any, rank: int, what: str) -> Shape:
    if not isinstance(given, list | tuple) or len(given) != rank:
        raise misuse(f"{what} must be a list of {rank} scalars, one for each axis, not {given!r}")
    return tuple(expr_of(entry, f"each of {what}") for entry in given)


def valid_within(valid_shape: Any, shape: Shape) -> Shape:
    if valid_shape is None or valid_shape == []:
        return shape
    return tuple(map(clamped, _for_each_axis(valid_shape, len(shape), "`valid_shape`"), shape))


def _window(source: Contents, offsets: Sequence[Expr], sizes: Shape) -> Contents:
    starts = list(map(start_of, offsets, source.shape))
    valid = tuple(
        clamped(own - start, size) for own, start, size in zip(source.valid, starts, sizes, strict=True)
    )
    return Contents(sizes, valid, _boxes.window(source.data, starts, sizes))


@operation
def view(
    input: Tensor, shape: Any = None, offsets: Any = None, *, valid_shape: Any = None, dtype: Any = None
) -> Tensor:
    source = read(input)
    if isinstance(shape, DataType) or (shape is None and dtype is not None):
        return _reinterpreted(source, shape or dtype)
    rank = len(source.shape)
    sizes = shape_of(shape, "the shape of a view")
    if len(sizes) != rank or not all(size.is_fixed for size in sizes):
        raise misuse(f"a view of {input!r} needs a constant shape of rank {rank}, not {shape}")
    seen = _window(source, _for_each_axis(offsets, rank, "`offsets`"), sizes)
    valid = seen.valid if valid_shape is None else valid_within(valid_shape, sizes)
    for entry, size in zip(valid_shape or (), source.shape, strict=False):
        if isinstance(entry, int) and entry > size.high:
            raise misuse(f"the valid shape {valid_shape} exceeds that of the source, {input!r}")
    return made(seen.data, sizes, valid)


def _reinterpreted(source: Contents, dtype: DataType) -> Tensor:
    own, to = source.data.dtype.itemsize, native(dtype).itemsize
    if (source.shape[-1] * own).common_factor % to:
        raise misuse(f"the last axis of shape {list(source.shape)} is not a whole number of {dtype} elements")
    whole = source.part((*source.known[:-1], source.shape[-1])).view(native(dtype))
    return made(whole, *((*box[:-1], box[-1] * own // to) for box in (source.shape, source.valid)))


def destination(src: Tensor, offsets: Any, dst: Tensor) -> tuple[tw.Tensor, tw.Tensor]:
    """Where the valid part of `src` goes, and that part; both are clipped to `dst`."""
    value = read(src, "the source")
    if not isinstance(dst, Tensor):
        raise misuse(f"the destination must be a tensor, not {dst!r}")
    if (src.dim, src.dtype) != (len(dst._cell.shape), dst.dtype):
        raise misuse(f"cannot store {src!r} in {dst!r}", "their ranks and dtypes must be equal")
    memory = dst._writable().memory()
    starts = map(start_of, _for_each_axis(offsets, src.dim, "`offsets`"), memory._extents)
    target = _boxes.window(memory, list(starts), value.valid)
    return target, value.part(target._extents)


@operation
def assemble(*arguments: Any, parallel: bool = False) -> None:
    if len(arguments) not in (2, 3):
        raise misuse("`assemble` takes a source, offsets and a destination; or a list of pairs and that")
    *given, dst = arguments
    for src, offsets in [given] if len(given) == 2 else given[0]:
        target, part = destination(src, offsets, dst)
        target._write(part._read())


@operation
def atomic_add(src: Tensor, offsets: Any, dst: Tensor) -> None:
    """Iterations that add to one place run in order, so a plain addition serves."""
    target, part = destination(src, offsets, dst)
    current().dialect.adds += 1  # type: ignore[attr-defined]
    target._write((target + part)._read())


@operation
def reshape(input: Tensor, shape: Any, *, valid_shape: Any = None, inplace: bool = False) -> Tensor:
    source = read(input)
    to = _inferred(shape, product(source.shape))
    if (product(to) - product(source.shape)).constant:
        raise misuse(
            f"cannot reshape {input!r} to {list(shape)}", "the number of elements must stay the same"
        )
    if inplace:
        if valid_shape:
            raise misuse("an in-place reshape cannot have a `valid_shape`")
        return holding(Alias(input._writable(), to))
    if any(size.constant is None for size in (*source.shape, *to)):
        raise misuse(f"cannot reshape {input!r} to {list(to)}", "with dynamic sizes, pass `inplace=True`")
    valid, kept = valid_within(valid_shape, to), _keeping_positions(source.data, source.shape, to)
    gap = product(source.valid) - product(valid)
    if not valid_shape or nonnegative(gap - 1) or nonnegative(-gap - 1) or _stays_put(source, to, valid):
        return made(kept, to, valid)
    builder, compacted = current().builder, reshaped(source.part(), valid)
    either = builder.choose(valid, minimum(gap, -gap), compacted._read(), resized(kept, valid)._read())
    return made(tensor_of(either), to)


def _inferred(shape: Any, count: Expr) -> Shape:
    if isinstance(shape, list | tuple) and sum(isinstance(size, int) and size == -1 for size in shape) == 1:
        known = product(expr_of(size) for size in shape) * -1
        shape = [
            SymbolicScalar(count // known) if isinstance(size, int) and size == -1 else size for size in shape
        ]
    return shape_of(shape)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """Runs of axes of the two shapes that have equally many elements."""
    i = j = 0
    while i < len(old) or j < len(new):
        a, b = min(i + 1, len(old)), min(j + 1, len(new))
        while (gap := product(old[i:a]).low - product(new[j:b]).low) != 0:
            a, b = (a + 1, b) if gap < 0 else (a, b + 1)
        while old[a:] and new[b : b + 1] != (ONE,) and old[a] == 1:
            a += 1
        yield range(i, a), range(j, b)
        i, j = a, b


def _box_after(box: Shape, old: Shape, new: Shape) -> tuple[Shape, Shape]:
    """A box of `old` that has all of `box` and is a box of `new` too, in both shapes."""
    before, after = list(old), list(new)
    for own, to in _groups(old, new):
        long = [axis for axis in own if old[axis] != 1]
        first = next((axis for axis in to if new[axis] != 1), to[0] if to else None)
        if first is None or any(box[axis] != old[axis] for axis in long[1:]):
            continue
        count = product(box[axis] for axis in own)
        if (rows := exact_quotient(count, product(new[first + 1 : to.stop]))) is not None:
            after[first] = clamped(rows, new[first])
            before[own.start : own.stop] = box[own.start : own.stop]
    return tuple(before), tuple(after)


def _keeping_positions(data: tw.Tensor, old: Shape, new: Shape) -> tw.Tensor:
    """A ragged leading axis stays ragged, with no padding."""
    if ZERO in old:
        return reshaped(data, new)
    before, after = _box_after(data._extents, old, new)
    # The map is that of the full shapes, whose strides are constant.
    return resized(data, before)._viewed(IndexMap(after, maps.reshape(old, new).at(maps.coordinates(after))))


def _stays_put(source: Contents, to: Shape, valid: Shape) -> bool:
    """Whether to compact the valid elements would leave each where it is."""

    def is_prefix(box: Shape, shape: Shape) -> bool:
        return all(
            are_equal(*pair) for pair in [pair for pair in zip(box, shape, strict=True) if pair[1] != 1][1:]
        )

    before, after = _box_after(source.valid, source.shape, to)
    is_same_box = before == source.valid and all(map(are_equal, after, valid))
    return is_same_box or (is_prefix(source.valid, source.shape) and is_prefix(valid, to))


def _entries(tensor: Tensor, key: Any) -> list[Any]:
    entries = list(key) if isinstance(key, tuple) else [key]
    rank, ellipses = len(tensor._cell.shape), [at for at, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1 or len(entries) - len(ellipses) > rank:
        raise misuse(f"too many indices for {tensor!r}")
    at = ellipses[0] if ellipses else len(entries)
    entries[at : at + 1] = [slice(None)] * (rank - len(entries) + len(ellipses))
    for entry in entries:
        if not (is_scalar(entry) or isinstance(entry, slice)) or getattr(entry, "step", None) not in (
            None,
            1,
        ):
            raise misuse(f"{entry!r} cannot index a tensor", "use scalars, `...`, and slices with no step")
    return entries


def _is_bare(key: Any) -> bool:
    entries = key if isinstance(key, tuple) else (key,)
    return all(
        isinstance(e, slice) and e.start is None and e.stop is None and e.step is None for e in entries
    )


def _place(bound: Any, size: Expr, default: Expr) -> Expr:
    if bound is None:
        return default
    at = expr_of(bound, "an index")
    return at + size if isinstance(bound, int) and bound < 0 else at


def _starts(tensor: Tensor, entries: list[Any]) -> list[Expr]:
    for entry, size in zip(entries, tensor._cell.shape, strict=True):
        if isinstance(entry, int) and not -size.high <= entry < size.high:
            raise misuse(f"index {entry} is out of range for {tensor!r}")
    firsts = (entry.start if isinstance(entry, slice) else entry for entry in entries)
    return [_place(first, size, ZERO) for first, size in zip(firsts, tensor._cell.shape, strict=True)]


def subscript(tensor: Tensor, key: Any) -> Any:
    if isinstance(key, slice) and _is_bare(key):
        return tensor
    source, entries = read(tensor), _entries(tensor, key)
    starts, kept = (
        _starts(tensor, entries),
        [n for n, entry in enumerate(entries) if isinstance(entry, slice)],
    )
    sizes = [ONE] * len(entries)
    for axis in kept:
        sizes[axis] = _place(entries[axis].stop, source.shape[axis], source.shape[axis]) - starts[axis]
        if not _is_bare(key) and (sizes[axis].constant is None or sizes[axis].low < 1):
            raise misuse(
                f"the size of a slice must be a positive constant, but axis {axis} gets {sizes[axis]}",
                "use `view`, with a constant shape and a `valid_shape`",
            )
    seen = _window(source, starts, tuple(sizes))
    if not kept:
        return _element(seen)
    shape = tuple(sizes[axis] for axis in kept)
    if len(kept) == len(entries):
        return made(seen.data, shape, seen.valid)
    # An index that is out of range leaves nothing valid.
    first, *rest = (seen.valid[axis] for axis in kept)
    first = clamped(first * product(own for axis, own in enumerate(seen.valid) if axis not in kept), shape[0])
    return made(_keeping_positions(seen.data, seen.shape, shape), shape, (first, *rest))


def _element(seen: Contents) -> SymbolicScalar:
    if seen.data.dtype.kind is Kind.FLOAT:
        raise misuse(f"only integers can be read as scalars, not {seen.data.dtype}", "take a slice of size 1")
    return SymbolicScalar(integers.expr_of(reshaped(seen.part(seen.shape), ())._read()))


def assign(tensor: Tensor, key: Any, value: Any) -> None:
    entries = _entries(tensor, key)
    starts, slices = _starts(tensor, entries), [isinstance(entry, slice) for entry in entries]
    if not any(slices) and not isinstance(value, Tensor):
        value = made(
            reshaped(number_as(value, tensor._cell.dtype), (ONE,) * len(slices)), (ONE,) * len(slices)
        )
    elif not isinstance(value, Tensor):
        raise misuse(f"only a tensor can be assigned to a slice, not {value!r}", "make one with `full`")
    elif _is_bare(key):
        return tensor.move(value)
    elif value.dim != len(slices):
        contents = read(value)
        if value.dim != sum(slices) and (any(slices) or math.prod(value.shape) != 1):
            raise misuse(f"{value!r} must have an axis for each of the {sum(slices)} slices")
        shape, valid = (
            tuple(next(own) if is_slice else ONE for is_slice in slices)
            for own in (iter(contents.shape), iter(contents.valid))
        )
        value = made(
            contents.part()[tuple(slice(None) if s else None for s in slices)]
            if any(slices)
            else reshaped(contents.part(contents.shape), shape),
            shape,
            valid,
        )
    return assemble(value, [SymbolicScalar(start) for start in starts], tensor)


def number_as(number: Any, dtype: dtypes.DType) -> tw.Tensor:
    """A tensor with no axes."""
    builder = current().builder
    if isinstance(number, SymbolicScalar):
        return tensor_of(builder.cast(builder.add(Iota(dtypes.int64, (), number._expr)), dtype))
    if not isinstance(number := getattr(number, "item", lambda: number)(), int | float):
        raise misuse(f"a number is needed here, not {number!r}")
    return tensor_of(builder.constant(number, dtype))
