"""Writes the program of a seed: outside state, a kernel, and calls with changes to that state in between."""

import re
import textwrap

from python_fuzzing.templates import Dice, choose_alternatives, load, numbered

IDIOMS = {
    "objects": 3,
    "containers": 3,
    "functions": 3,
    "iterators": 3,
    "aliases": 2,
    "type_tests": 4,
    "exceptions": 3,
    "numbers": 5,
    "control_flow": 3,
    "libraries": 2,
    "arguments": 2,
    "effects": 1,
}
_MODULES = (
    "abc array bisect collections contextlib contextvars copy dataclasses decimal enum fractions functools "
    "heapq io itertools json logging math numbers operator os random re statistics sys threading types "
    "typing user_module weakref"
)
_CARRIED = {"out": "x * 1.0", "acc": "0.0", "k": "0"}
_HOLE = re.compile(r"\$([A-Za-np-uw-z])\b")
_DIRECTIVE = re.compile(r"^( *)\$(use|test|keep) (.*)$", re.M)
MAX_DEPTH = 2


class Place:
    """A value that is reached from a root through some holders, as in `config["model"].scale`."""

    def __init__(self, program, links):
        self.program, self.links = program, links

    def make(self, level, value="$f"):
        """An expression that builds what link `level` reads from."""
        for link in reversed(self.links[level:]):
            value = self.program.fill(link["make"], v=value)
        return value

    def read(self, start="", end=None):
        for link in self.links[:end]:
            start = self.program.fill(self.program.dice.pick(link["reads"]), o=start)
        return start

    def write(self, start="", value="$f"):
        """A statement that changes what `read` gives, or `None` if every link is immutable."""
        levels = [level for level, link in enumerate(self.links) if link.get("writes")]
        if not levels:
            return None
        level = levels[-1] if self.program.dice.chance(60) else self.program.dice.pick(levels)
        template = self.program.dice.pick(self.links[level]["writes"])
        return self.program.fill(template, o=self.read(start, level), v=self.make(level + 1, value))


class Program:
    def __init__(self, seed):
        self.dice = dice = Dice(seed)
        # The names of the snippets that were used.
        self.snippets = []
        self._setup, self._declarations, self._results = [], [], []
        # Functions that each write a statement for between two calls.
        self._changes = []
        # For each parameter, the templates of its arguments.
        self._parameters = dict(load("expressions")["parameters"])
        self._length = dice.pick((4, 4, 16, 17, 20))
        self._count = dice.pick(load("expressions")["counts"])
        self._in_loop = False
        parts = {self._idiom: 22, self._outside_read: 10, self._outside_write: 1}
        parts |= {self._local_object: 3, self._argument: 2, self._arithmetic: 3}
        body = [dice.weighted(parts)() for _ in range(dice.weighted({1: 13, 2: 6, 3: 1}))]
        self.text = self._assemble("\n".join(body))

    def fill(self, template, depth=0, **values):
        def expression(match):
            rules = load("expressions")["holes"][match[1]]
            options = rules["leaves"] + (rules.get("in_loop", []) if self._in_loop else [])
            if "branches" in rules and depth < MAX_DEPTH and self.dice.chance(rules["percent"]):
                options = rules["branches"]
            return self.fill(self.dice.pick(options), depth + 1)

        def statement(match):
            indent, directive, value = match.groups()
            if directive == "keep":
                self._results.append(f"result{len(self._results)}")
                return f"{indent}{self._results[-1]} = {value}"
            sink = self.dice.pick(load("expressions")[directive])
            return textwrap.indent(
                sink.replace("$v", value if re.fullmatch(r"[\w.$]+", value) else f"({value})"), indent
            )

        text = _DIRECTIVE.sub(statement, choose_alternatives(template, self.dice))
        for name, value in values.items():
            text = text.replace(f"${name}", value)
        text = text.replace("$R", "range($N)").replace("$N", self._count)
        text = text.replace("$X", "x[i]" if "x" in self._count else "x[i % 4]")
        return _HOLE.sub(expression, choose_alternatives(text.replace("$L", str(self._length)), self.dice))

    def _take(self, topic, name=None):
        snippets = load(topic)
        name = name or self.dice.weighted({name: each.get("weight", 1) for name, each in snippets.items()})
        self.snippets.append(f"{topic}.{name}")
        snippet = numbered(snippets[name], len(self.snippets))
        if "setup" in snippet:
            self._setup.append(self.fill(snippet["setup"]))
        return snippet

    def _somewhere(self, write):
        """What `write()` gives, as it is or inside a loop, a branch or another block."""
        if self.dice.chance(62):
            return write()
        block = self._take("blocks")
        head, indent, tail = re.split(r"(?m)^( *)\$body$", self.dice.pick(block["bodies"]))
        self._in_loop = block.get("loops", False)
        inside = textwrap.indent(write(), indent)
        self._in_loop = False
        return self.fill(head) + inside + self.fill(tail)

    def _idiom(self):
        snippet = self._take(self.dice.weighted(IDIOMS))
        body = self.dice.pick(snippet["bodies"])
        self.snippets[-1] += f".{snippet['bodies'].index(body)}"
        self._parameters |= snippet.get("parameters", {})
        self._declarations += snippet.get("declarations", [])
        if "changes" in snippet:
            self._changes.append(lambda: self.fill(self.dice.pick(snippet["changes"])))
        if re.search(r"\$R|\$keep|\bwhile\b", body):
            return self.fill(body)
        return self._somewhere(lambda: self.fill(body))

    def _holders(self, *counts):
        return [self._take("holders") for _ in range(self.dice.pick(counts))]

    def _outside(self, leaf):
        root = self._take("roots")
        place = Place(self, [root, *self._holders(0, 1, 1, 1, 2), self._take("leaves", leaf)])
        self._setup.append(self.fill(root["bind"], v=place.make(1)))
        self._changes.append(place.write)
        return place

    def _outside_read(self):
        place = self._outside(None)
        return self._somewhere(lambda: self.fill("$use $v", v=place.read()))

    def _outside_write(self):
        place = self._outside(self.dice.pick(("float", "float", "float", None)))
        self._declarations += place.links[0].get("declarations", [])
        value = self.dice.pick(("$f", "$F", f"{place.read()} + 1"))
        write = self._somewhere(lambda: place.write(value=value) or "pass")
        read = self.fill("$use $v", v=place.read())
        return "\n".join(self.dice.pick(([read, write], [write, read])))

    def _local_object(self):
        place = Place(self, [*self._holders(1, 1, 2), self._take("leaves", "float")])
        name = f"local{len(self.snippets)}"
        other = self.dice.pick((name, name, f"other{len(self.snippets)}"))
        lines = [f"{name} = {place.make(0, '$F')}"]
        if other != name:
            lines.append(self.fill(f"{other} = $($o ; $o ; copy.copy($o) ; copy.deepcopy($o))", o=name))

        def update():
            value = f"{place.read(name)} * 0.5 + $F"
            return place.write(name, value) or f"{name} = {place.make(0, value)}"

        lines.append(self._somewhere(update))
        return "\n".join([*lines, self.fill("$use $v", v=place.read(other))])

    def _argument(self):
        outer = self._take(
            "holders", self.dice.pick(("list", "dict", "tuple", "dataclass", "namedtuple", None))
        )
        leaf = self._take("leaves", self.dice.pick(("float", "float", "array", "flag", "string", "optional")))
        place = Place(self, [outer, *self._holders(0, 0, 0, 1), leaf])
        name = f"given{len(self.snippets)}"
        self._setup.append(f"{name}_ = {place.make(0)}")
        self._parameters[name] = [f"{name}_"]
        self._changes.append(lambda: place.write(f"{name}_") or f"{name}_ = {place.make(0)}")
        read = self._somewhere(lambda: self.fill("$use $v", v=place.read(name)))
        return f"{place.write(name, '$F') or 'pass'}\n{read}" if self.dice.chance(20) else read

    def _arithmetic(self):
        self.snippets.append("arithmetic")
        self._in_loop = self.dice.chance(70)
        text = self.fill(self.dice.pick(load("expressions")["in_loop" if self._in_loop else "straight"]))
        self._in_loop = False
        return text

    def _assemble(self, body):
        def uses(name):
            return re.search(rf"(?<![.\w]){name}\b", body)

        carried = [name for name in _CARRIED if uses(name)]
        results = ", ".join(carried + self._results) or "x * 2"
        starts = [f"{name} = {_CARRIED[name]}" for name in carried]
        body = "\n".join([*self._declarations, *starts, body, f"return {results}"])
        parameters = {name: self._parameters[name] for name in self._parameters if uses(name.split(":")[0])}
        parameters = {"x": self._parameters["x"]} | parameters
        head, indent, tail = re.split(r"(?m)^( *)\$body$", self._take("kernels")["body"])
        kernel = head.replace("$parameters", ", ".join(parameters))
        kernel += textwrap.indent(body, indent) + tail
        text = "\n".join([*self._setup, "", kernel, "", *self._script(parameters)])
        # In a function, the outside state is closure variables.
        if self.dice.chance(20) and not re.search(r"globals\(|__name__\]|\beval\(", text):
            text = f"def main():\n{textwrap.indent(text.replace('global ', 'nonlocal '), '    ')}\nmain()"
        imports = [f"import {name}\n" for name in _MODULES.split() if re.search(rf"\b{name}[.,]", text)]
        return f"{''.join(imports)}import numpy as np\n\n{text}\n"

    def _script(self, parameters):
        by_name, arguments = self.dice.chance(20), {}
        for number in range(self.dice.pick((3, 3, 4) if self._changes else (2, 3))):
            if number and self._changes and self.dice.chance(80):
                yield self.dice.pick(self._changes)() or "pass"
            if number and self.dice.chance(5):
                self._length, arguments = self._length + 1, {}
            for name, templates in parameters.items():
                if name not in arguments or self.dice.chance(60):
                    arguments[name] = self.fill(self.dice.pick(templates))
            texts = (
                f"{name.split(':')[0]}={value}" if by_name else value for name, value in arguments.items()
            )
            yield f"call(kernel, {', '.join(texts)})"
