"""The errors that staging tells apart, as they decide whether it tries again in another way."""

from tilewright.errors import Error, StagingError
from tilewright.staging.frames import user_lines


class NotConstant(StagingError):
    """Python needs a value that only the running program has. Staging in another way may avoid that."""


class CarryError(StagingError):
    """A mistake in what is carried, which no other way of staging the loop may hide."""


def refusal(message: str, hint: str = "pass it as an argument") -> StagingError:
    return StagingError(message, hint)


def as_refusal(cause: BaseException) -> Error:
    hint = (
        "inside a jitted function, tensors and run-time numbers work with operators and `tw` functions only"
    )
    error = StagingError(
        f"{type(cause).__name__}: {cause}", None if isinstance(cause, ArithmeticError) else hint
    )
    error.where = user_lines(cause)
    return error
