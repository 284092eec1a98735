"""Passes for a function whose `melt.frozen` arguments seldom change, as when it is served."""

from .hoist import HoistWeights
from .pack import PackWeights

__all__ = ["HoistWeights", "PackWeights"]
