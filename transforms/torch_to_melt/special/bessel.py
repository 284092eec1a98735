"""Bessel functions of order 0 and 1: power series near 0, and fitted expansions in 1/x beyond."""

import math
from functools import partial

import numpy as np

from ..pointwise import formulas
from ..tensor import INF, Decline, Tensor, exp, fma, fn, log, where
from .series import fitted, polynomial

_TERMS = 30
_NEAR_I, _NEAR_K, _NEAR_J = 8, 2, 3  # how far each series is used


def _series(x: Tensor, n: int, sign: int, reach: int, weighted: bool = False) -> Tensor:
    """The sum over k of (sign x^2/4)^k (x/2)^n / (k! (k+n)!), which is I_n or J_n.

    If `weighted`, each term is times the mean of digamma(k + 1) and digamma(k + n + 1).
    """

    def digamma(m: int) -> float:
        return math.fsum(1 / j for j in range(1, m)) - float(np.euler_gamma)

    weights = [(digamma(k + 1) + digamma(k + n + 1)) / 2 if weighted else 1 for k in range(_TERMS)]
    terms = [w / (math.factorial(k) * math.factorial(k + n)) for k, w in enumerate(weights)]
    total = polynomial(x * x * (sign / 4), terms, reach**2 / 4)
    return total * (x * 0.5) if n else total


def _scaled_i(r: float, n: int) -> float:
    """sqrt(x) exp(-x) I_n(x) at x = 1/r, by the midpoint rule on a periodic integrand."""
    angles = (np.arange(2048) + 0.5) * (np.pi / 2048)
    integrand = np.exp(-2 / r * np.sin(angles / 2) ** 2) * np.cos(n * angles)
    return float(np.mean(integrand)) / math.sqrt(r)


def _hankel(r: complex, n: int) -> complex:
    """sqrt(2z/pi) exp(z) K_n(z) at z = 1/r. At an imaginary z it is Hankel's P + iQ."""
    u = ((np.arange(140) + 0.5) / 20) ** 2
    total = np.sum(np.exp(-u) * u**n * (1 + u * r / 2) ** (n - 0.5))
    return complex(total) / (10 * math.gamma(n + 0.5))


def _scaled_k(r: float, n: int) -> float:
    return _hankel(r, n).real * math.sqrt(math.pi / 2)


def _hankel_p(r: float, n: int) -> float:
    return _hankel(1j * r, n).real


def _hankel_q(r: float, n: int) -> float:
    return _hankel(1j * r, n).imag / r


def _i(x: Tensor, n: int, scaled: bool) -> Tensor:
    y = abs(x)
    near, far = _series(y, n, 1, _NEAR_I), fitted(1 / y, _scaled_i, 0, 1 / _NEAR_I, n)
    near, far = (near * exp(-y), far) if scaled else (near, far * exp(y))
    result = where(y <= _NEAR_I, near, far / fn("sqrt", y))
    return fn("copysign", result, x) if n else result


def _logarithmic(x: Tensor, n: int, sign: int, reach: int) -> Tensor:
    """What K_n and Y_n have in common near 0."""
    total = fma(log(x * 0.5), _series(x, n, sign, reach), -_series(x, n, sign, reach, True))
    return where(x.eq(0), sign * INF, total + sign / x) if n else total


def _k(x: Tensor, n: int, scaled: bool) -> Tensor:
    near, far = _logarithmic(x, n, 1, _NEAR_K), fitted(1 / x, _scaled_k, 0, 1 / _NEAR_K, n)
    near = near if n else -near
    near, far = (near * exp(x), far) if scaled else (near, far * exp(-x))
    return where(x <= _NEAR_K, near, far / fn("sqrt", x))


def _waves(x: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """J_n and Y_n far from 0. The phase is shifted by a sum of sines, which loses no digits."""
    if x.dtype.bits == 64:  # eager's have only about six digits, so only its kernels match them
        raise Decline
    r, sine, cosine = 1 / x, fn("sin", x), fn("cos", x)
    p, q = fitted(r, _hankel_p, 0, 1 / _NEAR_J, n), r * fitted(r, _hankel_q, 0, 1 / _NEAR_J, n)
    cosine, sine = (sine - cosine, -sine - cosine) if n else (sine + cosine, sine - cosine)
    scale = fn("sqrt", r * (1 / math.pi))
    return (p * cosine - q * sine) * scale, (p * sine + q * cosine) * scale


def _j(x: Tensor, n: int) -> Tensor:
    far, _ = _waves(abs(x), n)
    is_near, near = abs(x) <= _NEAR_J, _series(x, n, -1, _NEAR_J)
    return where(is_near, near, where(x < 0, -far, far) if n else far)


def _y(x: Tensor, n: int) -> Tensor:
    return where(x <= _NEAR_J, _logarithmic(x, n, -1, _NEAR_J) * (2 / math.pi), _waves(x, n)[1])


def _spherical_j0(x: Tensor) -> Tensor:
    return where(x.eq(0), 1, where(abs(x).eq(INF), 0, fn("sin", x) / x))


for _n in (0, 1):
    formulas(
        {
            f"i{_n} special_i{_n} special_modified_bessel_i{_n}": partial(_i, n=_n, scaled=False),
            f"special_i{_n}e": partial(_i, n=_n, scaled=True),
            f"special_modified_bessel_k{_n}": partial(_k, n=_n, scaled=False),
            f"special_scaled_modified_bessel_k{_n}": partial(_k, n=_n, scaled=True),
            f"special_bessel_j{_n}": partial(_j, n=_n),
            f"special_bessel_y{_n}": partial(_y, n=_n),
        }
    )
formulas({"special_spherical_bessel_j0": _spherical_j0})
