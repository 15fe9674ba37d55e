"""A jitted function as a PyTorch operator: under autograd, autocast, sharding and the tracers."""
