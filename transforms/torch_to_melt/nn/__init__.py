"""Rules for the layers of neural networks."""

from . import activations, losses, norms, pooling, resizing  # noqa: F401 (each registers its rules)
