"""Looks at Dynamo's graph from where a backend stands, without compiling anything."""

import torch


def inside(probe, fn, *args, **settings):
    """What `probe(gm, example_inputs)` gives for the one graph of `fn(*args)`."""
    found = []

    def backend(gm, inputs):
        found.append(probe(gm, inputs))
        return gm.forward

    torch._dynamo.reset()
    torch.compile(fn, backend=backend, fullgraph=True, **settings)(*args)
    (result,) = found
    return result
