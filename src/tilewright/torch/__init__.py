"""Tilewright in PyTorch: kernels as operators, and modules that are built on them."""
