"""The interpreter, watching for what hardware would silently get wrong."""

from tilewright.interpreter.checker.machine import check

__all__ = ["check"]
