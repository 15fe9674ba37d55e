"""PyPTO's errors."""


class PyptoError(Exception):
    _CODE = 0xF0000

    def __str__(self) -> str:
        return f"ErrCode: 0x{self._CODE:X}. {super().__str__()}"


class ParserError(PyptoError):
    """Python that cannot be part of a kernel."""

    _CODE = 0xF1000


class RenderedParserError(ParserError):
    """A `ParserError` that shows the line."""


class PyptoGeneralError(PyptoError):
    """Anything else that went wrong in a call."""

    _CODE = 0xF2000


class FeError(PyptoGeneralError):
    """A bad argument, or a misused operation."""

    _CODE = 0xF3000


class PyptoRtError(PyptoGeneralError):
    """A failure while a kernel ran."""

    _CODE = 0xF4000


class PassError(PyptoGeneralError):
    """A failure of the compiler."""

    _CODE = 0xF5000


class VerifyError(PyptoGeneralError):
    """Never raised, as there is no verification pass to fail."""

    _CODE = 0xF6000
