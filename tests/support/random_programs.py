"""Random whole-tensor programs, as text that runs with NumPy or with Tilewright as `xp`.

All values are small integers, so that every order of evaluation gives exactly the same result.
"""

import math
import random

import numpy as np

SIZES = [1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 24, 32, 40, 64, 96, 130, 256, 300, 1024]
MOST_ELEMENTS = 40_000


class RandomProgram:
    def __init__(self, seed, most_elements=MOST_ELEMENTS):
        self.random = random.Random(seed)
        self.seed = seed
        self.most_elements = most_elements
        self.dtype = self.random.choice([np.float32, np.float32, np.float64, np.int32, np.int64])
        shape = self._shape()
        self.layouts = [
            (shape if self.random.random() < 0.8 else shape[-1:], self.random.randrange(9)) for _ in range(3)
        ]
        self.same = self.random.random() < 0.1
        self.lines = []
        self.values = dict(zip("abc", self.arguments(), strict=True))
        while len(self.lines) < 2 or self.random.random() < 0.87:
            self._add_line()
        made = [name for name in self.values if name not in "abc"]
        results = {*made[-1:], *self.random.sample(made, min(len(made), self.random.randrange(3)))}
        self.lines.append(f"return ({''.join(f'{name}, ' for name in sorted(results))})")
        self.text = "\n    ".join(["def program(a, b, c):", *self.lines])

    def function(self, xp):
        namespace = {"xp": xp}
        exec(self.text, namespace)
        return namespace["program"]

    def arguments(self):
        generator, arrays = np.random.default_rng(self.seed), []
        for shape, layout in self.layouts:

            def fill(*sizes):
                return generator.integers(-3, 4, sizes).astype(self.dtype)

            *rows, width = shape
            views = [
                lambda: fill(*shape[::-1]).T,  # noqa: B023
                lambda: fill(*rows, 2 * width)[..., ::2],  # noqa: B023
                lambda: fill(*rows, width + 3)[..., 1:-2],  # noqa: B023
                lambda: fill(*shape)[..., ::-1],  # noqa: B023
            ]
            arrays.append(views[layout]() if layout < len(views) else fill(*shape))
        return [arrays[0], arrays[0] if self.same else arrays[1], arrays[2]]

    def _shape(self):
        while True:
            sizes = SIZES + [5000, 33_000, 70_000] * (self.most_elements > MOST_ELEMENTS)
            shape = tuple(self.random.choice(sizes) for _ in range(self.random.choice([1, 2, 2, 2, 3, 3, 4])))
            if math.prod(shape) <= self.most_elements:
                return shape

    def _slices(self, shape):
        def one(size):
            low, high = sorted(self.random.choices([0, 1, size // 2, size - 1, size], k=2))
            plain = [":"] * 5 + [
                f"{low}:{high}",
                f":{size // 2}",
                f"{size // 2}:",
                "::2",
                "1::2",
                "::-1",
                "1:",
                ":-1",
            ]
            return self.random.choice([*plain, str(self.random.randrange(-size, size))] if size else plain)

        return ", ".join([*map(one, shape), "..."])

    def _reshaped(self, shape):
        shape, axis = list(shape), self.random.randrange(len(shape))
        if axis and self.random.random() < 0.5:
            shape[axis - 1 : axis + 1] = [-1]
        else:
            factor = self.random.choice([n for n in (1, 2, 3, 4, 8, 16, 32) if shape[axis] % n == 0])
            shape[axis : axis + 1] = self.random.choice([[-1, factor], [factor, -1]])
        return tuple(shape)

    def _add_line(self):
        pick, names = self.random.choice, list(self.values)
        x, y = pick(names[-2:] + names[-4:] + names), pick(names)
        value, name = self.values[x], f"v{len(self.lines)}"
        if not value.ndim:
            x, value = "a", self.values["a"]
        axis = pick([-1, -1, self.random.randrange(value.ndim)])
        axes = pick(
            [axis, axis, axis, None, tuple(self.random.sample(range(value.ndim), min(value.ndim, 2)))]
        )
        reduction = pick([f"xp.sum({x}, dtype={x}.dtype, ", f"xp.max({x}, ", f"xp.min({x}, "])
        order = tuple(self.random.sample(range(value.ndim), value.ndim))
        # NumPy copies when it cannot reshape in place, so reshapes are copied before any write to them.
        reshaped = f"xp.reshape({x}, {self._reshaped(value.shape)})"
        line = pick(
            [
                *[f"{name} = {x} {pick('+-*')} {y}"] * 3,
                f"{name} = xp.where({x} > {y}, {x}, 2)",
                f"{name} = {x} % 5 - {pick([1, 2])}",
                *[f"{name} = {x} - {reduction}axis={axes}, keepdims=True)"] * 3,
                *[f"{name} = xp.asarray({reduction}axis={axes}, keepdims={pick([True, False])}))"] * 2,
                *[f"{name} = {x}[{self._slices(value.shape)}]"] * 2,
                *[f"{name} = +{reshaped}"] * 2,
                f"{name} = +xp.reshape({x}, {y}.shape)",
                f"{name} = xp.reshape({reshaped} - xp.max({reshaped}, -1, keepdims=True), {x}.shape) + 1",
                f"{name} = xp.permute_dims({x}, {order})",
                *[f"{name} = xp.concat([{x}, {pick([x, y])}], axis={axis})"] * 2,
                f"{name} = +xp.reshape(xp.stack([{x}, -{x}], axis=-1), (*{x}.shape[:-1], -1))",
                f"{name} = xp.roll({x}, {pick([1, -3, 16])}, axis={axis})",
                f"{name} = xp.repeat({x}, {pick([2, 3, 16])}, axis={axis})",
                f"{name} = {x} * xp.arange({x}.shape[-1], dtype={x}.dtype)",
                f"{name} = xp.tril({x}, k={pick([-1, 0, 2])})" if value.ndim > 1 else f"{name} = +{x}",
                *[f"{y}[...] = +{x}", f"{y} += +{x}", f"{x}[...] = +xp.flip({x}, axis={axis})"],
                *[f"{x}[{self._slices(value.shape)}] = +{y}[{self._slices(self.values[y].shape)}]"] * 3,
                f"{x}[{self._slices(value.shape)}] *= 2",
            ]
        )
        trial = RandomProgram._replayed(self, [*self.lines, line])
        if trial and all(
            v.size <= 2 * self.most_elements and np.abs(v).max(initial=0) < 2000 for v in trial.values()
        ):
            self.lines.append(line)
            self.values = trial

    def _replayed(self, lines):
        namespace = {"xp": np, **dict(zip("abc", self.arguments(), strict=True))}
        try:
            exec("\n".join(lines), namespace)
        except (ValueError, IndexError, TypeError):
            return None
        values = {name: value for name, value in namespace.items() if name not in ("xp", "__builtins__")}
        return values if all(isinstance(value, np.ndarray) for value in values.values()) else None
