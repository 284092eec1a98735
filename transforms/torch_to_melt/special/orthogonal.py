"""Orthogonal polynomials, whose degree is a tensor too, by their three-term recurrences."""

from functools import partial

from ..pointwise import Formula, formulas
from ..tensor import NAN, Operand, Tensor, fma, fn, where

_LONGEST_CHEBYSHEV = 8  # beyond this degree, and within [-1, 1], it is a wave
_CHEBYSHEV = {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}  # degree 1 is slope*x + shift


def _term(
    n: Tensor, first: Tensor, a: Operand, b: Operand = 0, c: int = 0, d: int = 0, e: int = 0
) -> Tensor:
    """p[n], where (1 + e k) p[k+1] = (a + b k) p[k] - (c + d k) p[k-1] and p[1] is `first`."""
    return fn("recurrence", n, first, a, b, c, d, e)


def _chebyshev(kind: str, x: Tensor, n: Tensor) -> Tensor:
    """At x = cos t, each kind is cos(n t) + (p[1] - x) sin(n t) / sin t; and likewise at -x."""
    slope, shift = _CHEBYSHEV[kind]
    first, y, n = x * slope + shift, abs(x), fn("trunc", n)
    is_wave = (y <= 1) & (n > _LONGEST_CHEBYSHEV) & (n < 2.0**63)
    angle = fn("acos", y) * n
    ratio = where(y.eq(1), n, fn("sin", angle) / fn("sqrt", (1 - y) * (y + 1)))
    wave = fma(where(x < 0, -first, first) - y, ratio, fn("cos", angle))
    is_negated = (x < 0) & fn("trunc", n * 0.5).ne(n * 0.5)
    stepped = _term(where(is_wave, 0, n), first, x + x, c=1)
    return where(is_wave, where(is_negated, -wave, wave), stepped)


def _shifted(kind: str, x: Tensor, n: Tensor) -> Tensor:
    return _chebyshev(kind, x + x - 1, n)


def _hermite(x: Tensor, n: Tensor, scale: int) -> Tensor:
    """Eager gives up on degrees whose values would overflow."""
    is_beyond = (n >= (513 if x.dtype.bits == 64 else 129)) & (n < 2.0**63)
    return _term(n, where(is_beyond, NAN, x * scale), x * scale, d=scale)


_POLYNOMIALS: dict[str, Formula] = {
    "hermite_polynomial_h": partial(_hermite, scale=2),
    "hermite_polynomial_he": partial(_hermite, scale=1),
    "laguerre_polynomial_l": lambda x, n: _term(n, 1 - x, 1 - x, 2, d=1, e=1),
    "legendre_polynomial_p": lambda x, n: _term(n, x, x, x + x, d=1, e=1),
    **{f"chebyshev_polynomial_{kind}": partial(_chebyshev, kind) for kind in _CHEBYSHEV},
    **{f"shifted_chebyshev_polynomial_{kind}": partial(_shifted, kind) for kind in _CHEBYSHEV},
}
formulas({f"special_{name}": formula for name, formula in _POLYNOMIALS.items()})
