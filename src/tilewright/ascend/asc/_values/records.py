"""`Struct`, whose fields are typed, on the host and in a kernel."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.ascend.asc._dtypes import DataType, KnownTypes, native
from tilewright.ascend.asc._errors import WrongType, WrongValue
from tilewright.ascend.asc._values.scalars import converted, is_number
from tilewright.staging.dialect import Tracked
from tilewright.staging.trace import is_staging

_REQUIRED: Any = object()


@dataclass(frozen=True)
class Field:
    dtype: DataType
    default: Any = _REQUIRED
    # What generated C++ would call it.
    name: str | None = None

    def _initial(self) -> Any:
        return self.default

    def _checked(self, name: str, value: Any) -> Any:
        if is_staging():
            return converted(value, self.dtype, reports=True)
        if not is_number(value) or (self.dtype.is_int() and value % 1 != 0):
            raise WrongType(f"the field `{name}` is {self.dtype}, and cannot hold {value!r}")
        if self.dtype.is_float():
            return float(native(self.dtype).numpy.type(value))
        low, high = native(self.dtype).limits
        if not low <= value <= high:
            raise WrongValue(f"the field `{name}` is {self.dtype}, and cannot hold {value}")
        return int(value)


@dataclass(frozen=True)
class StructField:
    struct_type: type[Struct]
    default: Struct | None = None
    name: str | None = None

    def _initial(self) -> Struct:
        return self.struct_type() if self.default is None else self.default

    def _checked(self, name: str, value: Any) -> Any:
        if not isinstance(value, self.struct_type):
            raise WrongType(f"the field `{name}` is a {self.struct_type.__name__}, and cannot hold {value!r}")
        return value._rebuilt(iter([number for _, number in value._leaves()]))


class Struct(Tracked):
    _fields: ClassVar[dict[str, Field | StructField]] = {}

    def __init_subclass__(cls) -> None:
        cls._fields = cls._fields | {
            name: x for name, x in vars(cls).items() if isinstance(x, Field | StructField)
        }

    def __init__(self, **values: Any) -> None:
        for name, field in self._fields.items():
            value = values.pop(name) if name in values else field._initial()
            if value is _REQUIRED:
                raise WrongType(f"`{type(self).__name__}` needs a value for its field `{name}`")
            setattr(self, name, value)
        for name, value in values.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._fields:
            raise WrongType(
                f"`{type(self).__name__}` has no field `{name}`", f"it has {', '.join(self._fields)}"
            )
        vars(self)[name] = self._fields[name]._checked(name, value)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
        )

    def _leaves(self) -> Iterator[tuple[DataType, Any]]:
        for name, field in self._fields.items():
            value = getattr(self, name)
            yield from [(field.dtype, value)] if isinstance(field, Field) else value._leaves()

    def _rebuilt(self, numbers: Iterator[Any]) -> Struct:
        """A copy with other leaves."""
        twin = copy.copy(self)
        for name, field in self._fields.items():
            if isinstance(field, Field):
                setattr(twin, name, next(numbers))
            else:
                vars(twin)[name] = getattr(self, name)._rebuilt(numbers)
        return twin


def integer_struct(name: str, fields: str, **others: Field) -> Any:
    """A `Struct` class with int32 fields that default to 0."""
    own = {field: Field(KnownTypes.int32, 0) for field in fields.split()}
    return type(name, (Struct,), {**own, **others, "__module__": "tilewright.ascend.asc.adv"})
