"""Which loops run in parallel, and how grids become kernels."""
