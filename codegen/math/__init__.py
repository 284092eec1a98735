"""The transcendental functions, as inline code on lanes.

Every f32 function is inline, and so are the f64 exponentials and logarithms. The other f64
functions become a call of libm or libdevice for each lane. docs/numerics.md has the errors.
"""

from collections.abc import Callable

from ...dialects.dtypes import F32
from ..emitter.lanes import Lanes
from .exponential import cosh, erf, erfc, exp, exp2, expm1, sigmoid, sinh, tanh
from .logarithm import acosh, asinh, atanh, log, log1p, log2, log10, pow
from .modulus import fmod
from .trigonometric import acos, asin, atan, atan2, cos, sin, tan

_ANY_FLOAT = (exp, exp2, expm1, sigmoid, tanh, log, log2, log10, log1p, asinh, acosh, atanh, fmod)
_F32_ONLY = (sinh, cosh, erf, erfc, pow, sin, cos, tan, asin, acos, atan, atan2)
_INLINE: dict[str, Callable[..., Lanes]] = {f.__name__: f for f in (*_ANY_FLOAT, *_F32_ONLY)}


def apply(fn: str, *operands: Lanes) -> Lanes:
    """Compute `fn` on f32 or f64 lanes of one width."""
    if operands[0].dtype is F32 or _INLINE[fn] in _ANY_FLOAT:
        return _INLINE[fn](*operands)
    return operands[0].emit.lanewise("math.powf" if fn == "pow" else f"math.{fn}", *operands)
