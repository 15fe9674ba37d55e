"""PyTorch programs for `torch.compile`, with views, writes through them, and layers that repeat.

A line is kept if eager mode can run the program with it, at every size and with its backward.
"""

import re
import tomllib
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from support.guarded_memory import GuardedMemory

from fuzzing import graph_kernels
from fuzzing.cases import array_text, case_text, draw_settings
from fuzzing.data import array_maker
from fuzzing.graph_judge import run

IMPORTS = """\
import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from fuzzing import graph_kernels as own"""
STEPS = tomllib.loads(Path(__file__).with_name("graph_steps.toml").read_text())
TABLES = [name for name, table in STEPS.items() for _ in range(table["weight"])]
# With the percentage of cases that have each. See `graph_judge`.
SWITCHES = {"gradients": 35, "dynamo": 45, "dynamic": 60, "short layers": 50, "aliases": 15}
SHAPES = {"a": "nk", "b": "nk", "w": "km", "v": "k", "t": "mnk", "s": ""}
LAYER_SHAPES = {"weight": "kk", "cache": "nk"}
LAYERS, ATTEMPTS = 3, 4
MAX_ELEMENTS, MAX_VALUE = 6000, 1e4
SUBSCRIPTS = (":", "0", "-1", "1:", ":-1", "::2", "1::2", ":2", "-2:", "1:3", "1", "None", "2:1")


class GraphProgram:
    def __init__(self, choices):
        self.choices, self.pick = choices, choices.pick
        drawn = [name for name, percent in SWITCHES.items() if choices.chance(percent)]
        self.settings = [*draw_settings(choices), *drawn]
        self.has_layers = choices.chance(40)
        self.shapes = SHAPES | {
            f"{name}{n}": shape
            for name, shape in LAYER_SHAPES.items()
            for n in range(LAYERS * self.has_layers)
        }
        self.parameters = ", ".join([*self.shapes, "at"])
        self.calls = self._calls()
        self.arrays = [
            [eval(x, {"array": array_maker(GuardedMemory("start"))}) for x in call] for call in self.calls
        ]
        self.lines, self.indent, self.values = [], "", {}
        assert self._add("kept = []")

    def _calls(self):
        dtype = self.pick("float64", "float32")
        layouts = [self.pick(*["dense"] * 6, "transposed", "padded", "rotated") for _ in self.shapes]
        sizes = {
            "n": self.pick(4, 2, 6, 5, 1, 18),
            "k": self.pick(4, 6, 8, 3, 16),
            "m": self.pick(4, 2, 3, 1),
        }
        calls = []
        for seed in range(1 + ({"dynamo", "dynamic"} <= set(self.settings))):
            shapes = ([sizes[letter] for letter in shape] for shape in self.shapes.values())
            floats = [
                array_text(shape, dtype, layout, "normal", 20 * seed + n)
                for n, (shape, layout) in enumerate(zip(shapes, layouts, strict=True))
            ]
            calls.append([*floats, array_text([sizes["n"]], "int64", "dense", (0, 50), seed)])
            # Sizes that are equal stay so, or the second call would be traced anew.
            sizes = {letter: size + 6 * (size > 2) for letter, size in sizes.items()}
        return calls

    def _add(self, line):
        """Whether the line can run, in which case it is kept."""
        lines = [*self.lines, self.indent + line]
        body = "".join(f"    {line}\n" for line in [*lines, "found.update(locals())"])
        scope = {"torch": torch, "F": F, "own": graph_kernels, "found": (found := {})}
        exec(f"def kernel({self.parameters}):\n{body}    return floats(found)", scope)
        scope["floats"] = lambda names: list(_floats(names).values())
        try:
            with warnings.catch_warnings(action="error"):
                for arrays in reversed(self.arrays):
                    results = run(scope["kernel"], arrays, self.settings).results
                    if not all(x.numel() < MAX_ELEMENTS and (x.abs() < MAX_VALUE).all() for x in results):
                        return False
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError, Warning):
            return False
        self.lines, self.values = lines, _floats(found)
        return True

    def _tensor(self, like=None):
        """The name of a tensor, most often a recent one."""
        names = list(self.values)[::-1]
        if like is not None and self.choices.chance(75):
            names = [x for x in names if self.values[x].shape[-1:] == like.shape[-1:]]
        return self.pick(*names[: self.pick(2, 5, 99)])

    def _filled(self, template):
        x = self._tensor()
        rank = max(self.values[x].ndim, 1)
        d, e = [*self.choices.shuffled(range(rank)), 0][:2]
        d -= rank * self.choices.chance(30)
        y = self._tensor(self.values[x])
        size = f"{x}.shape[{d}]"
        holes = {
            "c": lambda: self.pick("2", "0.5", "-1.5", "1", "0"),
            "key": lambda: (
                self.pick("", "..., ")
                + ", ".join(self.pick(*SUBSCRIPTS) for _ in range(1 + self.choices.below(rank)))
            ),
            "mask": lambda: f"({self.pick(x, y)} > 0.3)",
            "at": lambda: f"(at % {size})",
            "once": lambda: f"((torch.arange({size}) + at[0]) % {size})",
            "each": lambda: self.pick(f"{x}.argsort(dim={d}, stable=True)", f"(({x} * 7.3).long() % {size})"),
        }
        fixed = {"x": x, "y": y, "d": str(d), "e": str(e)}
        return re.sub(r"\$(\w+)", lambda hole: fixed.get(hole[1]) or holes[hole[1]](), template)

    def _step(self):
        table = self.pick(*TABLES)
        template = self.pick(*STEPS[table]["lines"])
        target = "" if table == "statements" else f"x{len(self.lines)} = "
        any(self._add(target + self._filled(template)) for _ in range(ATTEMPTS))

    def _layers(self):
        carried = self._tensor(self.values["a"])
        weights, caches = ("".join(f"{name}{n}, " for n in range(LAYERS)) for name in LAYER_SHAPES)
        layers = self.pick(f"zip(({weights}), ({caches}))", f"zip(({weights}), torch.stack(({caches})))")
        self._add(f"h = {carried}")
        if not self._add(
            f"for weight, cache in {layers}:\n        h = {self.pick('h.tanh()', 'h', 'h + 1')}"
        ):
            return
        self.indent = "    "
        self.choices.repeat(self._step, 3, 9)
        if self.choices.chance(50):
            self._add(f"kept.append({self._tensor()})")
        h = self.values["h"]
        for name in [name for name, x in self.values.items() if x.shape == h.shape][::-1]:
            if self._add(self.pick(f"h = {name}", f"h = h + {name}")):
                break
        self.indent = ""

    def text(self):
        self.choices.repeat(self._step, *((0, 3) if self.has_layers else (3, 16)), percent=90)
        if self.has_layers:
            self._layers()
            self.choices.repeat(self._step, 0, 3)
        made = [name for name in self.values if name not in self.shapes] or ["a"]
        body = "\n".join(self.lines)
        # Each line counts for the result, but most are not results themselves, so that they can fuse.
        results = [x for x in made if len(re.findall(rf"\b{x}\b", body)) < 2 or self.choices.chance(15)]
        lines = [*self.lines, f"return [{', '.join([*(results or made[-1:]), '*kept'])}]"]
        return case_text("graphs", IMPORTS, self.settings, self.parameters, lines, self.calls)


def _floats(values):
    return {name: x for name, x in values.items() if torch.is_tensor(x) and x.is_floating_point()}
