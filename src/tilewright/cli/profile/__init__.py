"""`tilewright profile`: times each kernel of a program, and sets it beside the machine's limits."""

from tilewright.cli.profile.command import profile

__all__ = ["profile"]
