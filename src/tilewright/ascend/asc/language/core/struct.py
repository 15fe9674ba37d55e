"""`asc.language.core.struct`."""

from tilewright.ascend.asc._values.records import Field, Struct, StructField

__all__ = ["Field", "Struct", "StructField"]
