"""The exponential and the functions made from it.

All write exp(x) = 2^n exp(r), with n the integer nearest x / ln 2, so that |r| <= ln(2) / 2.
"""

from collections.abc import Callable

from ...dialects.dtypes import F32, I8, I16, I32
from ..emitter.lanes import Lanes, Value
from . import coefficients
from .floats import (
    FORMATS,
    LN2,
    at_least,
    at_most,
    copysign,
    fma,
    odd_series,
    parts,
    polynomial,
    shallow_polynomial,
)

_LOG2E = float(1 / LN2)


def _round(x: Lanes, factor: Lanes | float, offset: int) -> tuple[Lanes, Lanes]:
    """The integer n nearest x * factor, and a word whose low bits are n + offset."""
    rounder = FORMATS[x.dtype].rounder + offset
    shifted = fma(x, factor, rounder)
    return shifted - rounder, shifted.view(FORMATS[x.dtype].unsigned)


def _reduce(x: Lanes, n: Lanes) -> Lanes:
    """x - n ln 2."""
    high, low = parts(LN2, x.dtype)
    return fma(n, -low, fma(n, -high, x))


def _power_of_two(biased: Lanes, like: Lanes) -> Lanes:
    return (biased << FORMATS[like.dtype].mantissa).view(like.dtype)


def _scaled(
    x: Lanes, factor: float, fraction: Callable[[Lanes, Lanes], Lanes], shift: int = 0
) -> Lanes:
    """fraction(x, n) * 2^(n + shift), rounded once, where n is the integer nearest x * factor.

    x is first clamped to where the result overflows. Where it would underflow to zero, the
    fraction is zeroed instead: Intel's processors take a hundred cycles over an underflow, and
    a masked softmax is full of them. Both ways to apply 2^n give the same bits.
    """
    emit, form = x.emit, FORMATS[x.dtype]
    has_scalef = emit.has_avx512 and x.width * x.dtype.bits % 512 == 0
    lowest = -(form.bias + form.mantissa) / factor
    vanishes = x < lowest
    x = at_most(x if has_scalef else at_least(x, lowest), (form.bias + 3) / factor)
    n, word = _round(x, factor, 2 * form.bias + shift)
    value = emit.select(vanishes, 0, fraction(x, n))
    if has_scalef:
        return _scalef(value, n + shift if shift else n)
    half = word >> 1  # in two steps, as 2^n itself may be out of range
    return value * _power_of_two(half, x) * _power_of_two(word - half, x)


def _scalef(x: Lanes, exponent: Lanes) -> Lanes:
    """x * 2^exponent, by an instruction that takes exactly 512 bits."""
    emit, half = x.emit, x.width // 2
    if x.width * x.dtype.bits > 512:
        low, high = (
            _scalef(emit.shuffle(x, x, lanes), emit.shuffle(exponent, exponent, lanes))
            for lanes in (range(half), range(half, x.width))
        )
        return emit.shuffle(low, high, range(x.width))
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.dtype is F32 else 'pd'}.512"
    everywhere = emit.constant(-1, I16 if x.dtype is F32 else I8)
    current_rounding = emit.constant(4, I32)
    return emit.intrinsic(name, x.dtype, x, exponent, x, everywhere, current_rounding)


def _exp_fraction(r: Lanes) -> Lanes:
    return fma(polynomial(r, coefficients.EXP), r, 1)


def _expm1_fraction(r: Lanes) -> Lanes:
    return fma(polynomial(r, coefficients.EXPM1), r * r, r)


def _has_special_unit(x: Lanes) -> bool:
    return x.emit.target.is_gpu and x.dtype is F32


def _approximate(instruction: str, x: Lanes) -> Lanes:
    """An instruction of the GPU's special function unit."""
    emit = x.emit
    scalars = [emit.extract(x, lane) for lane in range(x.width)]
    return emit.pack([emit.intrinsic(instruction, F32, scalar) for scalar in scalars])


_EX2 = "llvm.exp2"  # ex2.approx.f32
_RCP = "llvm.nvvm.rcp.approx.ftz.f"


def exp(x: Lanes) -> Lanes:
    if _has_special_unit(x):  # exp(r) = 1 + r, where r is what rounding the exponent lost
        x = at_least(at_most(x, 90), -105)
        exponent = x * _LOG2E
        return _approximate(_EX2, exponent) * (_reduce(x, exponent) + 1)
    emit, form = x.emit, FORMATS[x.dtype]

    def anywhere() -> list[Value]:
        return [_scaled(x, _LOG2E, lambda x, n: _exp_fraction(_reduce(x, n))).ir]

    def normal() -> list[Value]:
        """The same bits in two thirds of the time, since n can be added to the exponent."""
        n, word = _round(x, _LOG2E, 0)
        fraction = _exp_fraction(_reduce(x, n)).view(form.unsigned)
        return [(fraction + (word << form.mantissa)).view(x.dtype).ir]

    if emit.target.is_gpu or emit.has_avx512 or x.width == 1:
        (found,) = anywhere()
    else:
        is_extreme = emit.any(~(abs(x) < float((form.bias - 2) * LN2)))
        (found,) = emit.branch(is_extreme, [emit.type(x.dtype, x.width)], anywhere, normal)
    return emit.wrap(found, x.dtype, x.width)


def exp_beside_one(x: Lanes) -> Lanes:
    """For an x of at most 0, in a sum that has exp(0) too. What would be denormal may be 0."""
    if x.emit.target.is_gpu or x.emit.has_avx512:
        return exp(x)
    bias = FORMATS[x.dtype].bias
    x = at_least(x, float(-bias * LN2))
    n, word = _round(x, _LOG2E, bias)
    return _exp_fraction(_reduce(x, n)) * _power_of_two(word, x)


def exp_of_sum(high: Lanes, low: Lanes, factor: Lanes | None = None) -> Lanes:
    """factor * exp(high + low), where `low` is a rounding error of `high`."""

    def fraction(x: Lanes, n: Lanes) -> Lanes:
        first, second = parts(LN2, x.dtype)
        tail = fma(n, -second, x.emit.select(x.eq(high), low, 0))
        grown = _expm1_fraction(fma(n, -first, x) + tail)
        return grown + 1 if factor is None else fma(grown, factor, factor)

    return _scaled(high, _LOG2E, fraction)


def exp2(x: Lanes) -> Lanes:
    if _has_special_unit(x):
        return _approximate(_EX2, x)
    return _scaled(x, 1, lambda x, n: fma(polynomial(r := x - n, coefficients.EXP2), r, 1))


def expm1(x: Lanes) -> Lanes:
    """2 (s expm1(r) + s - 1/2) with s = 2^(n - 1), which is finite whenever the result is."""
    form = FORMATS[x.dtype]
    bounded = at_least(at_most(x, float((form.bias + 1.25) * LN2)), -50)
    n, word = _round(bounded, _LOG2E, form.bias - 1)
    scale = _power_of_two(word, x)
    half = fma(scale, _expm1_fraction(_reduce(bounded, n)), scale - 0.5)
    return x.emit.select(abs(x) < 2.0**-60, x, half + half)


def sigmoid(x: Lanes) -> Lanes:
    """1 / (1 + exp(-x)). As in eager, it is 0 about where exp(-x) overflows."""
    if _has_special_unit(x):
        return _approximate(_RCP, exp(-x) + 1)
    bias = FORMATS[x.dtype].bias
    bounded = at_least(at_most(x, 50), float(-(bias + 1) * LN2))
    n, word = _round(bounded, -_LOG2E, bias)
    return 1 / fma(_exp_fraction(_reduce(-bounded, n)), _power_of_two(word, x), 1)


def tanh(x: Lanes) -> Lanes:
    """h / (h + 1) with h = expm1(2|x|) / 2. The factors of two are folded into the constants."""
    if _has_special_unit(x):
        far = fma(_approximate(_RCP, _approximate(_EX2, abs(x) * (2 * _LOG2E)) + 1), -2, 1)
        return copysign(x.emit.select(abs(x) < 0.6, odd_series(x, coefficients.TANH), far), x)
    size = at_most(abs(x), 20)
    n, word = _round(size, 2 * _LOG2E, FORMATS[x.dtype].bias)
    r = fma(n, float(-LN2 / 2), size)  # tanh flattens faster than this product's error grows
    terms = [c * 2 ** (k + 1) for k, c in enumerate(coefficients.EXPM1[x.dtype.bits])]
    scale = _power_of_two(word, x)
    h = fma(scale, fma(polynomial(r, {x.dtype.bits: terms}), r * r, r), fma(scale, 0.5, -0.5))
    return copysign(h / (h + 1), x)


def _half_exp(size: Lanes) -> Lanes:
    return _scaled(size, _LOG2E, lambda x, n: _expm1_fraction(_reduce(x, n)) + 1, shift=-1)


def cosh(x: Lanes) -> Lanes:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def sinh(x: Lanes) -> Lanes:
    half = _half_exp(abs(x))
    near = odd_series(x, coefficients.SINH)
    return x.emit.select(abs(x) < 1, near, copysign(half - 0.25 / half, x))


def erf(x: Lanes) -> Lanes:
    """1 - 2^t with t = |x| P(|x|). Taken as an expm1, the one form is accurate near 0 too."""
    size = at_most(abs(x), 4)
    slope = shallow_polynomial(size, coefficients.ERF)
    n, word = _round(size, slope, FORMATS[F32].bias)
    r, scale = fma(size, slope, -n), _power_of_two(word, x)
    return copysign(fma(scale * r, shallow_polynomial(r, coefficients.EXP2), scale - 1), x)


def erfc(x: Lanes) -> Lanes:
    size = at_most(abs(x), 10.25)
    square, inverse = size * size, 1 / (size + 2)
    factor = polynomial((size - 2) * inverse, coefficients.ERFC) * inverse
    tail = exp_of_sum(-square, fma(-size, size, square), factor)
    return x.emit.select(x < 0, 2 - tail, tail)
