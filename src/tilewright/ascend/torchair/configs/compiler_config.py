"""`torchair.configs.compiler_config`."""

from __future__ import annotations


class _Options:
    """Takes any option, in groups nested to any depth."""

    def __getattr__(self, name: str) -> _Options:
        if name.startswith("_"):
            raise AttributeError(name)
        group = vars(self)[name] = _Options()
        return group


class CompilerConfig(_Options):
    """Options for the vendor's graph compiler. None of them has an effect."""

    def __init__(self) -> None:
        self.mode = "max-autotune"
