"""Constant arguments that tracing lets pass and eager rejects.

Such an operator stays a call, so that ATen raises its own error when the program gets there.
"""

import math
from collections.abc import Callable
from typing import Any

from ...dialects import dtypes
from ...dialects.dtypes import DType
from ...dialects.torch_graph import Op


def _overflow(dtype: DType, *numbers: Any) -> bool:
    """As -1e9 does an f16. An unsigned type takes -1 for its largest value."""
    lowest = -dtype.largest - (dtype.kind == "signed")
    finite = (x for x in numbers if type(x) in (int, float) and math.isfinite(x))
    return dtype is not dtypes.BOOL and any(not lowest <= x <= dtype.largest for x in finite)


def _is_below(a: Any, b: Any) -> bool:
    return type(a) in (int, float) and type(b) in (int, float) and a < b


def _bad_range(dtype: DType, *args: Any) -> bool:
    *low, high = [x for x in args if type(x) is int] or [1]
    return _overflow(dtype, *low, high - 1)


# Each takes the type of the result, and then the operator's arguments.
_ROWS: dict[str, Callable[..., bool]] = {
    "fill full full_like new_full masked_fill index_fill scatter constant_pad_nd": _overflow,
    "clamp clamp_min clamp_max hardtanh threshold": _overflow,
    "add sub": lambda dtype, x, y, *alpha: _overflow(dtype, *alpha),
    "randint randint_like": _bad_range,
    "uniform": lambda dtype, x, low, high, *_: _is_below(high, low),
    "native_dropout": lambda dtype, x, p, *_: _is_below(p, 0) or _is_below(1, p),
    "smooth_l1_loss": lambda dtype, x, y, reduction, beta, *_: _is_below(beta, 0),
    "celu": lambda dtype, x, alpha, *_: alpha == 0,
    "max min": lambda dtype, x, *rest: not rest and 0 in x.shape,
}
_TESTS = {name: test for names, test in _ROWS.items() for name in names.split()}


def is_rejected(op: Op) -> bool:
    test, result = _TESTS.get(op.base_name), next(filter(None, op.results), None)
    return bool(test and result and test(result.dtype, *op.args))
