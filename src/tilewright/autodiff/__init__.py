"""Reverse-mode differentiation of the IR: a program in, and a forward and a backward out.

1. `Derivative(primal).pull(...)` appends the backward's ops to the primal's, which gives the *joint* program.
2. `saving.choose` picks the primal's values that the backward is not to compute again.
3. A `Split` makes the forward, which stores those as extra results, or the backward, which loads them.
"""
