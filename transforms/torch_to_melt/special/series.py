"""Polynomials, and Chebyshev series that are fitted to a function when first needed."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ..tensor import Tensor, fma, lift

_NODES = 64


def precision(x: Tensor) -> float:
    """A relative error that is as good as none in the type of `x`."""
    return 2e-16 if x.dtype.bits == 64 else 2e-8


def polynomial(x: Tensor, coefficients: Sequence[float], reach: float | None = None) -> Tensor:
    """The lowest power is first. If |x| <= `reach`, last terms that cannot matter are dropped."""
    kept = list(coefficients)
    while reach and abs(kept[-1]) * reach ** (len(kept) - 1) < precision(x) * abs(kept[0]) / 4:
        kept.pop()
    total = lift(x.b, float(kept[-1]), x.dtype)
    for coefficient in reversed(kept[:-1]):
        total = fma(x, total, float(coefficient))
    return total


@functools.cache
def _fit(function: Callable[..., float], low: float, high: float, *args: int) -> list[float]:
    orders = np.arange(_NODES)
    # The angles are reduced as integers, or their rounding would drown the last coefficients.
    cosines = np.cos(np.outer(orders, 2 * orders + 1) % (4 * _NODES) * (np.pi / (2 * _NODES)))
    values = [function(float(low + (high - low) * (t + 1) / 2), *args) for t in cosines[1]]
    first, *others = map(float, cosines @ values * (2 / _NODES))
    return [first / 2, *others]


def fitted(
    x: Tensor, function: Callable[..., float], low: float, high: float, *args: int
) -> Tensor:
    """`function(x, *args)`, which must be smooth and vary little on [`low`, `high`]."""
    series = _fit(function, low, high, *args)
    least = max(precision(x), 1e-15) * abs(series[0])
    count = next(k for k in range(2, _NODES - 1) if abs(series[k]) + abs(series[k + 1]) < least)
    t = fma(x, 2 / (high - low), -(high + low) / (high - low))
    twice, later, last = t + t, lift(x.b, series[count - 1], x.dtype), lift(x.b, 0, x.dtype)
    for coefficient in reversed(series[1 : count - 1]):  # Clenshaw's recurrence
        later, last = fma(twice, later, coefficient - last), later
    return fma(t, later, series[0] - last)
