"""Loads the snippets that programs are made of, and fills the holes in them.

| In a snippet | Becomes |
|---|---|
| `name@` | `name` and a number, so that two snippets do not share it |
| `$(a ; b)` | `a` or `b` |
| `$F` and other letters | an expression of the grammar in `expressions.toml` |
| `$o`, `$v` | the object that is read or written, and the value that it is given |
| a line `$use e` | a statement through which the number `e` reaches a result or a written argument |
| a line `$test e` | a branch on `e` |
| a line `$keep e` | an assignment of `e` to a variable that is returned |
"""

import functools
import random
import re
import tomllib
from pathlib import Path

_FOLDER = Path(__file__).with_name("snippets")


@functools.cache
def load(topic):
    return tomllib.loads((_FOLDER / f"{topic}.toml").read_text())


class Dice:
    """Uses only `random()`, the one method whose results Python keeps from version to version."""

    def __init__(self, seed):
        self._next = random.Random(seed).random

    def chance(self, percent):
        return self._next() * 100 < percent

    def pick(self, options):
        return options[int(self._next() * len(options))]

    def weighted(self, weights):
        return self.pick([option for option, weight in weights.items() for _ in range(weight)])


def choose_alternatives(text, dice):
    # The last one has no other inside it.
    while (start := text.rfind("$(")) >= 0:
        depth, end = 1, start + 2
        while depth:
            depth += {"(": 1, ")": -1}.get(text[end], 0)
            end += 1
        text = text[:start] + dice.pick(text[start + 2 : end - 1].split(" ; ")) + text[end:]
    return text


def numbered(snippet, number):
    """A snippet, or any part of one, with its names made unique."""
    if isinstance(snippet, str):
        return re.sub(r"(?<=\w)@", str(number), snippet).strip("\n")
    if isinstance(snippet, dict):
        return {numbered(key, number): numbered(part, number) for key, part in snippet.items()}
    return [numbered(part, number) for part in snippet] if isinstance(snippet, list) else snippet
