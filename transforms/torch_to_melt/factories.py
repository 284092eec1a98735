"""Tensors made from nothing: constants and ranges."""

from typing import Any

from ...dialects import dtypes
from ...dialects.sizes import Expr
from .rules import Context, rule, short_rules
from .tensor import NAN, Decline, Operand, Tensor, dim, fma


@rule("empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
def _empty(c: Context, *_: Any) -> Tensor:
    """Eager defines its elements only if it is asked for deterministic algorithms."""
    if not c.b.graph.deterministic:
        return c.full(0)
    return c.full(NAN if c.dtype.is_float else c.dtype.highest)


@rule("arange.start_step")
def _arange(c: Context, start: Operand, end: Any, step: Operand, *_: Any) -> Tensor:
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return c.wrap(c.b.iota(dim(0) * step + start, c.shape))
    if not c.dtype.is_float:
        raise Decline
    return fma(c.wrap(c.b.iota(dim(0), c.shape)).to(dtypes.F64), step, start)


short_rules(
    {
        "zeros zeros_like new_zeros zero _efficientzerotensor": lambda c, *_: c.full(0),
        "ones ones_like new_ones": lambda c, *_: c.full(1),
        "scalar_tensor": lambda c, value, *_: c.full(value),
        "full full_like fill": lambda c, like, value, *_: c.full(value),
        "new_full": lambda c, like, shape, value, *_: c.full(value),
        "arange.default": lambda c, end, *_: _arange(c, 0, end, 1),
        "arange.start": lambda c, start, end, *_: _arange(c, start, end, 1),
        "prims.iota": lambda c, length, start, step, *_: _arange(c, start, None, step),
    }
)
