"""Random `tw` programs on whole tensors. Each line is tried on the model, and kept if that settles it."""

import ast
import math
import re

import numpy as np

from fuzzing import tensor_model as model
from fuzzing.cases import Unsettled, array_text, case_text, draw_settings
from fuzzing.data import LAYOUTS, array_maker

# On both sides of the widths of vectors, warps and tiles.
SIZES = (
    3,
    1,
    2,
    4,
    5,
    6,
    7,
    8,
    12,
    16,
    17,
    24,
    31,
    32,
    33,
    40,
    64,
    65,
    96,
    130,
    255,
    256,
    300,
    1024,
    1027,
    2056,
)
COMMON_DTYPES = (*["float32"] * 5, *["int32"] * 3, "bfloat16", "bfloat16", "float16", *model.DTYPES)


class TensorProgram:
    kind = "tensors"
    most_lines = 14
    layouts = (*["dense"] * 7, *LAYOUTS)

    def __init__(self, choices):
        self.choices, self.pick = choices, choices.pick
        self.settings = draw_settings(choices)
        self.most_elements = self.draw_size()
        self.shape = self._draw_shape()
        self.arguments = self._draw_arguments()
        self.lines = []
        self._replay()
        choices.repeat(self._add_line, 3, self.most_lines, 90)

    def returning(self):
        """The lines, and one that returns the last values that nothing uses."""
        made = [name for name in self.values if name.startswith("v")]
        unused = [name for name in made if len(re.findall(rf"\b{name}\b", " ".join(self.lines))) == 1]
        results = {
            *unused[-3:],
            *made[-1:],
            *([self.pick(*made)] if made and self.choices.chance(25) else []),
        }
        return [*self.lines, f"return [{', '.join(sorted(results))}]"]

    def text(self):
        lines, calls = self.returning(), [self._call(shape) for shape in self.shapes_of_calls()]
        return case_text(self.kind, "import tilewright as tw", self.settings, "a, b, c, at, n", lines, calls)

    def draw_size(self):
        return self.pick(*[600] * 3, *[5000] * 6, 20_000, 80_000)

    def draw_contents(self, dtype):
        """The dtype and the values of an argument, given the dtype of most."""
        own = self.pick(*COMMON_DTYPES) if self.choices.chance(25) else dtype
        return own, "extreme" if self.choices.chance(20) else "small"

    def shapes_of_calls(self):
        """No variant may take a call that its guards should keep out, and what NumPy refuses is refused."""
        shapes = [self.shape]
        if self.choices.chance(25):
            other, axis = list(self.shape), self.choices.below(len(self.shape))
            other[axis] = max(self.pick(other[axis] + 1, other[axis] - 1, other[axis] * 2, 1, 0), 0)
            shapes.append(tuple(other))
        return shapes

    def _draw_shape(self):
        shape = []
        for _ in range(self.pick(1, 2, 2, 2, 2, 3, 3, 4)):
            room = self.most_elements // math.prod(filter(None, shape))
            sizes = [size for size in (*SIZES, 4100, 9000, 33_000, 70_000) if size <= room]
            shape.append(0 if self.choices.chance(2) else self.pick(*sizes))
        return tuple(self.choices.shuffled(shape))

    def _draw_arguments(self):
        """For each, the function from the call's shape to its text."""
        dtype, seed = self.pick(*COMMON_DTYPES), self.choices.below(100)

        def tensor(number, cut):
            own, values = self.draw_contents(dtype)
            layout = self.pick(*self.layouts)
            return lambda shape: array_text(cut(shape), own, layout, values, seed + number)

        cuts = [
            *[lambda shape: shape] * 5,
            lambda shape: shape[-1:],
            lambda shape: (*shape[:-1], 1),
            lambda shape: shape[::-1],
            lambda shape: (shape[-1], shape[0]),
        ]
        first, second, third = tensor(0, cuts[0]), tensor(1, self.pick(*cuts)), tensor(2, self.pick(*cuts))
        alias = self.pick("a", "a", "a[::-1]", "a[..., :1]", "a[1:]") if self.choices.chance(15) else None
        places = array_text((self.pick(5, 1, 16, 37),), self.pick("int64", "int32", "uint8"), values=(0, 50))
        number = self.pick(2, 0, 1, 5, 17)
        return [
            lambda shape: f"a := {first(shape)}",
            (lambda _: alias) if alias else second,
            third,
            lambda _: places,
            lambda _: str(number),
        ]

    def _call(self, shape):
        return [argument(shape) for argument in self.arguments]

    def _replay(self):
        arguments = eval(f"[{', '.join(self._call(self.shape))}]", {"array": array_maker()})
        self.values = dict(zip(("a", "b", "c", "at", "n"), model.tensors_for(arguments), strict=True))
        self._run(self.lines)

    def _run(self, lines):
        with np.errstate(all="ignore"):
            exec("\n".join(lines), {"tw": model}, self.values)

    def _add_line(self):
        names = [name for name in self.values if name not in ("at", "n", "i")]
        self.x = self.pick(*names[-1:] * 8, *names[-2:] * 2, *names)
        self.value = self.values[self.x]
        if not self.value.ndim and not self.choices.chance(30):
            self.x, self.value = "a", self.values["a"]
        self.y = self.pick(*(name for name in names if _broadcast(self.values[name].shape, self.value.shape)))
        self.axis = self.pick(-1, self.choices.below(self.value.ndim), 0)
        self.name = f"v{len(self.lines)}"
        line = self.choices.call(*self.statements()) if self.value.ndim else self._arithmetic()
        is_value = isinstance(ast.parse(line).body[0], ast.Expr) and not line.startswith(
            ("tw.atomic_", "tw.scatter")
        )
        lines = [f"{self.name} = {line}"] if is_value else line.split("\n")
        try:
            # Staging also sees what is not reached with these arguments.
            if lines[1:]:
                self._run(["i = 1", *(line.strip() for line in lines if not line.endswith(":"))])
                self._replay()
            self._run(lines)
            if max(getattr(value, "size", 0) for value in self.values.values()) > 3 * self.most_elements:
                raise Unsettled
            self.lines += lines
        except (Unsettled, ValueError, IndexError):
            self._replay()

    def statements(self):
        weights = {self._arithmetic: 5, self._reduction: 5, self._view: 4, self._copy: 3, self._write: 5}
        weights |= {
            self._conversion: 3,
            self._product: 2,
            self._order: 2,
            self._combining: 1,
            self._indirect: 2,
            self._atomic: 1,
            self._random: 1,
            self._control: 1,
        }
        return [function for function, weight in weights.items() for _ in range(weight)]

    def _arithmetic(self):
        x, y, pick = self.x, self.y, self.pick
        return pick(
            *[f"{x} {pick('+', '-', '*')} {y}"] * 5,
            f"{x} * {pick(2, 0, 1, -1, 0.5, 'n')} - {pick(1, 0, 'n', f'{x}.size', 'a.shape[0]')}",
            f"tw.where({x} {pick('>', '<=', '==', '!=')} {y}, {x}, {pick(2, y, f'-{y}')})",
            f"tw.{pick('maximum', 'minimum')}({x}, {pick(y, 1)})",
            f"tw.{pick('abs', 'sign', 'square', 'floor', 'ceil', 'round', 'trunc')}({x})",
            f"tw.clip({x}, {pick(-2, 0)}, 3)",
            self.special(),
        )

    def special(self):
        x, y, pick = self.x, self.y, self.pick
        return pick(
            f"{x} {pick('%', '//')} {pick(5, 4, -3, y, 'n')}",
            f"{x} / (tw.abs({y}) + 1)",
            f"{x} {pick('^', '&', '|', '<<', '>>')} {pick(y, 3, 'n')}",
            f"tw.bit_count({x})",
            f"~({x} < {y}) {pick('&', '|', '^')} ({y} > 0)",
            # At these seven points none of the functions is near a tie.
            f"tw.round(tw.{pick('exp', 'log1p', 'tanh', 'sin', 'erf', 'sigmoid', 'sqrt')}"
            f"({x}.astype(tw.int32) % 7) * 8)",
        )

    def _conversion(self):
        x, dtype = self.x, self.pick(*COMMON_DTYPES)
        bits = self.pick("int32", "uint8", "int16", "int64")
        return self.pick(*[f"{x}.astype(tw.{dtype})"] * 4, f"({x} + 0).view(tw.{bits})", f"{x} > {self.y}")

    def _reduction(self):
        x, pick, rank = self.x, self.pick, self.value.ndim
        axes = pick(*[self.axis] * 4, None, tuple(self.choices.shuffled(range(rank))[:2]))
        own, other = f"tw.sum({x}, {axes}, dtype={x}.dtype", f"tw.{pick('sum', 'max', 'min')}({x}, {axes}"
        start = other if self.value.dtype == bool else pick(other, own)
        rare = pick("prod", "mean", "any", "all", "count_nonzero")
        return pick(
            *[f"{pick(x, self.y)} - {start}, keepdims=True)"] * 3,
            *[f"{start}, keepdims={pick(False, True)})"] * 3,
            f"tw.{pick('argmax', 'argmin')}({x}, {pick(self.axis, self.axis, None)}, keepdims=True)",
            f"tw.{rare}({x}, {axes}, keepdims=True)",
        )

    def _slices(self, shape):
        def one(size):
            low, high = sorted(self.pick(0, 1, size // 2, size - 1, size + 2) for _ in range(2))
            cuts = [f"{low}:{high}", f":{size // 2}", f"{size // 2}:", "::2", "1::2", "::-1", "1:", ":-1"]
            rare = ["n:", ":n", "2::3", "-2::-2", *[str(self.choices.below(size) - 1)] * 3]
            return self.pick(*[":"] * 12, *cuts, *cuts, *rare)

        return ", ".join([*map(one, shape), "..."])

    def _reshaped(self):
        shape, axis = list(self.value.shape), self.choices.below(self.value.ndim)
        if axis and self.choices.chance(50):
            shape[axis - 1 : axis + 1] = [-1]
        else:
            factor = self.pick(*(n for n in (1, 2, 3, 4, 5, 8, 16, 32) if shape[axis] % n == 0))
            sizes = {f"{t}.shape[{k}]": n for t in "abc" for k, n in enumerate(self.values[t].shape)}
            named = [
                text for text, n in (sizes | {"n": self.values["n"]}).items() if n and shape[axis] % n == 0
            ]
            factor = self.pick(*named) if named and self.choices.chance(40) else factor
            rest = self.pick(-1, -1, f"{self.x}.shape[{axis}] // max({factor}, 1)")
            shape[axis : axis + 1] = self.pick([rest, factor], [factor, rest])
        if axis and isinstance(shape[0], int) and shape[0] != -1:
            shape[0] = f"{self.x}.shape[0]"
        return f"tw.reshape({self.x}, ({', '.join(map(str, shape))},))"

    def _view(self):
        x, value = self.x, self.value
        return self.choices.call(
            *[lambda: f"{x}[{self._slices(value.shape)}]"] * 4,
            *[self._reshaped] * 3,
            *[lambda: f"tw.permute_dims({x}, {tuple(self.choices.shuffled(range(value.ndim)))})"] * 2,
            lambda: f"tw.reshape({x}, {self.pick('a', 'c', x)}.shape[::-1])",
            lambda: f"tw.flip({x}, axis={self.axis})",
            lambda: f"tw.expand_dims({x}, axis={self.axis})",
            lambda: f"tw.broadcast_to({x}, ({self.pick(2, 5)}, *{x}.shape))",
        )

    def _copy(self):
        x, y, axis, pick, reshaped = self.x, self.y, self.axis, self.pick, self._reshaped()
        return pick(
            *[f"tw.concat([{x}, {pick(x, y, f'{y}[..., :1], {x}')}], axis={axis})"] * 3,
            f"tw.reshape(tw.stack([{x}, {pick(y, f'{x} * 2')}], axis=-1), (*{x}.shape[:-1], -1))",
            *[f"tw.reshape({reshaped} - tw.max({reshaped}, {pick(-1, 0)}, keepdims=True), {x}.shape)"] * 2,
            f"tw.roll({x}, {pick(1, -3, 16, 'n')}, axis={axis})",
            f"tw.repeat({x}, {pick(2, 3, 16)}, axis={axis})",
            f"tw.pad({x}, {pick(1, (0, 3), (2, 0))}, {pick('constant', 'edge', 'reflect', 'wrap')!r})",
            f"tw.tile({x}, {pick((2,), (3, 1))})",
            f"{x} * tw.arange({x}.shape[-1], dtype=tw.int32)",
            f"tw.{pick('tril', 'triu')}({x}, k={pick(0, -1, 2)})" if self.value.ndim > 1 else f"+{x}",
        )

    def _write(self):
        x, y, part = self.x, self.y, self._slices(self.value.shape)
        ends = f"at[0] % 3 : {self.pick('', 'at[-1]', -1)}"
        window = f"{self.pick(x, x, f'{x}[None]')}[{self.pick('', '..., ')}{ends}]"
        return self.pick(
            *[f"{window} {self.pick('', '+')}= {self.pick(2, f'tw.max({y})', f'{window} * 2')}"] * 2,
            f"{x}[...] = {y}",
            f"{y}[...] = {x}",
            f"{self.pick('a', y)} {self.pick('+', '-', '*')}= {x}",
            f"{x}[...] = tw.flip({x}, axis={self.axis})",
            f"{x}[...] = tw.reshape({y}.mT, {x}.shape)",
            f"{x}[..., 1:] = {y}[..., :-1]",
            f"{x}[:-1] += {y}[1:]",
            *[f"{x}[{part}] = {y}[{self.pick(part, part, self._slices(self.values[y].shape))}]"] * 3,
            f"{x}[{part}] {self.pick('*', '', '+')}= {self.pick(2, 'n')}",
        )

    def _product(self):
        x, y, pick = self.x, self.y, self.pick
        if self.value.size * max(self.value.shape) > 400 * self.most_elements:
            return f"{x}[..., :40] @ {x}.reshape(-1)[:{min(self.value.shape[-1], 40)}]"
        other = f"{y}.astype({x}.dtype)" if self.values[y].dtype != self.value.dtype else y
        operands = pick(
            f"{x}, {other}.mT",
            f"{x}.mT, {other}",
            f"{x}, {pick('b', 'c')}",
            f"{x}[..., :1, :], {other}.mT",
            f"{x}, {x}.mT[..., 1:]",
            f"{x}, (a.astype({x}.dtype) * {y}.reshape(-1)[{pick(0, ':1')}].astype({x}.dtype)).mT",
            f"{x}, tw.{pick('concat', 'stack')}([{other}, {x}], axis={pick(0, -2)}).mT",
            f"{x}.mT, tw.{pick('maximum', 'minimum')}({other}, {x})",
        )
        product = f"tw.matmul({operands}{pick('', '', ', out_dtype=tw.float32')})"
        return pick(product, product, f"{product} + {pick(x, 1)}", f"tw.maximum({product}, 0)")

    def _order(self):
        x, axis, pick = self.x, self.axis, self.pick
        return pick(
            f"tw.cumulative_sum({x}, axis={axis}, include_initial={pick(False, True)})",
            f"tw.cumulative_{pick('sum', 'prod')}({x}, axis={axis})",
            f"tw.{pick('sort', 'argsort')}({x}, axis={axis}, descending={pick(False, True)})",
            f"tw.topk({x}, {pick(1, 2, 5, 20)}, axis={axis}, largest={pick(True, False)})[{pick(0, 1)}]",
        )

    def _combining(self):
        """By functions that are exactly associative, most of which do not commute."""
        x, pick = self.x, self.pick
        f, xs = pick(
            ("[tw.maximum(p[0], q[0])]", x),
            ("[tw.where(q[0] > 1, q[0], p[0])]", x),
            ("[tw.maximum(p[0], q[0]), tw.where(q[0] > p[0], q[1], p[1])]", self.ranked()),
            *[("[p[0] * q[0], p[1] * q[0] + q[1]]", self.recurrence())] * 2,
            # Its cost has it scanned in chunks.
            ("[p[0] * q[0], p[1] * q[0] + q[1] + q[1] // 3 * 0]", self.recurrence()),
        )
        last = pick("associative_scan", "associative_scan", "reduce")
        reverse = f", {pick(False, True)}" * (last != "reduce")
        return f"tw.{last}(lambda p, q: {f}, [{xs}], {self.axis}{reverse})[{pick(-1, -1, 0)}]"

    def ranked(self):
        return f"{self.x}.astype(tw.int32), tw.flip({self.x})"

    def recurrence(self):
        return f"{self.x}.astype(tw.int32) | 1, tw.flip({self.x}).astype(tw.int32)"

    def _indirect(self):
        x, y, axis, pick = self.x, self.y, self.axis % self.value.ndim, self.pick
        size, lead = f"{x}.shape[{axis}]", ":, " * axis
        whole, padded = "slice(None), " * axis, f"(tw.arange({size}) - at[0] % 4)"
        places, distinct = f"at.astype(tw.int64) % {size}", f"(tw.arange({size}) + at[0]) % {size}"
        return pick(
            f"{x}[{lead}{places}]",
            f"{x}[{lead}at[0].astype(tw.int64) % {size}]",
            f"tw.sum({x}[{lead}at[0] // 8 : at[-1]], {axis}, keepdims=True)",
            f"{x}[{lead}at[0] // 8 : at[0] // 8 + {pick(1, 5, 40)}] {pick('', '*')}= 2",
            f"{x}[at.astype(tw.int64) % {x}.shape[0], ..., (at.astype(tw.int64) + 1) % {x}.shape[-1]]",
            f"tw.take({x}, at.astype(tw.int32) - 3, axis={axis}, fill_value=1)",
            f"tw.take_along_axis({x}, tw.argsort({y}, axis={axis}), {axis})",
            f"tw.take_along_axis({x}, tw.argmax({y}, axis={axis}, keepdims=True), {axis})",
            f"{x}[{lead}{distinct}] {pick('', '+')}= {y}",
            f"tw.atomic_add({x}, ({whole}tw.arange({size}) // {pick(2, 100)},), {y})",
            f"tw.atomic_{pick('max', 'min')}({x}, ({whole}{padded} // 2,), {y}, mask={padded} >= 0)",
            f"tw.scatter({x}, ({whole}{padded},), {y}, mask={padded} >= 0)",
            f"tw.searchsorted(tw.sort({y}.reshape(-1)), {x}, side={pick('left', 'right')!r})",
        )

    def _atomic(self):
        """Each element is named once at most, so the old values are settled."""
        x, y, axis, pick = self.x, self.y, self.axis % self.value.ndim, self.pick
        size, kind = f"{x}.shape[{axis}]", pick("add", "max", "min", "exchange", "compare_exchange")
        distinct, padded = f"(tw.arange({size}) + at[0]) % {size}", f"tw.arange({size}) - at[0] % 4"
        index, mask = pick((distinct, None), (padded, f"{padded} >= 0"), (distinct, f"{x} > {y}"))
        operands = f"{pick(2, y, f'+{x}')}, " * (kind == "compare_exchange") + pick(y, y, "3")
        key = f"({'slice(None), ' * axis}{index},)"
        return f"+tw.atomic_{kind}({x}, {key}, {operands}, mask={mask})"

    def _random(self):
        x, pick = self.x, self.pick
        positions = f"(tw.arange({x}.size).reshape(*{x}.shape) + {pick('n', 3, 2**32 - 5, -9)})"
        at = pick(f"{x}.shape", f"{x}.shape", f"{x}.shape[-1:]", positions, f"{x}.astype(tw.int64)")
        start, stream = (
            f"{pick('n', 'at[0]', -1, 2**40 + 3)}, {at}",
            f"stream={pick(0, 0, 'n', 'at[-1]', 2**33)}",
        )
        floats = pick("float32", "float64", "bfloat16", "float16")
        low, high, integers = pick((-3, 5, "int32"), (0, 256, "uint8"), (-(2**62), 2**63 - 1, "int64"))
        return pick(
            f"tw.random.bits({start}, tw.uint{pick(32, 8, 16, 64)}, {stream})",
            f"tw.random.uniform({start}, tw.{floats}, {stream})",
            *[f"tw.where(tw.random.uniform({start}, tw.{floats}, {stream}) < 0.25, 0, {x})"] * 2,
            f"tw.round(tw.random.normal({start}, tw.float64, {stream}) * 2)",
            f"tw.random.randint({start}, {low}, {high}, tw.{integers}, {stream})",
        )

    def _control(self):
        x, y, pick = self.x, self.y, self.pick
        test = pick(f"tw.max({y}) > {pick(2, 4)}", "at[0] % 2 == 0", f"{x}.shape[0] > n")
        return pick(
            f"if {test}:\n    {self._write()}",
            f"if {test}:\n    {self.name} = {x} + 1\nelse:\n    {self.name} = tw.flip({x}, axis=0) * 2",
            *self.loops(),
        )

    def loops(self):
        x, y, name, count = self.x, self.y, self.name, self.pick("at[0] % 4", "n")
        rows = f"for i in range(1, min({x}.shape[0], 40)):"
        return [
            f"for i in range({count}):\n    {self._write()}",
            f"{rows}\n    {x}[i, ...] += {self.pick(x, y)}[i - {self.pick(1, 0)}, ...]",
            f"{name} = {x} + 0\nfor i in range({count}):\n"
            f"    {name} = tw.roll({name}, 1, axis={self.axis}) + {x}",
        ]


class RowProgram(TensorProgram):
    """As norms and their backwards are: a few steps on a matrix, with sums along its rows and across them."""

    kind = "rows"
    most_lines = 6

    def draw_size(self):
        return 150_000

    def _draw_shape(self):
        wide = (self.pick(3, 1, 2, 5), self.pick(300, 517, 1037, 1024, 2056, 4100, 8200))
        tall = (self.pick(17, 40, 70, 300), self.pick(8, 33, 40, 64))
        return self.pick(*[wide] * 5, *[tall] * 3, (2, self.pick(16_400, 33_001, 66_000)))

    def statements(self):
        return [*[self._along_rows] * 5, self._arithmetic, self._conversion, self._write, self._copy]

    def _along_rows(self):
        x, y, pick = self.x, self.y, self.pick
        cut = pick("1:", "3:-2", ":-1", "4:", "8:-8", "::2", "1::2")
        return pick(
            *[f"{y} - tw.{pick('sum', 'max')}({x}, -1, keepdims=True)"] * 4,
            *[f"tw.sum({x} * {y}, 0)"] * 3,
            f"{x} - tw.max({x} - tw.min({x}, -1, keepdims=True), -1, keepdims=True)",
            f"{x}[..., {cut}]",
            f"{pick('a', 'b', 'c')}[...] {pick('', '+')}= {x}",
            f"{y}[..., {cut}] = {x}[..., {cut}] + 1",
        )


class OrderProgram(TensorProgram):
    """Scans and sorts of a few rows, which small limits cut into chunks."""

    kind = "orders"
    most_lines = 4

    def __init__(self, choices):
        super().__init__(choices)
        self.settings = sorted({*self.settings, "tiny tiles"})

    def draw_size(self):
        return 5000

    def _draw_shape(self):
        others = [self.pick(1, 2, 3, 9) for _ in range(self.pick(1, 0, 2))]
        return tuple(self.choices.shuffled([*others, self.pick(33, 32, 64, 65, 130, 257)]))

    def statements(self):
        return [*[self._order] * 4, *[self._combining] * 2, self._arithmetic, self._conversion, self._write]


class EpilogueProgram(OrderProgram):
    """Matmuls of square matrices with biases and residuals, which small limits offer to the library."""

    kind = "epilogues"

    def _draw_shape(self):
        return (*self.pick((), (), (2,)), *[self.pick(8, 5, 16, 24, 33)] * 2)

    def statements(self):
        return [*[self._linear] * 6, self._conversion, self._write]

    def _linear(self):
        x, y, pick = self.x, self.y, self.pick
        wide = pick("", ".astype(tw.float32)")
        terms = [f"tw.matmul({x}, {pick('a', 'a.mT', 'b')}{', out_dtype=tw.float32' * bool(wide)})"]
        for _ in range(pick(1, 0, 2, 2)):
            terms.append(pick("c[..., :1, :]", y, "a", "c", "b.mT", "a[..., :1]", "1"))
        total = " + ".join(self.choices.shuffled(terms))
        total = pick(total, total, f"tw.maximum({total}, 0)")
        return pick("", "", "c[...] = ", "a[...] = ") + f"({total}).astype({x}.dtype)"


class RandomProgram(TensorProgram):
    """Random numbers, and the views, sums and atomics that they are fused with."""

    kind = "random"
    most_lines = 4

    def draw_size(self):
        return self.pick(40, 600)

    def statements(self):
        others = [self._view, self._reduction, self._write, self._control, self._arithmetic]
        return [*[self._random, self._atomic] * 3, *others]


class ReshapeProgram(TensorProgram):
    """Chains of views on sizes with many factors, called again with multiples of them."""

    kind = "reshapes"
    most_lines = 7

    def draw_size(self):
        return 25_000

    def _draw_shape(self):
        rank = self.pick(2, 3, 3, 4, 4)
        sizes = (2, 3, 4, 6, 8, 12, *(17, 24) * (rank < 4), *(48, 64, 130) * (rank < 3))
        return tuple(self.pick(*sizes) for _ in range(rank))

    def shapes_of_calls(self):
        shapes = [self.shape]
        for _ in range(2):
            other, axis = list(self.shape), self.choices.below(len(self.shape) - 1)
            other[axis] = self.pick(other[axis] * 2, other[axis] * 3, other[axis] // 2, other[axis] + 1, 1)
            shapes.append(tuple(other))
        return shapes

    def statements(self):
        moves = [*[self._reshaped] * 5, *[self._view] * 3, self._copy, self._write, self._indirect]
        return [*moves, *[self._product, self._reduction] * 3, self._arithmetic]


class ExtremeProgram(TensorProgram):
    """A few steps on infinities, NaNs and the ends of integers, with no dtype rarer than another."""

    kind = "extremes"
    most_lines = 4

    def draw_size(self):
        return self.pick(12, 40, 100)

    def draw_contents(self, dtype):
        self.dtype = getattr(self, "dtype", None) or self.pick(*model.DTYPES)
        return self.pick(*model.DTYPES) if self.choices.chance(20) else self.dtype, "extreme"

    def statements(self):
        steps = [self._arithmetic, self.special, self._reduction, self._order, self._narrowed]
        return [*steps * 2, self._conversion, self._copy, self._write, self._indirect, self._product]

    def _narrowed(self):
        """What the compiler knows a range of."""
        x, pick, dtype = self.x, self.pick, f"tw.{self.pick('int8', 'uint8', 'int16')}"
        return pick(
            f"({x}.astype({dtype}) {pick('>>', '&')} {pick(1, 4, 7, 9, 15, 127)}) - {pick(8, 1, 100)}",
            f"tw.clip({x}, {pick(0, -128, -129)}, {pick(127, 128, 255, 256)}).astype({dtype})",
            f"tw.minimum(tw.maximum({x}.astype({dtype}), {pick(0, 3)}), {pick(15, 127)})",
        )


class GradientProgram(TensorProgram):
    """Smooth almost everywhere and in float64, so that finite differences can judge its backward."""

    kind = "gradients"
    most_lines = 9

    def __init__(self, choices):
        token = model.allows_rounding.set(True)
        try:
            super().__init__(choices)
        finally:
            model.allows_rounding.reset(token)

    def draw_size(self):
        return self.pick(200, 600, 2500)

    def draw_contents(self, dtype):
        return "float64", "normal"

    def shapes_of_calls(self):
        return [self.shape]

    def special(self):
        x, function = self.x, self.pick("tanh", "sin", "erf", "sigmoid")
        return self.pick(f"tw.{function}({x})", f"{x} / (tw.abs({self.y}) + 1)", f"tw.sqrt({x} * {x} + 1)")

    def recurrence(self):
        return f"tw.tanh({self.x}.astype(tw.float64)), tw.flip({self.x}).astype(tw.float64)"

    def _conversion(self):
        """In its place, more writes, whose gradients are the harder."""
        return self._write()

    def _atomic(self):
        """What an atomic returns has no gradient."""
        return self._indirect()

    def loops(self):
        return [f"for i in range(3):\n    {self._write()}"]

    def _run(self, lines):
        super()._run(lines)
        for value in self.values.values():
            if isinstance(value, model.Tensor) and (
                value.dtype == np.float32 or not (np.abs(value.memory) < 1e4).all()
            ):
                raise Unsettled


def _broadcast(a, b):
    return all(x == y or 1 in (x, y) for x, y in zip(a[::-1], b[::-1], strict=False))
