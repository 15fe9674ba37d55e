"""Passes from a grid to a kernel whose every layout, buffer, copy and barrier is in the IR."""
