"""The exact remainder of floats."""

import math

from ..emitter import control
from ..emitter.lanes import Lanes
from .floats import FORMATS, copysign, fma, trunc


def fmod(a: Lanes, b: Lanes) -> Lanes:
    """Long division. One step is enough unless the quotient has about a float's digits."""
    emit, form, divisor = a.emit, FORMATS[a.dtype], abs(b)
    defined = (abs(a) < math.inf) & (divisor > 0)
    fraction_mask = (1 << form.mantissa) - 1
    normal = emit.select(divisor < form.smallest_normal, divisor * 2.0**form.mantissa, divisor)
    fraction = normal.view(form.unsigned) & fraction_mask

    def reduce(rest: Lanes) -> list[Lanes]:
        # The divisor times a power of two, large enough that a float holds the whole quotient.
        aligned = (rest.view(form.unsigned) & ~fraction_mask | fraction).view(a.dtype)
        step = aligned * 2.0 ** (3 - form.mantissa)
        step = emit.select((step > divisor) & (rest >= form.smallest_normal), step, divisor)
        left = fma(-trunc(rest / step), step, rest)
        return [emit.select(left < 0, left + step, left)]  # the quotient was rounded up

    start = emit.select(defined, abs(a), math.nan)
    (rest,) = control.repeat([start], lambda rest: rest >= divisor, reduce)
    return copysign(rest, a)
