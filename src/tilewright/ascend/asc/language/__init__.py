"""`asc.language`."""

from tilewright.ascend.asc._errors import refuse_others
from tilewright.ascend.asc.language import core

__all__ = ["core"]
__getattr__ = refuse_others("asc.language")
