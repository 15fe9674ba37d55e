"""Small Triton kernels. What Triton generates is right on hardware, so it calibrates the executor."""

import triton
import triton.language as tl


@triton.jit
def pointer_matmul(
    a, b, c, m, n, k,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, A_DOUBLED: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, k, BK):
        across, down = start + tl.arange(0, BK)[None, :], start + tl.arange(0, BK)[:, None]
        left_at = across * m + rows if A_TRANSPOSED else rows * k + across
        right_at = columns * k + down if B_TRANSPOSED else down * n + columns
        left = tl.load(a + left_at, (rows < m) & (across < k), other=0.0)
        right = tl.load(b + right_at, (down < k) & (columns < n), other=0.0)
        if A_DOUBLED:  # a computed operand stays in registers
            left = (left.to(tl.float32) * 2).to(left.dtype)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def descriptor_matmul(
    a, b, c, k,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, A_DOUBLED: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), c.dtype)
    for start in range(0, k, BK):
        left = a.load([start, row]).T if A_TRANSPOSED else a.load([row, start])
        right = b.load([column, start]).T if B_TRANSPOSED else b.load([start, column])
        if A_DOUBLED:
            left = (left.to(tl.float32) * 2).to(left.dtype)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    c.store([row, column], total)


@triton.jit
def descriptor_copy(source, target, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Adds a number that depends on each element's place. Otherwise a wrong swizzle would undo itself."""
    row, column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    tile = source.load([row, column])
    places = tl.arange(0, ROWS)[:, None] + 2 * tl.arange(0, COLUMNS)[None, :]
    target.store([row, column], tile + places.to(tile.dtype))


@triton.jit
def descriptor_box(source, out, i, j, k, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
    places = (tl.arange(0, A)[:, None, None] * B + tl.arange(0, B)[None, :, None]) * C + tl.arange(0, C)
    tl.store(out + places, source.load([i, j, k]))


@triton.jit
def descriptor_sum(source, target, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    target.atomic_add([0, 0], source.load([tl.program_id(0) * ROWS, 0]))


@triton.jit
def _attend(query, keys, values, visible, peak, weight, total):
    scores = tl.where(visible, tl.dot(query, keys.T), float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    shares, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    total = tl.dot(shares.to(values.dtype), values, total * decay[:, None])
    return higher, weight * decay + tl.sum(shares, 1), total


@triton.jit
def pointer_attention(q, k, v, out, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    """Causal, with powers of two for weights."""
    rows, features = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, D)[None, :]
    query = tl.load(q + rows * D + features)
    peak, weight = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    total = tl.zeros((BM, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BM, BN):
        seen = start + tl.arange(0, BN)
        keys, values = tl.load(k + seen[:, None] * D + features), tl.load(v + seen[:, None] * D + features)
        peak, weight, total = _attend(query, keys, values, seen[None, :] <= rows, peak, weight, total)
    tl.store(out + rows * D + features, total / weight[:, None])


@triton.jit
def descriptor_attention(q, k, v, out, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    row = tl.program_id(0) * BM
    query = q.load([row, 0])
    peak, weight = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    total = tl.zeros((BM, D), tl.float32)
    for start in range(0, row + BM, BN):
        visible = start + tl.arange(0, BN)[None, :] <= row + tl.arange(0, BM)[:, None]
        keys, values = k.load([start, 0]), v.load([start, 0])
        peak, weight, total = _attend(query, keys, values, visible, peak, weight, total)
    out.store([row, 0], (total / weight[:, None]).to(out.dtype))


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + columns, columns < n, other=float("-inf")).to(tl.float32)
    shares = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * n + columns, shares / tl.sum(shares, 0), columns < n)


@triton.jit
def layer_norm(x, out, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + places).to(tl.float32)
    centred = row - tl.sum(row, 0) / BLOCK
    tl.store(out + places, centred * tl.rsqrt(tl.sum(centred * centred, 0) / BLOCK))


@triton.jit
def reductions(x, sums, peaks, places, ROWS: tl.constexpr, COLUMNS: tl.constexpr, AXIS: tl.constexpr):
    tile = tl.load(x + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])
    kept = tl.arange(0, ROWS if AXIS else COLUMNS)
    tl.store(sums + kept, tl.sum(tile, AXIS))
    tl.store(peaks + kept, tl.max(tile, AXIS))
    tl.store(places + kept, tl.argmin(tile, AXIS))


@triton.jit
def scan(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, AXIS: tl.constexpr, REVERSE: tl.constexpr):
    places = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + places, tl.cumsum(tl.load(x + places), AXIS, REVERSE))


@triton.jit
def sort(x, out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.sort(tl.load(x + tl.arange(0, BLOCK))))


@triton.jit
def transpose(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    tile = tl.load(x + rows[:, None] * COLUMNS + columns[None, :])
    tl.store(out + columns[:, None] * ROWS + rows[None, :], tile.T)


@triton.jit
def convert(x, out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)).to(out.dtype.element_ty))


@triton.jit
def scatter_add(x, bins, out, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + tl.load(bins + places), tl.load(x + places))
