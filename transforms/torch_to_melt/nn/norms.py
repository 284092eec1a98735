"""Normalisation layers. Factors are computed once for each row or channel, then broadcast."""

from collections.abc import Sequence
from typing import Any

from ....dialects import ops
from ....dialects.sizes import Shape, Size
from ..reductions import moments
from ..rules import Context, Results, rule
from ..tensor import Decline, Tensor, fma, fn


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    if scale is None:
        return x if shift is None else x + shift
    return x * scale if shift is None else fma(x, scale, shift)


def _statistics(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the reciprocal of the deviation, and the sum of squares behind it."""
    mean, squares = moments(x, axes)
    return mean, fn("rsqrt", squares.over(x.count(axes)) + eps), squares


def _saved(x: Tensor, statistic: Tensor, axes: Sequence[int]) -> Tensor:
    """A statistic that the forward returned, as it was before being rounded and reshaped."""
    value = statistic.value
    while value.node and value.node.role == "view" and _only_reshapes(statistic, value):
        value = value.node.inputs[0]
    if value.under(ops.Cast).dtype is x.dtype:
        value = value.under(ops.Cast)
    return x.wrap(value).reshape(x.resized(dict.fromkeys(axes, 1))).to(x.dtype)


def _only_reshapes(x: Tensor, value: Any) -> bool:
    source = value.node.inputs[0]
    return source.numel == value.numel and x.b.reshape(source, value.shape) is value


def _last(x: Tensor, shape: Shape) -> tuple[range, range]:
    return range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)


@rule("native_layer_norm")
def _layer_norm(
    c: Context, x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Results:
    if 0 in shape:
        raise Decline
    x = c.lift(x)
    mean, rstd, _ = _statistics(x, _last(x, shape)[1], eps)
    return _affine((x - mean) * rstd, weight, bias), mean, rstd


@rule("_fused_rms_norm")
def _rms_norm(
    c: Context, x: Tensor, shape: Shape, weight: Tensor | None, eps: float | None
) -> Results:
    x, columns = c.lift(x), _last(x, shape)[1]
    eps = (2.0**-52 if x.dtype.bits == 64 else 2.0**-23) if eps is None else eps
    rstd = fn("rsqrt", (x * x).sum(columns).over(x.count(columns)) + eps)
    return _affine(x * rstd, weight, None), rstd


@rule("native_layer_norm_backward")
def _layer_norm_backward(c: Context, grad: Tensor, x: Tensor, shape: Shape, *args: Any) -> Results:
    """Without a mean it serves the RMS norm, which has no bias either."""
    mean, rstd, weight, *_ = args
    grad, x = grad.widen(), x.widen()
    rows, columns = _last(x, shape)
    mean, rstd = None if mean is None else _saved(x, mean, columns), _saved(x, rstd, columns)
    unit = (x if mean is None else x - mean) * rstd
    scaled, count = _affine(grad, weight, None), x.count(columns)
    along = -(scaled * unit).sum(columns).over(count)
    if mean is None:
        return fma(unit, along, scaled) * rstd, (grad * unit).sum(rows)
    dx = fma(unit, along, scaled - scaled.sum(columns).over(count)) * rstd
    return dx, (grad * unit).sum(rows), grad.sum(rows)


def _channels(x: Tensor, shape: Shape, *parameters: Tensor | None) -> list[Any]:
    return [None if p is None else p.to(x.dtype).reshape(shape) for p in parameters]


def _batch_axes(x: Tensor) -> tuple[list[int], Shape]:
    if 0 in x.shape:
        raise Decline
    axes = [axis for axis in range(x.rank) if axis != 1]
    return axes, x.resized(dict.fromkeys(axes, 1))


@rule("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional")
def _batch_norm(c: Context, x: Tensor, *args: Any) -> list[Tensor]:
    """The result, the mean and reciprocal deviation behind it, and the running statistics."""
    *parameters, training, momentum, eps = args
    x = x.widen()
    axes, shape = _batch_axes(x)
    weight, bias, *running = _channels(x, shape, *parameters)
    if training:
        mean, rstd, squares = _statistics(x, axes, eps)
        result = _affine(x - mean, _affine(rstd, weight, None), bias)
        seen = zip(running, (mean, squares / (x.count(axes) - 1)), strict=False)
        running = [fma(new, momentum, old * (1 - momentum)) for old, new in seen if old is not None]
    else:
        mean, rstd = running[0], fn("rsqrt", running[1] + eps)
        scale = _affine(rstd, weight, None)
        result = fma(x, scale, _affine(-mean, scale, bias))
    return [result, mean, rstd, *running][: len(c.op.results)]


@rule("_batch_norm_with_update")
def _batch_norm_with_update(c: Context, x: Tensor, *args: Any) -> Results:
    result, mean, rstd, *running = _batch_norm(c, x, *args[:4], True, *args[4:])
    return [result, mean, rstd, None, *running]


@rule("native_batch_norm_backward")
def _batch_norm_backward(c: Context, grad: Tensor, x: Tensor, *args: Any) -> Results:
    weight, running_mean, running_var, mean, rstd, training, eps, _ = args
    grad, x = grad.widen(), x.widen()
    axes, shape = _batch_axes(x)
    if training:
        mean, rstd = _saved(x, mean, axes), _saved(x, rstd, axes)
    else:
        mean, variance = _channels(x, shape, running_mean, running_var)
        rstd = fn("rsqrt", variance + eps)
    scale, count = _affine(rstd, _channels(x, shape, weight)[0], None), x.count(axes)
    total, along = grad.sum(axes), (grad * (x - mean)).sum(axes)
    dx = grad * scale
    if training:
        slope = -(along * rstd * rstd * scale).over(count)
        dx = fma(grad, scale, fma(x - mean, slope, -(total * scale).over(count)))
    return dx, along * rstd, total


def _grouped(x: Tensor, batch: Size, channels: Size, pixels: Size, groups: int) -> Tensor:
    if 0 in x.shape[1:]:
        raise Decline
    return x.widen().reshape((batch, groups, channels // groups, pixels))


@rule("native_group_norm")
def _group_norm(c: Context, x: Tensor, weight: Any, bias: Any, *args: Any) -> Results:
    x = _grouped(x, *args[:4])
    weight, bias = _channels(x, (*x.shape[1:3], 1), weight, bias)
    mean, rstd, _ = _statistics(x, [2, 3], args[4])
    return _affine(x - mean, _affine(rstd, weight, None), bias), mean, rstd


@rule("native_group_norm_backward")
def _group_norm_backward(
    c: Context, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *args: Any
) -> Results:
    grad, x = _grouped(grad, *args[:4]), _grouped(x, *args[:4])
    mean, rstd = _saved(x, mean, [2, 3]), _saved(x, rstd, [2, 3])
    (weight,) = _channels(x, (*x.shape[1:3], 1), weight)
    scale, count = _affine(rstd, weight, None), x.count([2, 3])
    # All four sums are of whole groups or of all samples, so one kernel can form them and `dx`.
    along = grad * (x - mean)
    slope = -((along * scale).sum([2, 3]) * rstd * rstd).over(count)
    dx = fma(grad, scale, fma(x - mean, slope, -(grad * scale).sum([2, 3]).over(count)))
    return dx, (along * rstd).sum([0, 3]), grad.sum([0, 3])


rule("_fused_rms_norm_backward")(
    lambda c, grad, x, shape, *args: _layer_norm_backward(c, grad, x, shape, None, *args)
)
rule("_native_batch_norm_legit_no_training")(
    lambda c, x, *args: _batch_norm(c, x, *args[:4], False, *args[4:])
)


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(
    c: Context, grad: Tensor, direction: Tensor, gain: Tensor, norm: Tensor, axis: int
) -> Sequence[Tensor]:
    grad, direction, axis = grad.widen(), direction.widen(), direction.axis(axis)
    along = (grad * direction).sum([other for other in range(grad.rank) if other != axis])
    gain, norm = (x.widen().reshape(along.shape) for x in (gain, norm))
    return (grad - direction * (along / (norm * norm))) * (gain / norm), along / norm
