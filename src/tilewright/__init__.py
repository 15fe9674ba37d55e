"""Tilewright: a kernel language embedded in Python, with its own compiler."""

from tilewright import language as _language
from tilewright import ops
from tilewright.language import *  # noqa: F403

__version__ = "0.1.0"
__all__ = ["ops"]
__all__ += _language.__all__
