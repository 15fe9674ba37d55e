"""The model of a core: its memories, its registers, and how an instruction reaches them."""
