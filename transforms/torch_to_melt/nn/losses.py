"""Losses and their gradients."""

from typing import Any

from ....dialects import dtypes, sizes
from ..pointwise import Formula, sign
from ..rules import Context, Results, rule
from ..tensor import Tensor, clamp, dim, fn, log, positions, where

_NONE, _MEAN = 0, 1


def _labels(
    c: Context, x: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[int, Tensor, Tensor, Tensor]:
    """The class axis and, with size 1 along it, which targets count, their classes and weights."""
    axis = int(x.rank > 1)
    target = target.to(dtypes.I64).reshape(x.resized({axis: 1}))
    counts = target.ne(ignored)
    classes = where(counts, target, 0)
    if weight is None:
        return axis, counts, classes, c.lift(1)
    flat = weight.reshape([x.shape[axis]])
    found = c.b.gather(flat.value, [classes.value], [sizes.symbol("i0")])
    return axis, counts, classes, c.lift(c.wrap(found))


@rule("nll_loss_forward nll_loss2d_forward")
def _nll(
    c: Context, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Results:
    axis, counts, classes, weights = _labels(c, x, target, weight, ignored)
    picked = c.wrap(c.b.gather(x.value, [classes.value], x.index({axis: sizes.symbol("i0")})))
    losses, every = where(counts, -c.lift(picked) * weights, 0), range(x.rank)
    if reduction == _NONE and x.rank > 1:
        return losses, c.lift(0)
    total = where(counts, weights, 0).sum(every)
    return losses.sum(every) / total if reduction == _MEAN else losses.sum(every), total


@rule("nll_loss_backward nll_loss2d_backward")
def _nll_backward(c: Context, grad: Tensor, x: Tensor, target: Tensor, *args: Any) -> Tensor:
    weight, reduction, ignored, total = args
    axis, counts, classes, weights = _labels(c, x, target, weight, ignored)
    grad = c.lift(grad).reshape(classes.shape if grad.value.numel != 1 else ())
    grad = grad / c.lift(total) if reduction == _MEAN else grad
    each = where(counts, -grad * weights, 0).to(c.dtype)
    position = positions(c.b, dim(axis), x.shape)
    result = where(position.eq(classes.to(position.dtype)), each.widen(), 0).to(c.dtype)
    c.facts["one-hot", result.value] = axis, each
    return result


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    total = losses.sum(range(losses.rank))
    return total / losses.value.numel if reduction == _MEAN else total


@rule("binary_cross_entropy")
def _binary_cross_entropy(
    c: Context, x: Tensor, y: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    """Torch's decomposition would not raise for what is no probability, such as a logit."""
    x, y = fn("probability", c.lift(x)), fn("probability", c.lift(y).reshape(x.shape))
    losses = (y - 1) * clamp(fn("log1p", -x), -100, None) - y * clamp(log(x), -100, None)
    return _reduced(losses if weight is None else losses * c.lift(weight), reduction)


def _huber(error: Tensor, delta: float = 1.0) -> Tensor:
    return where(abs(error) < delta, error * error * 0.5, (abs(error) - 0.5 * delta) * delta)


# For each loss, its value and its slope as formulas of the error and of its own parameters.
_DISTANCES: dict[str, tuple[Formula, Formula]] = {
    "mse_loss": (lambda error: error * error, lambda error: error * 2),
    "huber_loss": (_huber, lambda error, delta: clamp(error, -delta, delta)),
    "smooth_l1_loss": (
        lambda error, beta=1.0: _huber(error, beta).over(beta) if beta else abs(error),
        lambda error, beta: clamp(error.over(beta), -1, 1) if beta else sign(error),
    ),
}


@rule(" ".join(_DISTANCES))
def _distance(c: Context, x: Tensor, y: Tensor, reduction: int = _MEAN, *args: Any) -> Tensor:
    loss, _ = _DISTANCES[c.op.base_name]
    return _reduced(loss(c.lift(x) - c.lift(y), *args), reduction)


@rule(" ".join(f"{name}_backward" for name in _DISTANCES))
def _slope(c: Context, grad: Tensor, x: Tensor, y: Tensor, reduction: int, *args: Any) -> Tensor:
    _, slope = _DISTANCES[c.op.base_name.removesuffix("_backward")]
    count = x.value.numel if reduction == _MEAN else 1
    return slope(c.lift(x) - c.lift(y), *args) * c.lift(grad).over(count)
