"""Reductions, statistics and softmax."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from ...dialects import dtypes, ops, sizes
from ...dialects.machines import Machine
from .pointwise import power
from .rules import Context, Results, rule, short_rules
from .tensor import INF, NAN, Decline, Operand, Tensor, dim, exp, fma, fn, log, positions, where

Axes = int | Sequence[int] | None
_KINDS = {"mean": "sum", "prims.sum": "sum", "amax": "max", "amin": "min"}  # where names differ
_NEUTRAL = {"sum": 0, "prod": 1}
_SEQUENTIAL_PRODUCT = 15  # factors; eager spreads more over the lanes of its vectors


def _factors(x: Tensor, axis: int, limit: int) -> list[Tensor]:
    """The elements along an axis, for a product of floats that is formed in eager's order.

    In another order a partial product may overflow where eager's is 0 already, and give NaN.
    """
    length = x.shape[axis]
    if not isinstance(length, int) or length > limit:
        raise Decline
    return [x.slice(axis, k, 1) for k in range(length)]


def _product(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = [axis for axis in axes if x.shape[axis] != 1]
    if len(axes) > 1:
        raise Decline
    return functools.reduce(operator.mul, _factors(x, axes[0], _SEQUENTIAL_PRODUCT)) if axes else x


@rule("sum.dim_IntList prims.sum prod.dim_int mean.dim amax amin max.default min.default")
def _reduction(c: Context, x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    x, axes, name = x.to(c.dtype).widen(), x.axes(axes), c.op.base_name
    if name == "prod" and x.dtype.is_float and 0 not in x.shape:
        return _product(x, axes)
    total = x.reduce(_KINDS.get(name, name), axes)
    return total / x.count(axes) if name == "mean" else total


@rule("nansum")
def _nansum(c: Context, x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    x = x.widen()
    return where(x.ne(x), 0, x).to(c.dtype).widen().sum(x.axes(axes))


@rule("any all")
def _truth(c: Context, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    kind = "max" if c.op.base_name == "any" else "min"
    return x.to(dtypes.BOOL).reduce(kind, [] if axes == () else x.axes(axes))


def extreme(x: Tensor, kind: str, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The extreme of each row, and the position of its first NaN or else first occurrence."""
    best = x.reduce(kind, axes)
    found = x.eq(best) | x.ne(x) if x.dtype.is_float else x.eq(best)
    position = positions(x.b, dim(axes[0]) if axes else 0, x.shape)
    return best, where(found, position, x.count(axes)).reduce("min", axes)


@rule("max.dim min.dim")
def _extreme(c: Context, x: Tensor, axis: int, keepdim: bool = False) -> Sequence[Tensor]:
    return extreme(x.widen(), c.op.base_name[-3:], x.axes(axis))


@rule("argmax argmin")
def _position(c: Context, x: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
    return _extreme(c, x.reshape([x.value.numel]) if axis is None else x, axis or 0)[1]


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the sum of squared deviations from it."""
    if 0 in x.shape:
        undefined = x.sum(axes) + NAN
        return undefined, undefined
    if x.count(axes) == 1:
        return x, x - x
    mean, squares, _ = x.b.reduce("welford", x.value, axes)
    return x.wrap(mean), x.wrap(squares)


@rule("var.correction std.correction var_mean.correction std_mean.correction prims.var")
def _variance(c: Context, x: Tensor, axes: Axes = None, correction: Any = None, *_: Any) -> Results:
    x, axes = c.lift(x), x.axes(axes)
    mean, squares = moments(x, axes)
    count, correction = x.count(axes), 1 if correction is None else correction
    if isinstance(count, int) and isinstance(correction, int | float):
        spread = squares / max(count - correction, 0)
    else:
        spread = squares / fn("maximum", c.lift(count) - correction, 0)
    spread = fn("sqrt", spread) if c.op.base_name.startswith("std") else spread
    return [spread, mean][: len(c.op.results)]


@rule("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def _norm(c: Context, x: Tensor, order: Operand | None = 2, axes: Axes = None, *_: Any) -> Tensor:
    x, axes, order = c.lift(x), x.axes(axes), 2 if order is None else order
    if not isinstance(order, int | float):
        raise Decline
    if order == 0:
        return x.ne(0).to(x.dtype).sum(axes)
    if abs(order) == INF or x.count(axes) == 1:
        return abs(x).reduce("max" if order > 0 else "min", axes)
    return power(power(x if order == 2 else abs(x), order).sum(axes), 1 / order)


@rule("renorm")
def _renorm(c: Context, x: Tensor, order: Operand, axis: int, limit: Operand) -> Tensor:
    others = [other for other in range(x.rank) if other != x.axis(axis)]
    norm = _norm(c, x, order, others)
    return c.lift(x) * where(norm > limit, limit / (norm + 1e-7), 1)


def _masked_scan(x: Tensor, kind: str, axis: int) -> Tensor:
    """Each element reduces, along a new last axis, those that do not come after it."""
    shape = (*x.shape, x.shape[axis])
    spread = x.view(shape, x.index({axis: dim(x.rank)}))
    is_earlier = positions(x.b, dim(axis) - dim(x.rank), shape) >= 0
    return where(is_earlier, spread, _NEUTRAL[kind]).reduce(kind, [x.rank]).reshape(x.shape)


def _blocked_scan(x: Tensor, kind: str, axis: int, machine: Machine, levels: int = 2) -> Tensor:
    """Scan within blocks, scan the blocks' totals, and combine the two."""
    length, work, width = x.shape[axis], x.value.numel * x.shape[axis], machine.scan_block
    is_short = isinstance(length, int) and length <= width
    if is_short or not levels or (isinstance(work, int) and work <= machine.largest_square):
        return _masked_scan(x, kind, axis)
    outer, neutral = x.resized({axis: sizes.ceildiv(length, width)}), _NEUTRAL[kind]
    blocks = x.pad((*outer, width), x.index({axis: dim(axis) * width + dim(x.rank)}), neutral)
    within = _masked_scan(blocks, kind, x.rank)
    lasts = within.view(outer, (*x.index({}), width - 1))
    totals = _blocked_scan(lasts, kind, axis, machine, levels - 1)
    block = dim(axis) // width
    before = totals.pad(x.shape, x.index({axis: block - 1}), neutral)
    own = within.view(x.shape, (*x.index({axis: block}), dim(axis) % width))
    return before * own if kind == "prod" else before + own


def _running(c: Context, x: Tensor, kind: str, axis: int) -> Tensor:
    """scan(flip(x)) = flip(scan(x) from the end), so the flips around a gradient's scan cancel."""
    flip, view = x.index({axis: x.shape[axis] - 1 - dim(axis)}), x.value.made_by(ops.View)
    plain = x.view(x.shape, flip)
    is_flipped = view is not None and not plain.value.made_by(ops.View)
    operand = (plain if is_flipped else x).to(c.dtype).widen()
    result = c.wrap(c.b.scan(kind, operand.value, axis, reverse=is_flipped)).to(c.dtype)
    return result.view(x.shape, flip) if is_flipped else result


@rule("cumsum cumprod")
def _scan(c: Context, x: Tensor, axis: int, dtype: Any = None) -> Tensor:
    if not x.rank or 0 in x.shape:
        return x
    kind, axis = c.op.base_name.removeprefix("cum"), x.axis(axis)
    if not c.is_gpu and c.dtype is not dtypes.BOOL:
        return _running(c, x, kind, axis)
    x = x.to(c.dtype).widen()
    if kind == "prod" and x.dtype.is_float:
        position = positions(c.b, dim(axis), x.shape)
        factors = enumerate(_factors(x, axis, c.machine.short_scan))
        return functools.reduce(operator.mul, (where(position >= k, y, 1) for k, y in factors))
    length = x.shape[axis]
    is_short = isinstance(length, int) and length <= c.machine.short_scan
    if not is_short and c.b.graph.estimate(x.value.numel) > c.machine.largest_scan:
        raise Decline
    return _blocked_scan(x, kind, axis, c.machine)


def exponentials(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The maximum, and the sum of exp(x - maximum)."""
    if 0 in x.shape or x.count(axes) == 1:
        peak = x.reduce("max", axes)
        return peak, exp(x - peak).sum(axes)
    peak_value, total = x.b.reduce("softmax", x.value, axes)
    return x.wrap(peak_value), x.wrap(total)


@rule("_softmax softmax.int _safe_softmax _log_softmax log_softmax.int")
def _softmax(c: Context, x: Tensor, axis: int, *_: Any) -> Tensor:
    x = x.to(c.dtype).widen()
    peak, total = exponentials(x, x.axes(axis))
    if "log" in c.op.base_name:
        return x - peak - log(total)
    result = exp(x - peak).over(total)
    return where(peak.eq(-INF), 0, result) if c.op.base_name == "_safe_softmax" else result


@rule("logsumexp")
def _logsumexp(c: Context, x: Tensor, axes: Axes, keepdim: bool = False) -> Tensor:
    peak, total = exponentials(c.lift(x), x.axes(axes))
    return where(abs(peak).eq(INF), peak, peak + log(total))


@rule("_softmax_backward_data")
def _softmax_backward(c: Context, grad: Tensor, y: Tensor, axis: int, *_: Any) -> Tensor:
    grad, y = c.lift(grad), c.lift(y)
    return y * (grad - (grad * y).sum(y.axes(axis)))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(c: Context, grad: Tensor, y: Tensor, axis: int, *_: Any) -> Tensor:
    total = _known_sum(c, grad, y.axis(axis))
    grad = c.lift(grad)
    total = grad.sum(y.axes(axis)) if total is None else c.lift(total)
    return fma(exp(c.lift(y)), -total, grad)


def _known_sum(c: Context, grad: Tensor, axis: int) -> Tensor | None:
    """The sum along `axis` of a gradient that `nll_loss_backward` made: its one element."""
    value = grad.value if ("one-hot", grad.value) in c.facts else grad.value.under(ops.Reshape)
    if ("one-hot", value) not in c.facts:
        return None
    classes, total = c.facts["one-hot", value]
    before = sizes.product(value.shape[:classes]), value.shape[classes]
    if before != (sizes.product(grad.shape[:axis]), grad.shape[axis]):
        return None
    found: Tensor = total.reshape(grad.resized({axis: 1}))
    return found


short_rules(
    {
        "sum.default prod.default mean.default": lambda c, x, *_: _reduction(c, x),
        "aminmax": lambda c, x, axis=None, *_: [
            x.widen().reduce(kind, x.axes(axis)) for kind in ("min", "max")
        ],
        "var.dim std.dim var_mean.dim std_mean.dim": lambda c, x, axes, unbiased, *_: _variance(
            c, x, axes, int(unbiased)
        ),
        "norm.Scalar norm.ScalarOpt_dtype": lambda c, x, order=2, *_: _norm(c, x, order),
    }
)
