"""The matrices of Winograd's method, which evaluate polynomials at a few points and at infinity.

With the image's tile `d`, the filter `g` and the gradient's tile `e`:

    y  = A' [(G g G') * (B' d B)] A
    dg = G' [(A e A') * (B' d B)] G

The usual points for tiles of 4 are 0, 1, -1, 2 and -2. Those here give a third of their error. They
are nearly their own reciprocals, so the first tap is as exact as the last, and floats hold A and B.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

Matrix = tuple[tuple[Fraction, ...], ...]
_POINTS = {2: "0 1 -1", 4: "0 3/4 -3/4 11/8 -11/8"}
_TAPS = 3


@functools.cache
def matrix(name: str, side: int) -> Matrix:
    """B' for the "image", G for the "filter" and A for the "result". Each has a row for a point."""
    points = [Fraction(text) for text in _POINTS[side].split()]
    others = [[x for x in points if x != point] for point in points]
    if name == "image":
        return (*((*_polynomial(roots), Fraction(0)) for roots in others), _polynomial(points))
    count, rows = _TAPS if name == "filter" else side, []
    for point, rest in zip(points, others, strict=True):
        scale = math.prod(point - x for x in rest) if name == "filter" else 1
        rows.append(tuple(point**power / scale for power in range(count)))
    return (*rows, tuple(Fraction(power == count - 1) for power in range(count)))


def _polynomial(roots: Sequence[Fraction]) -> tuple[Fraction, ...]:
    """Its coefficients, the constant one first."""
    found: tuple[Fraction, ...] = (Fraction(1),)
    zero = Fraction(0)
    for root in roots:
        found = tuple(a - root * b for a, b in zip((zero, *found), (*found, zero), strict=True))
    return found
