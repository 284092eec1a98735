"""The gamma and error function families, and operators on the bits of a float."""

import math
import statistics

from numpy.polynomial import Polynomial

from ....dialects import dtypes
from ..pointwise import formulas, power
from ..rules import Context, Results, rule
from ..tensor import INF, NAN, Decline, Tensor, add_up, dim, exp, fma, fn, log, where
from .series import fitted, polynomial

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...
_STIRLING_FROM = 8
_HIGHEST_POLYGAMMA = 6


def _fraction(x: Tensor) -> Tensor:
    """The distance from the nearest integer, which is exact."""
    return x - fn("round", x)


def _cotangent(x: Tensor) -> Tensor:
    """cot(pi x), with its roots as exact as its poles."""
    f = _fraction(x)
    return fn("sin", (0.5 - abs(f)) * math.pi) / fn("sin", f * math.pi)


def _lgamma_between_roots(f: float) -> float:
    """lgamma(1 + f) / (f (f - 1)), by Weierstrass's product with Stirling's series for its tail."""
    g, n = (f if f < 0.5 else f - 1), 20
    terms = [-math.log1p(g / k) for k in range(1 if f < 0.5 else 2, n)]
    terms += [(n - 0.5 + g) * math.log1p(g / n), g * math.log(n), -g]
    for k, b in enumerate(_BERNOULLI):
        odd = 2 * k + 1
        terms.append(b / (odd * (odd + 1) * n**odd) * math.expm1(-odd * math.log1p(g / n)))
    return math.fsum(terms) / (f * (f - 1))


def _lgamma(x: Tensor) -> Tensor:
    y = abs(x)
    f = y - fn("floor", y)
    product = where(y < 1, y, 1)  # gamma(y + 1) = y * gamma(y) carries y to 1 + f
    for k in range(1, _STIRLING_FROM - 1):
        product = where(y >= k + 1, product * (f + k), product)
    shift = log(product)
    near = fma(f * (f - 1), fitted(f, _lgamma_between_roots, 0, 1), where(y < 1, -shift, shift))
    series = [b / ((2 * k + 1) * (2 * k + 2)) for k, b in enumerate(_BERNOULLI)]
    tail = polynomial(1 / (y * y), series, _STIRLING_FROM**-2) / y + (math.log(2 * math.pi) - 1) / 2
    positive = where(y < _STIRLING_FROM, near, fma(y - 0.5, log(y) - 1, tail))
    reflected = -log(abs(fn("sin", _fraction(x) * math.pi)) * (1 / math.pi)) - log(y) - positive
    return where(y.eq(INF) | positive.eq(INF), INF, where(x < 0, reflected, positive))


def _shifted(x: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """x + steps, far enough out for an asymptotic series, and the sum of (x + k)^-(n+1) before."""
    steps = (10 if x.dtype.bits == 64 else 4) + 2 * n
    terms = (_whole_power(1 / (x + k if k else x), n + 1) for k in reversed(range(steps)))
    return x + steps, add_up(terms)


def _whole_power(x: Tensor, n: int) -> Tensor:
    return power(x, n) if n <= 4 else _whole_power(x, n - 4) * power(x, 4)


def _digamma(x: Tensor) -> Tensor:
    y, skipped = _shifted(where(x < 0, 1 - x, x), 0)
    z, series = 1 / (y * y), [b / (2 * k + 2) for k, b in enumerate(_BERNOULLI)]
    positive = log(y) - 0.5 / y - z * polynomial(z, series) - skipped
    reflected = where(_fraction(x).eq(0), NAN, positive - _cotangent(x) * math.pi)
    return where(x < 0, reflected, positive)


def _polygamma(n: int, x: Tensor) -> Tensor:
    """(-1)^(n+1) n! zeta(n + 1, x), by Euler and Maclaurin's sum; reflected where x is negative."""
    y, skipped = _shifted(where(x < 0, 1 - x, x), n)
    series = [b * math.comb(2 * k + 1 + n, n) / (2 * k + 2) for k, b in enumerate(_BERNOULLI)]
    r = 1 / y
    zeta = fma(_whole_power(r, n), fma(r, fma(r, polynomial(r * r, series), 0.5), 1 / n), skipped)
    positive = zeta * ((-1) ** (n + 1) * math.factorial(n))
    if n == 1:  # eager does not reduce this argument, so its poles are large but finite
        return where(x < 0, power(math.pi / fn("sin", x * math.pi), 2) - positive, positive)
    derivative = Polynomial([0, math.pi])  # of pi * cot(pi * x), in terms of that cotangent
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    pole = polynomial(_cotangent(x), list(derivative.coef))
    reflected = where(x.eq(fn("floor", x)), INF * (-1) ** (n + 1), positive * (-1) ** n - pole)
    return where(x <= 0, reflected, where(x.eq(INF), NAN, positive))


@rule("polygamma")
def _polygamma_of_order(c: Context, n: int, x: Tensor) -> Tensor:
    if n > _HIGHEST_POLYGAMMA:
        raise Decline
    return _polygamma(n, c.lift(x)) if n else _digamma(c.lift(x))


rule("polygamma_")(lambda c, x, n: [None, _polygamma_of_order(c, n, x)])


@rule("mvlgamma")
def _multivariate_lgamma(c: Context, x: Tensor, p: int) -> Tensor:
    steps = c.wrap(c.b.iota(dim(0), (p,))).to(c.dtype.computed_in) * 0.5
    terms = _lgamma(c.lift(x).reshape((*x.shape, 1)) - steps)
    return terms.sum([x.rank]) + p * (p - 1) * math.log(math.pi) / 4


def _erfcx_over_its_decay(t: float) -> float:
    """erfcx(x) / t, where t = 3 / (3 + x)."""
    x = 3 / t - 3
    if x < 1:
        return math.exp(x * x) * math.erfc(x) / t
    fraction = x
    for k in range(400, 0, -1):  # Laplace's continued fraction
        fraction = x + k / 2 / fraction
    return 1 / (math.sqrt(math.pi) * fraction * t)


def _erfcx_of_magnitude(x: Tensor) -> Tensor:
    t = 3 / (abs(x) + 3)
    return t * fitted(t, _erfcx_over_its_decay, 0, 1)


def _erfcx(x: Tensor) -> Tensor:
    square = x * x
    growth = exp(square) * fma(fma(x, x, -square), 2, 2)  # with what rounding the square lost
    is_negative, is_finite, positive = x < 0, square < 1000, _erfcx_of_magnitude(x)
    return where(is_negative, where(is_finite, growth - positive, INF), positive)


def _log_ndtr(x: Tensor) -> Tensor:
    half, exponent = _erfcx_of_magnitude(x * math.sqrt(0.5)) * 0.5, x * x * -0.5
    return where(x < 0, log(half) + exponent, fn("log1p", -half * exp(exponent)))


def _erfinv_ratio(w: float) -> float:
    """erfinv(x) / x, where w = -log(1 - x^2)."""
    x = math.sqrt(-math.expm1(-w))
    if x > 0.5:
        return -statistics.NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2) * math.sqrt(0.5) / x
    z = x
    for _ in range(8):  # Newton's method
        z -= (math.erf(z) - x) * math.exp(z * z) * math.sqrt(math.pi) / 2
    return z / x


def _erfinv_tail(u: float) -> float:
    return _erfinv_ratio(math.exp(u)) * math.exp(-u / 2)


def _inverse_error(x: Tensor, complement: Tensor) -> Tensor:
    """erfinv(x), given 1 - x^2 to full relative precision."""
    w, last = -log(complement), 6.56 if x.dtype.bits == 64 else 4.7
    tail = fn("sqrt", w) * fitted(log(w), _erfinv_tail, math.log(4), last)
    return x * where(w < 4, fitted(w, _erfinv_ratio, 0, 4), where(w.eq(INF), w, tail))


formulas(
    {
        "lgamma": _lgamma,
        "digamma": _digamma,
        "special_erfcx": _erfcx,
        "special_log_ndtr": _log_ndtr,
        "erfinv": lambda x: _inverse_error(x, (1 - x) * (x + 1)),
        "special_ndtri": lambda p: _inverse_error(fma(p, 2, -1), p * 4 * (1 - p)) * math.sqrt(2),
    }
)


def _bits(x: Tensor) -> Tensor:
    return x.bitcast(dtypes.BY_NAME[f"i{x.dtype.bits}"])


@rule("nextafter")
def _nextafter(c: Context, x: Tensor, towards: Tensor) -> Tensor:
    x, towards = x.to(c.dtype).broadcast(c.shape), towards.to(c.dtype).broadcast(c.shape)
    a, b = x.widen(), towards.widen()
    moved = where((a < b).eq(a > 0), _bits(x) + 1, _bits(x) - 1)
    least = _bits(towards) & int(moved.dtype.lowest) | 1
    bits = where(a.eq(b) | b.ne(b), _bits(towards), where(a.eq(0), least, moved))
    return where(a.ne(a), _bits(x), bits).bitcast(x.dtype)


@rule("frexp.Tensor")
def _frexp(c: Context, x: Tensor) -> Results:
    x = x.widen()
    digits, half = (52, 1022) if x.dtype.bits == 64 else (23, 126)  # half: the exponent of 0.5
    is_small, is_plain = abs(x) < 1, x.ne(0) & (abs(x) < INF)
    bits = _bits(where(is_small, x * 2.0**digits, x))  # so that no number is subnormal
    mask = (2 * half + 3) << digits
    exponent = fn("shr", bits & mask, digits) - half
    mantissa = (bits & ~mask | (half << digits)).bitcast(x.dtype)
    exponent = where(is_small, exponent - digits, exponent)
    return where(is_plain, mantissa, x), where(is_plain, exponent, 0)
