"""Activation functions. A backward is written to share what it can with its forward."""

import math

from .. import scalars
from ..pointwise import formulas
from ..rules import Context, rule
from ..tensor import NAN, Operand, Tensor, clamp, exp, fma, fn, log, where

_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715 * _TANH_SCALE


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":  # (1 + tanh(z)) / 2 = sigmoid(2z)
        return fn("sigmoid", x * fma(x * x, _TANH_CUBIC, _TANH_SCALE))
    return fma(fn("erf", x * math.sqrt(0.5)), 0.5, 0.5)


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * fma(x * x, 3 * _TANH_CUBIC, _TANH_SCALE)
        return grad * fma(x, slope, gate)
    return grad * fma(x * (1 / math.sqrt(2 * math.pi)), exp(x * x * -0.5), gate)


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = fn("sigmoid", x)
    return grad * fma(x * gate, 1 - gate, gate)


def _mish_gate(x: Tensor) -> Tensor:
    return fn("tanh", fn("log1p", exp(x)))


def _mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = _mish_gate(x)
    return grad * fma(x * fn("sigmoid", x), 1 - gate * gate, gate)


def _elu_backward(
    grad: Tensor, alpha: Tensor, scale: Tensor, input_scale: Tensor, is_result: Tensor, x: Tensor
) -> Tensor:
    low = x + alpha * scale if is_result.known else exp(x * input_scale) * (alpha * scale)
    return grad * where(x <= 0, low * input_scale, scale)


def _logit_bounds(c: Context, eps: Operand | None) -> tuple[Tensor, Tensor] | None:
    """On the CPU both have the result's type, so in bf16 the upper one is mostly 1."""
    if eps is None or (isinstance(eps, int | float) and eps < 0):
        return None
    if c.is_gpu:
        return c.lift(eps), 1 - c.lift(eps)
    low = scalars.rounded(c, eps)
    return low, scalars.rounded(c, 1 - low)


@rule("logit")
def _logit(c: Context, x: Tensor, eps: Operand | None = None) -> Tensor:
    x = c.lift(x)
    if bounds := _logit_bounds(c, eps):
        low, high = bounds
        x = where(x < low, low, where(x > high, high, x))
    return log(x / (1 - x))


@rule("logit_backward")
def _logit_backward(c: Context, grad: Tensor, x: Tensor, eps: Operand | None = None) -> Tensor:
    x = c.lift(x)
    slope, bounds = c.lift(grad) / (x * (1 - x)), _logit_bounds(c, eps)
    low, high = bounds or (0, 1)
    return where((x < low) | (x > high), 0 if bounds else NAN, slope)


formulas(
    {
        "relu": lambda x: where(x <= 0, 0, x),
        "threshold": lambda x, limit, value: where(x <= limit, value, x),
        "threshold_backward": lambda grad, x, limit: where(x <= limit, 0, grad),
        "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
        "leaky_relu_backward": lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
        "gelu": lambda x, approximate="none": x * _gelu_gate(x, approximate),
        "gelu_backward": _gelu_backward,
        "silu": lambda x: x * fn("sigmoid", x),
        "silu_backward": _silu_backward,
        "mish": lambda x: x * _mish_gate(x),
        "mish_backward": _mish_backward,
        "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
        "tanh_backward": lambda grad, y: grad * fma(-y, y, 1),
        "elu": lambda x, alpha, scale, input_scale: where(
            x > 0, x * scale, fn("expm1", x * input_scale) * (alpha * scale)
        ),
        "elu_backward": _elu_backward,
        "celu": lambda x, alpha: where(x > 0, x, fn("expm1", x.over(alpha)) * alpha),
        "softplus": lambda x, beta, limit: where(
            x * beta > limit, x, fn("log1p", exp(x * beta)).over(beta)
        ),
        "softplus_backward": lambda grad, x, beta, limit: where(
            x * beta > limit, grad, grad * fn("sigmoid", x * beta)
        ),
        "hardtanh": clamp,
        "hardtanh_backward": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
        "hardsigmoid": lambda x: clamp(x + 3, 0, 6).over(6),
        "hardsigmoid_backward": lambda grad, x: where(abs(x) < 3, grad.over(6), 0),
        "hardswish": lambda x: x * clamp(x + 3, 0, 6).over(6),
        "hardswish_backward": lambda grad, x: where(
            x <= -3, 0, where(x < 3, grad * fma(x, 1 / 3, 0.5), grad)
        ),
        "hardshrink": lambda x, limit: where(abs(x) <= limit, 0, x),
        "softshrink": lambda x, limit: where(abs(x) <= limit, 0, x - fn("copysign", limit, x)),
        "hardshrink_backward softshrink_backward": lambda grad, x, limit: where(
            abs(x) <= limit, 0, grad
        ),
    }
)
