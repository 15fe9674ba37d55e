"""`asc.language.core.struct`."""

from tilewright.ascend.asc._records import Field, Struct, StructField

__all__ = ["Field", "Struct", "StructField"]
