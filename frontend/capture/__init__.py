"""All our use of AOTAutograd, whose hooks are private.

`tracing` has it trace a graph, and gives a `Traced`, which is plain data. That becomes a function
without the compiler: no other module here but `shells` may import MLIR.
"""


class Refused(Exception):
    """The graph holds something that we can neither generate nor call."""
