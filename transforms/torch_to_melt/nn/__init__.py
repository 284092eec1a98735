"""Rules for the layers of neural networks."""

from . import activations, attention, bags, losses, norms, pooling, resizing  # noqa: F401
