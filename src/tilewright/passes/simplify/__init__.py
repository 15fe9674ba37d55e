"""Rewrites that change no bit of any result."""
