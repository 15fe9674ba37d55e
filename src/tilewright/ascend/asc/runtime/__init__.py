"""`asc.runtime`."""

from tilewright.ascend.asc._errors import refuse_others
from tilewright.ascend.asc.runtime import config

__all__ = ["config"]
__getattr__ = refuse_others("asc.runtime")
