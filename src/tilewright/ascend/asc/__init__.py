"""`asc`, the pyasc dialect. It can be imported, and every name in it says that it is not supported."""

from tilewright.ascend import _unsupported

__getattr__ = _unsupported.refuse_other_names(
    "asc", "the pyasc dialect is not supported; write the kernel with `pypto` or `tilewright.jit`"
)
