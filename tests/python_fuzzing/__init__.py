"""Random programs in ordinary Python, each run by CPython on NumPy arrays and by `tw.jit`."""
