"""Expands ATen operators into the primitives of `melt`."""

from . import draws, factories, memory, nn, pointwise, reductions, special  # noqa: F401 (the rules)
from .convert import ConvertTorchToMelt

__all__ = ["ConvertTorchToMelt"]
