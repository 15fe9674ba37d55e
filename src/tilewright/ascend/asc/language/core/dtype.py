"""`asc.language.core.dtype`."""

from tilewright.ascend.asc._dtypes import DataType, KnownTypes

__all__ = ["DataType", "KnownTypes"]
