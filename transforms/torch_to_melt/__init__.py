"""Expands ATen operators into the primitives of `melt`."""

from . import factories, memory, nn, philox, pointwise, reductions, special  # noqa: F401 (rules)
from .convert import ConvertTorchToMelt

__all__ = ["ConvertTorchToMelt"]
