"""A case is the text of a Python program: a kernel, the arguments of its calls, and how to compile it."""

import importlib.util
import itertools

from tilewright.backends.cpu import knobs as cpu_knobs
from tilewright.backends.cuda import knobs as cuda_knobs

TEMPLATE = """\
{imports}

KIND, SETTINGS = {kind!r}, {settings!r}


def kernel({parameters}):
{body}


def calls(array):
{calls}


if __name__ == "__main__":  # with tests/ on PYTHONPATH
    from fuzzing.campaign import replay

    replay(__file__)
"""
# With the percentage of cases that have each.
SWITCHES = {
    "tiny tiles": 40,
    "little scratch": 20,
    "small patterns": 30,
    "small helpers": 10,
    "any width": 30,
    "medium vectors": 30,
    "narrow vectors": 20,
    # The GPU is the last of these that is drawn, or else sm_90.
    "sm_80": 40,
    "sm_86": 15,
    "sm_89": 12,
    "sm_100": 25,
    "sm_120": 15,
    "unaligned": 40,
    "passes for a device": 40,
}
KNOB_VALUES = (*range(7), *(1 << power for power in range(3, 14)))
_numbers = itertools.count()


def draw_settings(choices):
    """See `comparison.configure`."""
    settings = [name for name, percent in SWITCHES.items() if choices.chance(percent)]
    for knobs in (cpu_knobs.KNOBS, cuda_knobs.KNOBS) * choices.chance(40):
        for knob, values in knobs.items():
            allowed = [value for value in KNOB_VALUES if value in values]
            settings += [f"{knob}={choices.pick(*allowed)}"] * choices.chance(40)
    return settings


def case_text(kind, imports, settings, parameters, lines, calls):
    return TEMPLATE.format(
        kind=kind,
        imports=imports,
        settings=settings,
        parameters=parameters,
        body="\n".join(f"    {line}" for line in lines),
        calls="\n".join(
            "    yield [\n" + "".join(f"        {x},\n" for x in call) + "    ]" for call in calls
        ),
    )


def array_text(shape, dtype, layout="dense", values="small", seed=0):
    return f"array({tuple(shape)}, {dtype!r}, {layout!r}, {values!r}, seed={seed})"


def load(text, folder, **replaced):
    """As a module, and from a file, since run-time control flow needs the source."""
    path = folder / f"case{next(_numbers)}.py"
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module).update(replaced)
    return module


class Unsettled(BaseException):
    """A model's answer to a program that is refused by design, or whose result is left open.

    It is no `Exception`, as PyPTO would make an error of its own out of one.
    """
