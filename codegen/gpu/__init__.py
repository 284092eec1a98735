"""Maps loop nests onto the blocks and threads of a GPU, through `gpu` and `nvvm` operations."""
