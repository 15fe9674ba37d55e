"""Reverse-mode differentiation of the IR."""
