"""From a torch program to one FX graph of ATen operators, with its writes and views still in it.

For training the graph is *joint*: it holds the forward and the backward. Its last arguments are the
*tangents*, the gradients of its results. `tracer` makes it, for `torch.compile` by way of
`dynamo_graph` and for `remelt.export` by way of `export.trace`. Nothing here imports MLIR.
"""


class Refused(Exception):
    """The graph holds something that we can neither generate nor call."""
