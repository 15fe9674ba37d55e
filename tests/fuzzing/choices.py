"""The decisions of a program's writer, drawn from Hypothesis. The first option is always the simplest."""

import functools

import hypothesis
from hypothesis import strategies as st

# Hypothesis's first example is always the simplest, and those after the second are mostly mutations of it,
# which find less for their cost. So each random example is the second of a run of its own.
ONE_EXAMPLE = hypothesis.settings(
    max_examples=2,
    database=None,
    deadline=None,
    derandomize=False,
    phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
)


@functools.cache
def _below(count):
    # Hypothesis mixes in the constants of 100 and more that it finds in loaded modules, which would
    # make a seed's programs depend on what else was imported.
    assert count <= 100
    return st.integers(0, count - 1)


@st.composite
def _unit(draw, function):
    """The choices that `function` makes, which shrinking can delete as one."""
    return function(Choices(draw))


class Choices:
    def __init__(self, draw):
        self._draw = draw

    def below(self, count):
        if count > 100:
            return (self.below(100) * count // 100 + self.below(7)) % count
        return self._draw(_below(count)) if count > 1 else 0

    def pick(self, *options):
        return options[self.below(len(options))]

    def chance(self, percent):
        return self.below(100) >= 100 - percent

    def call(self, *functions):
        """Calls one of them."""
        return self._draw(_unit(lambda own: own.pick(*functions)()))

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.below(len(left))) for _ in range(len(left))]

    def repeat(self, function, least, most, percent=85):
        def step(own):
            goes_on = own.chance(percent) or count < least
            if goes_on:
                function()
            return goes_on

        for count in range(most):  # noqa: B007
            if not self._draw(_unit(step)):
                break


def programs(writer):
    """The strategy for the text that `writer(choices)` has."""
    return st.composite(lambda draw: writer(Choices(draw)).text())()
