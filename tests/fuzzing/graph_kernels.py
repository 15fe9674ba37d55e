"""Functions that a PyTorch program calls. They are jitted in the program, and plain PyTorch in its model."""

import types

import tilewright as tw


def centred(x):
    return x - x.mean()


def scaled(x, factor):
    return x * factor


def mixed(x, y):
    return x * y + y, (x * y)[None].sum(-1)


def accumulate(total, x):
    total += x * 2
    return total + 1


def jitted():
    return types.SimpleNamespace(**{f.__name__: tw.jit(f) for f in (centred, scaled, mixed, accumulate)})
