"""From grids over tiles to source text and binaries: shared lowering, then `cpu` and `cuda`."""
