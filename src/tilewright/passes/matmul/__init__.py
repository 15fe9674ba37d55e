"""Everything that is decided about a matmul before a back end prints it."""
