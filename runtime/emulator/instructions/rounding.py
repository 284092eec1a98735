"""Correctly rounded arithmetic in each of PTX's float formats and rounding modes.

Narrow formats go through f64 *rounded to odd*: an inexact result keeps its last bit set, so that a
second rounding gives what one rounding of the exact result would.
"""

import math
from fractions import Fraction

import numpy as np

from .isa import Array, unsigned

_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126, "f64": 2.0**-1022}
_NAN16 = np.uint16(0x7FFF)


def decode(value: Array, type_: str) -> Array:
    """The numbers that a register holds, as f32 or f64."""
    if type_ == "bf16":
        return np.asarray(value.astype("u4") << 16).view("f4")
    return value.view("f2").astype("f4") if type_ == "f16" else value


def encode(exact: Array, type_: str, mode: str = "rn") -> Array:
    """Round f32 or f64 numbers to a register of `type_`."""
    nearest = _nearest(exact, type_)
    if mode == "rn":
        return nearest
    return _directed(nearest, exact - decode(nearest, type_), np.signbit(exact), mode)


def flush(x: Array, type_: str) -> Array:
    """Subnormal numbers of `type_` become zeros of the same sign."""
    is_tiny = np.abs(x) < _SMALLEST_NORMAL[type_]
    return np.where(is_tiny, x * 0, x) if is_tiny.any() else x


def _nearest(x: Array, type_: str) -> Array:
    if type_ in ("f32", "f64"):
        return x.astype("f4" if type_ == "f32" else "f8", copy=False)
    if type_ == "f16":
        result = x.astype("f2").view("u2")
    else:
        single = x.astype("f4", copy=False)
        word = (single if single is x else to_odd(single, x - single)).view("u4")
        result = ((word + (word >> 16 & 1) + 0x7FFF) >> 16).astype("u2")
    result[np.isnan(x)] = _NAN16
    return result


def _directed(nearest: Array, error: Array, is_negative: Array, mode: str) -> Array:
    """Step to the neighbour if `nearest`, which is `error` below the truth, is the wrong one."""
    too_small = np.where(is_negative, error < 0, error > 0)  # in magnitude
    too_large = np.where(is_negative, error > 0, error < 0)
    outward = {"rz": np.zeros(1, "?"), "rm": is_negative, "rp": ~is_negative}[mode]
    stepped: Array = unsigned(nearest) + (too_small & outward) - (too_large & ~outward)
    return stepped.view(nearest.dtype)


def to_odd(nearest: Array, error: Array) -> Array:
    toward_zero = unsigned(_directed(nearest, error, np.signbit(nearest), "rz"))
    odd: Array = toward_zero | (np.abs(error) > 0)
    return odd.view(nearest.dtype)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error (Knuth). The error is NaN if the sum is not finite."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def narrow_sum(a: Array, b: Array, mode: str) -> Array:
    """The f64 sum, fit to be rounded again. Rounding down, an exact zero is negative."""
    if mode == "rm":
        return -to_odd(*two_sum(-a, -b))
    return to_odd(*two_sum(a, b))


def from_integer(x: Array, type_: str, mode: str) -> Array:
    if x.itemsize < 8:
        return encode(x.astype("f8"), type_, mode)
    nearest, error = two_sum((x >> 32).astype("f8") * 2.0**32, (x & 0xFFFFFFFF).astype("f8"))
    if type_ != "f64":
        return encode(to_odd(nearest, error), type_, mode)
    return nearest if mode == "rn" else _directed(nearest, error, x < 0, mode)


def fma32(a: Array, b: Array, c: Array) -> Array:
    """Rounding twice is harmless unless the f64 lands on a tie, or the f32 is subnormal."""
    product = a.astype("f8") * b
    wide = product + c
    result: Array = wide.astype("f4")
    is_tie = wide.view("u8").astype("u4") << 3 == 0x80000000
    doubtful = np.flatnonzero(is_tie | ((np.abs(result) <= 2.0**-126) & (result != wide)))
    if doubtful.size:
        left, right = (x if x.size == 1 else x[doubtful] for x in (product, c))
        result[doubtful] = narrow_sum(left, right.astype("f8"), "rn")
    return result


def fma64(a: Array, b: Array, c: Array, mode: str = "rn") -> Array:
    """Boldo and Melquiond's emulation, and rational arithmetic where that does not hold."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    rest = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, error = two_sum(c, product)
    result: Array = total + to_odd(*two_sum(error, rest))
    has_product = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    plain = -(-product - c) if mode == "rm" else product + c
    result = np.where(has_product, np.where(np.isfinite(c), result, c), plain)
    is_safe = np.isfinite(result) & (np.abs(product) > 2.0**-900) & (mode == "rn")
    for i in np.flatnonzero(has_product & np.isfinite(c) & ~is_safe):
        result[i] = _rational(Fraction(a[i]) * Fraction(b[i]) + Fraction(c[i]), mode)
    return result


def divide64(a: Array, b: Array, mode: str) -> Array:
    a, b = np.broadcast_arrays(a, b)
    result: Array = a / b
    for i in np.flatnonzero(np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)):
        result[i] = _rational(Fraction(a[i]) / Fraction(b[i]), mode)
    return result


def _split(x: Array) -> tuple[Array, Array]:
    """A high and a low part, narrow enough for their products to be exact (Veltkamp)."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _rational(exact: Fraction, mode: str) -> float:
    if not exact:
        return -0.0 if mode == "rm" else 0.0
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    is_down = mode == "rm" or (mode == "rz" and exact > 0)
    if mode != "rn" and (nearest > exact if is_down else nearest < exact):
        return math.nextafter(nearest, -math.inf if is_down else math.inf)
    return nearest
