"""What the functions are built from: formats, exact constants and polynomials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from ...dialects.dtypes import F32, F64, I32, I64, U32, U64, DType
from ..emitter.lanes import Lanes, Operand, representable

LN2 = Fraction("0.693147180559945309417232121458176568075500134")
LN10 = Fraction("2.302585092994045684017991454684364207601101489")
PI = Fraction("3.141592653589793238462643383279502884197169399375105820974944592307816406286209")


@dataclass(frozen=True)
class Format:
    mantissa: int  # stored bits
    bias: int
    signed: DType
    unsigned: DType

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, and leaves that in the low bits of the sum."""
        return 1.5 * 2.0**self.mantissa


FORMATS = {F32: Format(23, 127, I32, U32), F64: Format(52, 1023, I64, U64)}


def parts(value: Fraction, dtype: DType, count: int = 2) -> list[float]:
    """Floats whose sum approaches `value`, the greatest first."""
    terms: list[float] = []
    for _ in range(count):
        terms.append(representable(float(value), dtype))
        value -= Fraction(terms[-1])
    return terms


def fma(a: Lanes, b: Operand, c: Operand) -> Lanes:
    return a.emit.lanewise("llvm.intr.fma", a, b, c)


def sqrt(x: Lanes) -> Lanes:
    return x.emit.lanewise("llvm.intr.sqrt", x)


def trunc(x: Lanes) -> Lanes:
    return x.emit.lanewise("llvm.intr.trunc", x)


def copysign(size: Operand, sign: Lanes) -> Lanes:
    return sign.emit.lanewise("llvm.intr.copysign", size, sign)


def at_most(x: Lanes, limit: float) -> Lanes:
    """NaN stays NaN."""
    if x.emit.capability >= 80 and x.dtype is F32:
        return x.emit.lanewise("llvm.intr.minimum", x, limit)
    return x.emit.select(x > limit, limit, x)


def at_least(x: Lanes, limit: float) -> Lanes:
    if x.emit.capability >= 80 and x.dtype is F32:
        return x.emit.lanewise("llvm.intr.maximum", x, limit)
    return x.emit.select(x < limit, limit, x)


def polynomial(x: Lanes, coefficients: Mapping[int, Sequence[float]]) -> Lanes:
    """Horner's rule, which takes the fewest instructions; a kernel's loop hides its latency."""
    *rest, highest = coefficients[x.dtype.bits]
    total = x.emit.constant(highest, x.dtype, x.width)
    for term in reversed(rest):
        total = fma(total, x, term)
    return total


def shallow_polynomial(x: Lanes, coefficients: Mapping[int, Sequence[float]]) -> Lanes:
    """In pairs of terms, for a chain of instructions that is too long for a CPU to overlap."""
    if x.emit.target.is_gpu:
        return polynomial(x, coefficients)
    (first, *terms), square = coefficients[x.dtype.bits], x * x
    total = x.emit.constant(terms.pop(), x.dtype, x.width)
    if len(terms) % 2:
        total = fma(total, x, terms.pop())
    while terms:
        total = fma(total, square, fma(x, terms.pop(), terms.pop()))
    return fma(total, x, first)  # the largest term comes last, and so is rounded once


def odd_series(x: Lanes, coefficients: Mapping[int, Sequence[float]]) -> Lanes:
    """x + x^3 P(x^2)."""
    square = x * x
    return fma(polynomial(square, coefficients) * square, x, x)
