"""Rules for the layers of neural networks."""

from . import activations, attention, losses, norms, pooling, resizing  # noqa: F401 (for the rules)
