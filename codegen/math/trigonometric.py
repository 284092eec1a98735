"""The circular functions and their inverses, in f32."""

import math

from ...dialects.dtypes import F32, I32, I64, U32, U64
from ..emitter.casts import cast
from ..emitter.lanes import Lanes
from . import coefficients
from .floats import FORMATS, PI, copysign, fma, odd_series, parts, polynomial, sqrt

_NEAR = 2.0**16  # up to here, three floats hold enough of pi
_TWO_OVER_PI = int(2 / PI * 2**224)
_SIGN = 1 << 31


def _reduce(size: Lanes) -> list[Lanes]:
    """r and a word whose low bits are q, where size = q pi/2 + r and |r| <= pi/4."""
    shifted = fma(size, float(2 / PI), FORMATS[F32].rounder)
    q, r = shifted - FORMATS[F32].rounder, size
    for part in parts(PI / 2, F32, 3):
        r = fma(q, -part, r)
    return size.emit.patch(size > _NEAR, [r, shifted.view(U32)], lambda: _reduce_far(size))


def _reduce_far(size: Lanes) -> list[Lanes]:
    """Payne and Hanek's reduction: multiply the mantissa by the 96 bits of 2/pi that matter."""
    emit, bits = size.emit, size.view(U32)
    shift = 280 - (bits >> 23)  # leaves the window with 94 bits below the binary point
    words = []
    for offset in range(4):
        word = emit.constant(_TWO_OVER_PI >> 32 * offset, U32, size.width)
        for skipped in range(1, 5):
            word = emit.select(shift >= 32 * skipped, _TWO_OVER_PI >> 32 * (offset + skipped), word)
        words.append(word)
    low, middle, high = (
        cast(emit.lanewise("llvm.intr.fshr", words[i + 1], words[i], shift), U64) for i in range(3)
    )
    mantissa = cast(bits & 0x7FFFFF | 0x800000, U64)
    turns = (mantissa * low >> 32) + mantissa * middle + (mantissa * high << 32)
    q = turns + (1 << 61) >> 62
    rest = (turns - (q << 62)).view(I64)
    # Three pieces of 21 bits convert exactly.
    pieces = [cast(rest >> 42, I32), cast(rest >> 21, I32) & 0x1FFFFF, cast(rest, I32) & 0x1FFFFF]
    top, centre, bottom = (cast(piece, F32) for piece in pieces)
    head = fma(top, 2.0**21, centre)
    tail = fma(bottom, 2.0**-21, fma(top, 2.0**21, -head) + centre)
    unit, unit_low = parts(PI / 2**42, F32)
    r = fma(head, unit, fma(tail, unit, head * unit_low))
    return [emit.select(size < math.inf, r, math.nan), cast(q, U32)]


def _sine_and_cosine(r: Lanes) -> tuple[Lanes, Lanes]:
    square = r * r
    return odd_series(r, coefficients.SIN), fma(polynomial(square, coefficients.COS), square, 1)


def _flip(x: Lanes, word: Lanes) -> Lanes:
    """Negate the lanes in which `word` has its top bit set."""
    return (x.view(U32) ^ word & _SIGN).view(F32)


def sin(x: Lanes) -> Lanes:
    r, q = _reduce(abs(x))
    return _flip(x.emit.select((q & 1).eq(0), *_sine_and_cosine(r)), q << 30 ^ x.view(U32))


def cos(x: Lanes) -> Lanes:
    r, q = _reduce(abs(x))
    return _flip(x.emit.select((q & 1).ne(0), *_sine_and_cosine(r)), q + 1 << 30)


def tan(x: Lanes) -> Lanes:
    r, q = _reduce(abs(x))
    (sine, cosine), odd = _sine_and_cosine(r), (q & 1).ne(0)
    ratio = x.emit.select(odd, cosine, sine) / x.emit.select(odd, sine, cosine)
    return _flip(ratio, q << 31 ^ x.view(U32))


def _from_turn(quarters: int, angle: Lanes) -> Lanes:
    """quarters * pi/2 - angle."""
    high, low = parts(PI / 2 * quarters, F32)
    return high - (angle - low)


def _arcsine(size: Lanes) -> tuple[Lanes, Lanes]:
    """Whether size > 1/2; and there acos(size) = 2 asin(sqrt((1 - size) / 2)), else asin(size)."""
    select, far = size.emit.select, size > 0.5
    angle = odd_series(select(far, sqrt(fma(size, -0.5, 0.5)), size), coefficients.ASIN)
    return far, select(far, angle + angle, angle)


def asin(x: Lanes) -> Lanes:
    far, angle = _arcsine(abs(x))
    return copysign(x.emit.select(far, _from_turn(1, angle), angle), x)


def acos(x: Lanes) -> Lanes:
    select, (far, angle) = x.emit.select, _arcsine(abs(x))
    outer = select(x < 0, _from_turn(2, angle), angle)
    return select(far, outer, _from_turn(1, copysign(angle, x)))


def atan(x: Lanes) -> Lanes:
    select, size = x.emit.select, abs(x)
    steep = size > 1
    angle = odd_series(select(steep, 1 / size, size), coefficients.ATAN)
    return copysign(select(steep, _from_turn(1, angle), angle), x)


def atan2(y: Lanes, x: Lanes) -> Lanes:
    select, rise, run = x.emit.select, abs(y), abs(x)
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    slope = select(rise.eq(run), cast(run.ne(0), F32), slope)  # 0/0 and inf/inf
    angle = odd_series(slope, coefficients.ATAN)
    angle = select(steep, _from_turn(1, angle), angle)
    return copysign(select(x.view(I32) < 0, _from_turn(2, angle), angle), y)
