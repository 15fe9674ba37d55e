"""`tilewright profile`: times each jitted function, and compares it with the machine's limits."""

from tilewright.cli.profile.command import profile

__all__ = ["profile"]
