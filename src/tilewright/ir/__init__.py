"""The one IR: dtypes, index arithmetic, ops, builder, printer and verifier."""
