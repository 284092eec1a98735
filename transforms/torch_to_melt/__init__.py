"""Expands ATen operators into the primitives of `melt`."""

from . import factories, memory, nn, pointwise, reductions, rules, sampling, special  # noqa: F401
from .convert import ConvertTorchToMelt

__all__ = ["ConvertTorchToMelt"]

rules.STOCK.update(rules.RULES)  # importing those modules has registered theirs
