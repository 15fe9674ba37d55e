"""Runs a Python function on symbolic values and records its IR. Nothing here belongs to one dialect."""
