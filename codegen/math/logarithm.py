"""The logarithm and the functions made from it.

All write x = 2^e (1 + f), with |f| <= 1/3.
"""

import math
from fractions import Fraction

from ..emitter.casts import cast
from ..emitter.lanes import Lanes
from . import coefficients
from .exponential import exp_of_sum
from .floats import FORMATS, LN2, LN10, copysign, fma, parts, polynomial, sqrt, trunc

_HUGE = 2.0**28  # from here on, sqrt(x^2 + 1) = x


def _exponent_field(x: Lanes) -> Lanes:
    """e, shifted to where a float keeps its exponent, for a normal x."""
    form = FORMATS[x.dtype]
    two_thirds = (form.bias - 1 << form.mantissa) + (1 << form.mantissa) // 3
    return x.view(form.signed) - two_thirds & -1 << form.mantissa


def _exponent(field: Lanes, like: Lanes) -> Lanes:
    return cast(field >> FORMATS[like.dtype].mantissa, like.dtype)


def _split(x: Lanes) -> tuple[Lanes, Lanes]:
    """e and f, for a positive finite x."""
    form, select = FORMATS[x.dtype], x.emit.select
    subnormal = x < form.smallest_normal
    normal = select(subnormal, x * 2.0**form.mantissa, x)
    field = _exponent_field(normal)
    e = _exponent(field, x)
    f = (normal.view(form.signed) - field).view(x.dtype) - 1
    return select(subnormal, e - form.mantissa, e), f


def _with_limits(x: Lanes, result: Lanes) -> Lanes:
    """`result` where x is positive and finite, and elsewhere what any logarithm is."""
    select = x.emit.select
    result = select(x < math.inf, result, x)
    return select(x.eq(0), -math.inf, select(x < 0, math.nan, result))


def _natural(e: Lanes, f: Lanes) -> Lanes:
    return fma(e, float(LN2), fma(polynomial(f, coefficients.LOG1P), f * f, f))


def log(x: Lanes) -> Lanes:
    return _with_limits(x, _natural(*_split(x)))


def _in_base(x: Lanes, log_of_base: Fraction) -> Lanes:
    e, f = _split(x)
    scale, scale_low = parts(1 / log_of_base, x.dtype)
    step, step_low = parts(LN2 / log_of_base, x.dtype)
    small = fma(polynomial(f, coefficients.LOG1P) * f, scale, scale_low) * f
    if step_low:
        small = fma(e, step_low, small)
    return _with_limits(x, fma(e, step, fma(f, scale, small)))


def log2(x: Lanes) -> Lanes:
    return _in_base(x, LN2)


def log10(x: Lanes) -> Lanes:
    return _in_base(x, LN10)


def log1p(x: Lanes) -> Lanes:
    """e comes from the rounded 1 + x, but f = x 2^-e + (2^-e - 1) from x itself."""
    form, whole = FORMATS[x.dtype], x + 1
    field = _exponent_field(whole)
    four_scales = ((form.bias + 2 << form.mantissa) - field).view(x.dtype)  # 2^-e may be subnormal
    f = (x.view(form.signed) - field).view(x.dtype) + fma(four_scales, 0.25, -1)
    return x.emit.select(x.eq(0), x, _with_limits(whole, _natural(_exponent(field, x), f)))


def _inverse_hyperbolic(size: Lanes, argument: Lanes) -> Lanes:
    """log1p(argument), or log(2 size) where computing that argument could overflow."""
    huge = size > _HUGE
    result = log1p(size.emit.select(huge, size - 1, argument))
    return size.emit.select(huge, result + float(LN2), result)


def asinh(x: Lanes) -> Lanes:
    size = abs(x)
    argument = fma(size / (sqrt(fma(x, x, 1)) + 1), size, size)
    return copysign(_inverse_hyperbolic(size, argument), x)


def acosh(x: Lanes) -> Lanes:
    excess = x - 1
    result = _inverse_hyperbolic(x, excess + sqrt(fma(excess, excess, excess + excess)))
    return x.emit.select(x < 1, math.nan, result)


def atanh(x: Lanes) -> Lanes:
    size = abs(x)
    return copysign(log1p((size + size) / (1 - size)) * 0.5, x)


def _add_exactly(large: Lanes, small: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded sum and its error (Dekker)."""
    total = large + small
    return total, large - total + small


def _multiply_exactly(a: Lanes, b: Lanes | float) -> tuple[Lanes, Lanes]:
    product = a * b
    return product, fma(a, b, -product)


def _long_log(x: Lanes) -> tuple[Lanes, Lanes]:
    """log(x) as the sum of two f32: e ln 2 + 2 atanh(s), with s = f / (f + 2)."""
    e, f = _split(x)
    inverse = 1 / (f + 2)
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    square, square_low = _multiply_exactly(s, s)
    cube, cube_low = _multiply_exactly(square, s)
    third, third_low = parts(Fraction(1, 3), x.dtype)
    term, low = _multiply_exactly(cube, third)
    low = fma(fma(square_low, s, cube_low), third, low) + fma(s_low, square, s_low)
    low = fma(fma(polynomial(square, coefficients.ATANH), square, third_low), cube, low)
    atanh_high, error = _add_exactly(s, term)
    short_ln2 = Fraction(round(LN2 * 2**15), 2**15)  # its product with e is exact
    high, carry = _add_exactly(e * float(short_ln2), atanh_high * 2)
    return _add_exactly(high, fma(e, float(LN2 - short_ln2), fma(low + error, 2, carry)))


def pow(x: Lanes, y: Lanes) -> Lanes:
    """exp(y log|x|), with the exponent in twice the precision, and C's special cases."""
    select, size = x.emit.select, abs(x)
    high, low = _long_log(size)
    product, error = _multiply_exactly(_with_limits(size, high), y)
    result = select(size.eq(1) | y.eq(0), 1, exp_of_sum(product, fma(low, y, error)))
    whole = trunc(y).eq(y)
    result = select(whole & (trunc(y * 0.5) * 2).ne(y), copysign(result, x), result)
    return select(~whole & (x < 0) & (x > -math.inf), math.nan, result)
