"""Random operators on a GPU, which compute their numbers from a seed by `melt.random`.

Those are not the numbers that eager draws on the CPU, so there `draws.py` takes their place.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ...dialects import dtypes
from ...dialects.sizes import Size
from .rules import Context, Results, Rule, rule
from .tensor import Decline, Operand, Tensor, clamp, exp, fma, fn, log, where

_R = TypeVar("_R", bound=Rule)

GPU_ONLY: list[Rule] = []  # any other rule for a random operator serves every target
_WIDEST_RANGE = 2**24  # of random integers, whose odds are then even to 1 part in 2^28


def _rule(names: str) -> Callable[[_R], _R]:
    def register(function: _R) -> _R:
        GPU_ONLY.append(function)
        return rule(names)(function)

    return register


def _draw(c: Context, generator: Any = None) -> Tensor:
    if generator is not None:
        raise Decline
    return c.wrap(c.draw(c.shape, dtypes.F64 if c.dtype is dtypes.F64 else dtypes.F32))


@_rule("rand.default rand_like.default")
def _rand(c: Context, *_: Any) -> Tensor:
    drawn = _draw(c)
    if c.dtype.bits > 16:
        return drawn
    steps = 2048 if c.dtype is dtypes.F16 else 256  # rounding to the nearest could give 1
    return fn("floor", drawn * steps) * (1 / steps)


@_rule("uniform")
def _uniform(c: Context, x: Tensor, low: float, high: float, generator: Any) -> Tensor:
    if generator is not None:
        raise Decline
    drawn = fma(_rand(c), high - low, low).to(c.dtype).widen()
    return where(drawn >= c.lift(high, c.dtype).widen(), low, drawn)


def _randn(c: Context, generator: Any = None) -> Tensor:
    radius = fn("sqrt", log(1 - _draw(c, generator)) * -2)  # Box and Muller's transform
    return radius * fn("cos", _draw(c) * (2 * math.pi))


_rule("randn.default randn_like.default")(lambda c, *_: _randn(c))


def _register_distribution(names: str, sample: Callable[..., Tensor]) -> None:
    """For operators whose arguments are a tensor to imitate, parameters and a generator."""

    @_rule(names)
    def apply(c: Context, like: Tensor, *args: Any) -> Tensor:
        if args[-1] is not None:
            raise Decline
        return sample(c, *args[:-1])


def _exponential(c: Context) -> Tensor:
    """Never 0, as in eager: the least uniform number stands for the middle of its interval."""
    drawn = _draw(c)
    return -fn("log1p", -clamp(drawn, 2.0 ** (-54 if drawn.dtype.bits == 64 else -25), None))


def _geometric(c: Context, p: float) -> Tensor:
    return fn("ceil", _exponential(c) / -math.log1p(-p))


_register_distribution("normal_functional", lambda c, mean, std: fma(_randn(c), std, mean))
_register_distribution("log_normal", lambda c, mean, std: exp(fma(_randn(c), std, mean)))
_register_distribution("exponential", lambda c, rate: _exponential(c).over(rate))
_register_distribution("geometric", _geometric)


_rule("normal.Tensor_float")(lambda c, mean, std, generator: fma(_randn(c, generator), std, mean))


def _randint(c: Context, low: Size, high: Size) -> Tensor:
    if not isinstance(count := high - low, int) or count > _WIDEST_RANGE:
        raise Decline
    return (c.wrap(c.draw(c.shape, dtypes.F64)) * count).to(dtypes.I64) + low


_rule("randint.default")(lambda c, high, *_: _randint(c, 0, high))
_rule("randint.low")(lambda c, low, high, *_: _randint(c, low, high))
_rule("randint_like.default")(lambda c, like, high, *_: _randint(c, 0, high))
_rule("randint_like.low_dtype")(lambda c, like, low, high, *_: _randint(c, low, high))


@_rule("bernoulli.p bernoulli.Tensor")
def _bernoulli(c: Context, x: Tensor, p: Operand, generator: Any = None) -> Tensor:
    drawn = _draw(c, generator)
    return drawn < fn("probability", c.lift(p, drawn.dtype))


_rule("bernoulli.default")(lambda c, p, generator=None: _bernoulli(c, p, p, generator))


@_rule("rrelu_with_noise")
def _rrelu(c: Context, x: Tensor, noise: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    low, high, training, generator = args
    x = x.widen()
    if not training:
        return where(x > 0, x, x * ((low + high) / 2)), noise
    slope = where(x <= 0, fma(_draw(c, generator), high - low, low), 1).to(c.dtype)
    return x * slope, slope


_rule("rrelu_with_noise_")(lambda c, *args: [None, *_rrelu(c, *args)])


@rule("rrelu_with_noise_backward")
def _rrelu_backward(c: Context, grad: Tensor, x: Tensor, noise: Tensor, *args: Any) -> Tensor:
    low, high, training, _ = args
    grad = c.lift(grad)
    return grad * noise if training else where(x.widen() > 0, grad, grad * ((low + high) / 2))


@_rule("native_dropout")
def _dropout(c: Context, x: Tensor, p: float, train: bool | None) -> Results:
    if train is False or p == 0:
        return x, c.lift(True, dtypes.BOOL).broadcast(x.shape)
    kept = c.wrap(c.draw(c.shape, dtypes.F32)) >= p
    return dropout_backward(c, x, kept, 1 / (1 - p) if p < 1 else 0), kept


@rule("native_dropout_backward")
def dropout_backward(c: Context, grad: Tensor, kept: Tensor, scale: Operand) -> Tensor:
    factor = c.lift(scale)
    if isinstance(scale, float) and scale and not c.b.graph.target.is_gpu:
        # Eager multiplies by a mask of the result's type, which it has divided by 1 - p.
        kind = np.float64 if c.dtype is dtypes.F64 else np.float32
        factor = c.lift(float(1 / kind(1 / scale)), c.dtype).widen()
    return c.lift(grad) * where(kept, factor, 0)  # a dropped NaN stays one, as in eager
