"""What the IR means, in NumPy. It is the oracle for every pass and back end."""

from tilewright.interpreter.evaluate import interpret

__all__ = ["interpret"]
