"""Gathers the checker's findings from all processes of a program, and shows them. It needs no NumPy."""
