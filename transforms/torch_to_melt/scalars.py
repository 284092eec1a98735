"""Where eager rounds a number, or a 0-d tensor, to the 16-bit type of the tensors beside it.

It shows wherever the operand's error is amplified: in bf16, `300 % 6.3` is `300 % 6.3125`.
"""

import numpy as np

from ...dialects import dtypes
from ...dialects.dtypes import DType
from .rules import Context
from .tensor import Operand, Tensor

# These read a second operand without axes in f32.
_SCALINGS = ("mul", "div", "true_divide", "floor_divide", "ldexp")
# Any other operator rounds a tensor. These round their numbers too, and sums only on the CPU.
_SUMS = ("add", "sub", "rsub")
_ROUNDING_NUMBERS = (
    *("remainder", "fmod", "pow", "atan2", "hypot", "xlogy", "special_xlog1py"),
    *("hardshrink", "hardshrink_backward", "softshrink_backward"),
)


def is_rounded(c: Context, x: Operand, position: int) -> bool:
    """Whether a pointwise operator first gives its operand `x` the type of its result."""
    name = c.op.base_name
    if isinstance(x, Tensor) and x.rank:
        return True
    if name in _SCALINGS:
        return position == 0
    if isinstance(x, Tensor) and not x.weak:
        return True
    return name in _ROUNDING_NUMBERS or (name in _SUMS and not c.is_gpu)


def rounded(c: Context, x: Operand) -> Tensor:
    """`x` as the result's type holds it, in the type to compute in. A constant stays one."""
    if isinstance(x, Tensor) and x.rank:
        return x.to(c.dtype).widen()
    wide = c.lift(x)
    if wide.known is None or wide.dtype is c.dtype:
        return wide.to(c.dtype).widen()
    return c.lift(_nearest(wide.known, c.dtype))


def _nearest(number: float, dtype: DType) -> float:
    """The nearest f16 or bf16, by way of f32 as in eager."""
    with np.errstate(over="ignore"):
        single = np.float32(number)
        if dtype is dtypes.F16 or not np.isfinite(single):
            return float(np.float16(single))
    bits = int(single.view(np.uint32))
    tie_to_even = 0x7FFF + (bits >> 16 & 1)
    return float(np.uint32((bits + tie_to_even) & 0xFFFF0000).view(np.float32))
