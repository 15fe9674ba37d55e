"""`asc.lib`."""

from tilewright.ascend.asc._errors import refuse_others
from tilewright.ascend.asc.lib import host, runtime

__all__ = ["host", "runtime"]
__getattr__ = refuse_others("asc.lib")
