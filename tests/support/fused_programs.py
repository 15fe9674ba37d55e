"""Programs that fuse into one kernel. `xp` is NumPy or Tilewright."""


def normalise(xp, x):
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def chain(xp, x, w):
    return (xp.where(x > 0, xp.exp(-x), x * w) + 1,)


def many_reductions(xp, x, w):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    weights = xp.exp(normalise(xp, centred) - xp.max(x, axis=-1, keepdims=True))
    return weights / xp.sum(weights, axis=-1, keepdims=True), xp.min(centred, axis=-1), centred * w


def per_head(xp, x, w):
    return (normalise(xp, x.reshape(x.shape[0], -1, 64)).reshape(x.shape) * w,)


def row_then_groups(xp, x, w):
    groups = normalise(xp, x).reshape(x.shape[0], -1, 32)
    scale = xp.max(xp.abs(groups), axis=-1, keepdims=True)
    return (groups / scale).reshape(x.shape), scale[..., 0]


def groups_then_row(xp, x, w):
    return (normalise(xp, normalise(xp, x.reshape(x.shape[0], -1, 32)).reshape(x.shape) * w),)


def rows_regrouped(xp, x, w):
    return (normalise(xp, x.reshape(-1, 128)).reshape(x.shape) + x,)


def norm_then_rotate(xp, x, w):
    h, half = normalise(xp, x), x.shape[-1] // 2
    return (h * w + xp.concat([-h[:, half:], h[:, :half]], axis=-1),)


def rotate_pairs(xp, x, w):
    even, odd = x[:, ::2], x[:, 1::2]
    return (xp.stack([even * w[::2] - odd, odd * w[1::2] + even], axis=-1).reshape(x.shape),)


def norm_of_a_join(xp, x, w):
    return (normalise(xp, xp.concat([x[:, :100] * 2, x * w], axis=-1)),)


def join_of_norms(xp, x, w):
    return (xp.concat([normalise(xp, x[:, :100]), normalise(xp, x[:, 100:])], axis=-1),)


def rows_joined(xp, x, w):
    return (xp.concat([normalise(xp, x), x[1:] * w]),)


def assembled_in_parts(xp, x, w):
    y = xp.empty_like(x)
    y[:, ::2], y[:, 1::2] = x[:, 1::2], -x[:, ::2]
    return (normalise(xp, y),)


def in_place_with_a_residual(xp, x, w):
    x += w
    return (normalise(xp, x),)


FUSED = [
    chain,
    many_reductions,
    per_head,
    row_then_groups,
    groups_then_row,
    rows_regrouped,
    norm_then_rotate,
    rotate_pairs,
    norm_of_a_join,
    join_of_norms,
    rows_joined,
    assembled_in_parts,
    in_place_with_a_residual,
]
