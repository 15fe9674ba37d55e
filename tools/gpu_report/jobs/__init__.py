"""What the workers run. Each function takes and returns plain JSON."""
