"""Expands ATen operators into the primitives of `melt`."""

from . import (  # noqa: F401
    factories,
    memory,
    nn,
    ordering,
    pointwise,
    products,
    reductions,
    rules,
    sampling,
    special,
)
from .convert import ConvertTorchToMelt

__all__ = ["ConvertTorchToMelt"]

rules.STOCK.update(rules.RULES)  # importing those modules has registered theirs
