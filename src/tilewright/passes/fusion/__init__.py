"""From stores of whole tensors to as few grids over tiles as will run well."""
