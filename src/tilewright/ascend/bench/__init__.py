"""The kernels that `tilewright bench` times."""
