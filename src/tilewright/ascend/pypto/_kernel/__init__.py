"""Kernels: their parameters, their staging and their launches."""
