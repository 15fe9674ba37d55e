"""What `patch` puts in place of a model's modules, and the checks that it may."""
