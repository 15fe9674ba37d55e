"""`asc.language.core`."""

from tilewright.ascend.asc._errors import refuse_others
from tilewright.ascend.asc.language.core import dtype, struct

__all__ = ["dtype", "struct"]
__getattr__ = refuse_others("asc.language.core")
