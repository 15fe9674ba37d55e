"""Kernels: their arguments, their staging and their launches."""
