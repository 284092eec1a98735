"""The transcendental functions, as inline code on lanes.

Every f32 function is inline, and so are the f64 exponentials and logarithms. The other f64
functions become a call of libm or libdevice for each lane. docs/numerics.md has the errors.
"""

from collections.abc import Callable

from ...dialects.dtypes import F32
from ..emitter.lanes import Lanes
from . import exponential, logarithm, modulus, trigonometric

_ANY_FLOAT: dict[str, Callable[..., Lanes]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sigmoid": exponential.sigmoid,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "fmod": modulus.fmod,
}
_F32_ONLY: dict[str, Callable[..., Lanes]] = {
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "erf": exponential.erf,
    "erfc": exponential.erfc,
    "pow": logarithm.power,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
}


def apply(fn: str, *operands: Lanes) -> Lanes:
    """Compute `fn` on f32 or f64 lanes of one width."""
    if fn in _ANY_FLOAT:
        return _ANY_FLOAT[fn](*operands)
    if operands[0].dtype is F32:
        return _F32_ONLY[fn](*operands)
    return operands[0].emit.lanewise("math.powf" if fn == "pow" else f"math.{fn}", *operands)
