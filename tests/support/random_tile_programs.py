"""Random kernels with loops, branches, products and gathers, on integers, so that NumPy's result is exact."""

import importlib.util
import random
import types

import numpy as np

import tilewright as tw


def _tiles(extent, tile):
    return [slice(start, min(start + tile, extent)) for start in range(0, extent, tile)]


# The same source runs as plain Python with this in place of `tw`.
ON_NUMPY = types.SimpleNamespace(
    grid=_tiles,
    tiles=_tiles,
    atomic_add=np.add.at,
    **{name: getattr(np, name) for name in ("sum", "max", "where", "sort", "maximum", "concat", "int32")},
    cumulative_sum=np.cumsum,
)


class _Writer:
    """Values are of a kind: a "matrix" like `x`, a "row" of it, a "number", or the rows of a tile."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = []
        self.names = {"matrix": ["x", "y"], "row": [], "number": []}
        self.indices = ["0", "order[0]"]
        self.count = 0
        # Inside a grid, only what is made there may change.
        self.frozen = None
        self.can_break = False

    def pick(self, *options):
        return self.random.choice(options)()

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def index(self):
        return self.random.choice(self.indices[-3:])

    def tall(self):
        return self.random.choice([kind for kind in self.names if kind not in ("row", "number")])

    def leaf(self, kind):
        if self.names[kind] and self.random.random() < 0.7:
            return self.random.choice(self.names[kind])
        matrix = self.random.choice(self.names["matrix"])
        subscripts = {"matrix": "", "row": f"[{self.index()}]", "number": f"[{self.index()}, -1]"}
        return matrix + subscripts.get(kind, f"[{kind}]")

    def value(self, kind, depth=2):
        """Always a new tensor, never a view."""
        if depth == 0:
            return f"({self.leaf(kind)} + {self.random.randrange(3)})"

        def sub(of=kind):
            return self.leaf(of) if self.random.random() < 0.5 else self.value(of, depth - 1)

        options = [
            lambda: f"({sub()} {self.random.choice('+-*^')} {sub()})",
            lambda: f"({sub()} // 3 + {sub('number')})",
            lambda: f"tw.maximum({sub()}, {sub()})",
        ]
        if kind == "number":
            options += [
                lambda: f"tw.sum({sub(self.tall())}, dtype=tw.int32)",
                lambda: f"tw.max({sub('row')})",
            ]
        else:
            options += [
                lambda: f"({sub()} @ w)",
                lambda: f"({sub()} + {sub()} @ w.T)",
                lambda: f"tw.cumulative_sum({sub()}, axis={self.random.choice([0, -1])}, dtype=tw.int32)",
                lambda: f"tw.sort({sub()})",
                lambda: f"tw.concat([{sub()}[..., 2:], {sub()}[..., :2]], axis=-1)",
                lambda: f"({sub()} - {sub('row')})",
            ]
        if kind == "row":
            options += [lambda: f"tw.sum({sub(self.tall())}, axis=0, dtype=tw.int32)"] * 2
        elif kind != "number":
            rows = "order" if kind == "matrix" else f"order[{kind}]"
            options += [
                lambda: f"({sub()} - tw.max({sub()}, axis=1, keepdims=True))",
                lambda: f"{sub('matrix')}[{rows}]",
            ]
        return self.pick(*options)

    def own(self, kind):
        return [name for name in self.names[kind] if name not in (self.frozen or ())]

    def assignment(self):
        kind = self.random.choice([kind for kind in self.names if self.frozen is None or kind != "matrix"])
        value, own, roll = self.value(kind), self.own(kind), self.random.random()
        if not own or roll < 0.25:
            self.names[kind].append(name := self.fresh("v"))
            return f"{name} = {value}"
        name = self.random.choice(own)
        if kind == "number" or (roll < 0.6 and name not in "xy"):
            return f"{name} = {self.random.choice([f'{name} + ', ''])}{value}"
        return self.random.choice(
            [f"{name} += {value}", f"{name}[...] = {value}", f"{name}[..., 1:] = {value}[..., :-1]"]
        )

    def store(self):
        if self.frozen is not None:
            return f"z[{self.grid_tile}] += {self.value(self.grid_tile)}"
        target, kind = self.random.choice([*self.names["matrix"], "z", "z"]), self.tall()
        rows = "order" if kind == "matrix" else f"order[{kind}]"
        return self.pick(
            lambda: f"{target}[{self.index()}] = {self.value('row')}",
            lambda: f"{target}[{'...' if kind == 'matrix' else kind}] = {self.value(kind)}",
            lambda: f"{target}[{'...' if kind == 'matrix' else kind}] += {self.value(kind)}",
            lambda: f"{target}[{rows}] = {self.value(kind)}",
            lambda: f"tw.atomic_add({target}, {rows} // 2, {self.value(kind)})",
        )

    def condition(self):
        return self.pick(lambda: f"{self.value('number', 1)} % 3 == 0", lambda: f"{self.index()} == 0")

    def region(self, level):
        before = {kind: list(names) for kind, names in self.names.items()}, list(self.indices)
        state = self.frozen, self.can_break
        indent, kind = "    " * level, self.random.choice(["range", "tiles", "tiles", "grid", "if", "while"])
        name = self.fresh("i")
        if kind == "range":
            count = self.random.choice(["x.shape[0]", "order[1]", f"{self.index()}, x.shape[0], 3"])
            self.lines.append(f"{indent}for {name} in range({count}):")
            self.indices.append(name)
        elif kind == "while":
            self.lines += [f"{indent}{name} = order[0] * 0", f"{indent}while {name} < order[2] % 3:"]
            self.lines.append(f"{indent}    {name} = {name} + 1")
        elif kind == "if":
            self.lines.append(f"{indent}if {self.condition()}:")
        else:
            is_grid = kind == "grid" and self.frozen is None
            extent = self.random.choice(["x.shape[0]", "x.shape[0]", "order[1]"])
            tile = self.random.choice([1, 3, 4, 16, 100])
            self.lines.append(
                f"{indent}for {name} in tw.{'grid' if is_grid else 'tiles'}({extent}, tile={tile}):"
            )
            self.names[name] = []
            self.indices.append(f"{name}.start")
            if is_grid:
                self.frozen, self.grid_tile = {n for names in self.names.values() for n in names}, name
        if kind != "if":
            self.can_break = self.frozen is state[0]
        self.block(level + 1)
        self.names, self.indices = {kind: list(names) for kind, names in before[0].items()}, before[1]
        if kind == "if" and self.random.random() < 0.5:
            self.lines.append(f"{indent}else:")
            self.block(level + 1)
            self.names = before[0]
        self.frozen, self.can_break = state

    def block(self, level):
        for _ in range(self.random.randint(1, 5 - level)):
            roll = self.random.random()
            if roll < 0.5 - 0.1 * level and level < 4:
                self.region(level)
            elif roll > 0.95 and self.can_break:
                leave = self.random.choice(["break", "continue"])
                self.lines.append(f"{'    ' * level}if {self.condition()}: {leave}")
            else:
                self.lines.append("    " * level + self.pick(self.assignment, self.assignment, self.store))


def source_of(seed):
    writer = _Writer(seed)
    writer.lines += [f"    {writer.assignment()}" for _ in range(2)]
    writer.region(1)
    writer.block(1)
    results = "".join(f"{name} + 0, " for names in writer.names.values() for name in names)
    return "\n".join(["def kernel(x, y, z, w, order):", *writer.lines, f"    return {results}", ""])


def load(seed, folder, namespace=tw):
    """From a file, as run-time control flow needs the source."""
    path = folder / f"program{seed}.py"
    path.write_text(source_of(seed))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.tw = namespace
    return module.kernel


def arguments(seed):
    generator = np.random.default_rng(seed)
    rows, width = generator.choice([3, 7, 18]), generator.choice([3, 8, 21, 40])
    shapes = [(rows, width)] * 3 + [(width, width)]
    return [*(generator.integers(-9, 9, shape, np.int32) for shape in shapes), generator.permutation(rows)]


def check(seed, folder, run):
    want, got = arguments(seed), arguments(seed)
    with np.errstate(all="ignore"):
        want += load(seed, folder, ON_NUMPY)(*want)
    got += run(load(seed, folder), *got)
    for number, (a, b) in enumerate(zip(got, want, strict=True)):
        np.testing.assert_array_equal(a, b, err_msg=f"output {number} of\n{source_of(seed)}")
