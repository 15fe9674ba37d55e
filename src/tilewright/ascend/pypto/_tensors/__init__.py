"""Tensors, with their static shapes and valid shapes."""
