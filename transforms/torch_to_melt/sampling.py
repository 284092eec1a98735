"""Random operators.

On the CPU they draw from torch's generator exactly what eager draws, and fill the result in the
order of its memory; one that cannot is ATen's call. On a GPU they compute other numbers than
eager's from a seed, by `melt.random`.
"""

import math
from typing import Any

import numpy as np

from ...dialects import dtypes, sizes
from ...dialects.dtypes import DType
from ...dialects.sizes import Size
from ..analysis import layout
from .rules import Context, Results, rule, short_rules
from .tensor import Decline, Operand, Tensor, clamp, dim, exp, fma, fn, log, where

_ONE_WORD_RANGE = 1 << 28  # from there on, eager takes two words for an integer
_WIDEST_GPU_RANGE = 2**24  # of random integers, whose odds are then even to 1 part in 2^28


def _laid_out(c: Context, drawn: Tensor) -> Tensor:
    """The vector `drawn` as the elements of the result, in the order of its memory."""
    order = layout.order_of(c.b.graph, c.result.strides, c.shape)
    stacked = drawn.reshape(c.shape[axis] for axis in order)
    return stacked.permute([order.index(axis) for axis in range(len(order))])


def _words(c: Context, each: int) -> list[Tensor]:
    count = sizes.product(c.shape)
    words = c.wrap(c.b.draw(count * each))
    return [_laid_out(c, words.view((count,), [dim(0) * each + k])) for k in range(each)]


def _fraction(c: Context, dtype: DType) -> Tensor:
    """In [0, 1): the low 53 bits of two words for f64, and else the low 24 of one."""
    if dtype is not dtypes.F64:
        (word,) = _words(c, 1)
        return (word & (1 << 24) - 1).to(dtypes.I32).to(dtypes.F32) * 2.0**-24
    high, low = _words(c, 2)
    top = (high & (1 << 21) - 1).to(dtypes.I32).to(dtypes.F64)
    return top * 2.0**-21 + low.to(dtypes.F64) * 2.0**-53


def _mask(c: Context, p: Operand) -> Tensor:
    """True with the probability `p`, which is a Python number, though perhaps a changing one."""
    if not isinstance(p, int | float):
        return _fraction(c, dtypes.F64) < fn("probability", c.lift(p, dtypes.F64))
    if not 0 <= p <= 1:
        raise Decline
    count = sizes.product(c.shape)
    bits = c.b.draw(count, threshold=math.ceil(p * 2**53))
    return _laid_out(c, c.wrap(c.b.unpack_bits(bits, count)))


def _from_seed(c: Context, generator: Any = None) -> Tensor:
    """In [0, 1). Whatever needs these is generated only for a GPU."""
    if generator is not None or not c.is_gpu:
        raise Decline
    return c.wrap(c.draw(c.shape, dtypes.F64 if c.dtype is dtypes.F64 else dtypes.F32))


@rule("rand.default rand_like.default")
def _rand(c: Context, *_: Any) -> Tensor:
    if not c.is_gpu:
        return _uniform(c, None, 0, 1)
    drawn = _from_seed(c)
    if c.dtype.bits > 16:
        return drawn
    steps = 2048 if c.dtype is dtypes.F16 else 256  # rounding to the nearest could give 1
    return fn("floor", drawn * steps) * (1 / steps)


@rule("uniform")
def _uniform(c: Context, x: Any, low: float, high: float, generator: Any = None) -> Tensor:
    if generator is not None:
        raise Decline
    if c.is_gpu:
        drawn = fma(_rand(c), high - low, low).to(c.dtype).widen()
        return where(drawn >= c.lift(high, c.dtype).widen(), low, drawn)
    # Whether eager fuses `x * (high - low) + low` depends on its build, unless nothing rounds.
    if not c.dtype.is_float or (low, high) not in ((0, 1), (-1, 1)):
        raise Decline
    drawn = _fraction(c, c.dtype)
    if low:
        drawn = drawn * 2 - 1
    if c.dtype.bits > 16:
        return drawn
    rounded = drawn.to(c.dtype).widen()
    return where(rounded.eq(high), low, rounded)


def _randint(c: Context, low: Size, high: Size) -> Tensor:
    if not isinstance(count := high - low, int):
        raise Decline
    if c.is_gpu and count <= _WIDEST_GPU_RANGE:
        return (c.wrap(c.draw(c.shape, dtypes.F64)) * count).to(dtypes.I64) + low
    # For a float, eager moves the ends to what the type holds.
    if c.is_gpu or not 0 < count < _ONE_WORD_RANGE or not c.dtype.is_integer:
        raise Decline
    (word,) = _words(c, 1)
    return fn("fmod", word, count).to(dtypes.I64) + low


@rule("bernoulli.p bernoulli.Tensor")
def _bernoulli(c: Context, x: Tensor, p: Any, generator: Any = None) -> Tensor:
    if generator is not None:
        raise Decline
    if c.is_gpu:
        drawn = _from_seed(c)
        return drawn < fn("probability", c.lift(p, drawn.dtype))
    if c.op.name == "aten.bernoulli.p":
        return _mask(c, p)
    if not p.dtype.is_float:
        raise Decline
    each = fn("probability", p.widen())
    return _fraction(c, each.dtype) < each


def _normal(c: Context, generator: Any = None) -> Tensor:
    radius = fn("sqrt", log(1 - _from_seed(c, generator)) * -2)  # Box and Muller's transform
    return radius * fn("cos", _from_seed(c) * (2 * math.pi))


def _exponential(c: Context, generator: Any) -> Tensor:
    """Never 0, as in eager: the least uniform number stands for the middle of its interval."""
    drawn = _from_seed(c, generator)
    return -fn("log1p", -clamp(drawn, 2.0 ** (-54 if drawn.dtype.bits == 64 else -25), None))


@rule("rrelu_with_noise")
def _rrelu(c: Context, x: Tensor, noise: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    low, high, training, generator = args
    x = x.widen()
    if not training:
        return where(x > 0, x, x * ((low + high) / 2)), noise
    slope = where(x <= 0, fma(_from_seed(c, generator), high - low, low), 1).to(c.dtype)
    return x * slope, slope


@rule("rrelu_with_noise_backward")
def _rrelu_backward(c: Context, grad: Tensor, x: Tensor, noise: Tensor, *args: Any) -> Tensor:
    low, high, training, _ = args
    grad = c.lift(grad)
    return grad * noise if training else where(x.widen() > 0, grad, grad * ((low + high) / 2))


@rule("native_dropout")
def _dropout(c: Context, x: Tensor, p: float, train: bool | None) -> Results:
    if train is False or (c.is_gpu and p == 0):
        return x, c.lift(True, dtypes.BOOL).broadcast(x.shape)
    if c.is_gpu:
        kept = c.wrap(c.draw(c.shape, dtypes.F32)) >= p
        return _dropout_backward(c, x, kept, 1 / (1 - p) if p < 1 else 0), kept
    kept = _mask(c, 1 - p)
    return _dropout_backward(c, x, kept, 0.0 if p == 1 else 1 / (1 - p)), kept


@rule("native_dropout_backward")
def _dropout_backward(c: Context, grad: Tensor, kept: Tensor, scale: Operand) -> Tensor:
    factor = c.lift(scale)
    if isinstance(scale, float) and scale and not c.is_gpu:
        # Eager multiplies by a mask of the result's type, which it has divided by 1 - p.
        kind = np.float64 if c.dtype is dtypes.F64 else np.float32
        factor = c.lift(float(1 / kind(1 / scale)), c.dtype).widen()
    return c.lift(grad) * where(kept, factor, 0)  # a dropped NaN stays one, as in eager


short_rules(  # `g` is the generator
    {
        "randn.default randn_like.default": lambda c, *_: _normal(c),
        "normal.Tensor_float": lambda c, mean, std, g: fma(_normal(c, g), std, mean),
        "normal_functional": lambda c, like, mean, std, g: fma(_normal(c, g), std, mean),
        "log_normal": lambda c, like, mean, std, g: exp(fma(_normal(c, g), std, mean)),
        "exponential": lambda c, like, rate, g: _exponential(c, g).over(rate),
        "geometric": lambda c, like, p, g: fn("ceil", _exponential(c, g) / -math.log1p(-p)),
        "randint.default": lambda c, high, *_: _randint(c, 0, high),
        "randint.low": lambda c, low, high, *_: _randint(c, low, high),
        "randint_like.default": lambda c, like, high, *_: _randint(c, 0, high),
        "randint_like.low_dtype": lambda c, like, low, high, *_: _randint(c, low, high),
        "bernoulli.default": lambda c, p, g=None: _bernoulli(c, p, p, g),
        "rrelu_with_noise_": lambda c, *args: [None, *_rrelu(c, *args)],
    }
)
