"""The border between a function that is being staged and the Python objects that outlive its call.

The function never touches those. It gets a *mirror* of each object that it reaches, which records what is
read as a guard, and keeps what is written to itself. The writes are made again after every call.
"""

from tilewright.staging.outside.border import Outside

__all__ = ["Outside"]
