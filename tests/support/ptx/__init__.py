"""Runs PTX on the CPU, and is as unforgiving as the ISA allows a GPU to be.

`parser.cpp` reads a module, and the files in `instructions/` turn each instruction into an action on a warp.
`launch.cpp` and `warp.cpp` schedule those, `memory.cpp` checks each access, `ordering.cpp` finds races, and
`asynchronous.cpp` holds back copies and matmuls until they are awaited.
"""

from support.ptx.executor import Fault, Kernel, Module, span_of

__all__ = ["Fault", "Kernel", "Module", "span_of"]
