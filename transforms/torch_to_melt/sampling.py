"""Random operators.

They draw from torch's generator exactly what eager draws, and give each element the number that it
has there. One that cannot is ATen's call. This file has the CPU's way, and `philox` a GPU's.
"""

import math
from typing import Any

import numpy as np

from ...dialects import dtypes, sizes
from ...dialects.dtypes import DType
from ...dialects.sizes import Size
from ..analysis import layout
from . import philox
from .rules import Context, Results, rule, short_rules
from .tensor import Decline, Operand, Tensor, dim, fma, fn, where

_ONE_WORD_RANGE = 1 << 28  # from there on, eager takes two words for an integer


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


def _uniform_on_gpu(c: Context, low: float, high: float) -> Tensor:
    """Eager rounds the ends to the result's type, and turns the upper one into the lower."""
    if not c.dtype.is_float or not all(type(end) in (int, float) for end in (low, high)):
        raise Decline
    first, last = (c.lift(end, c.dtype).widen() for end in (low, high))
    drawn = fma(philox.fraction(philox.words(c)), (last - first).to(c.dtype).widen(), first)
    rounded = drawn.to(c.dtype).widen()
    return where(rounded.eq(last), first, rounded)


@rule("uniform")
def _uniform(c: Context, x: Any, low: float, high: float, generator: Any = None) -> Tensor:
    if generator is not None:
        raise Decline
    if c.is_gpu:
        return _uniform_on_gpu(c, low, high)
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
    # For a float, eager moves the ends to what the type holds.
    if not 0 < count < _ONE_WORD_RANGE or not c.dtype.is_integer:
        raise Decline
    word = philox.words(c) if c.is_gpu else _words(c, 1)[0]
    return fn("fmod", word, count).to(dtypes.I64) + low


@rule("bernoulli.p bernoulli.Tensor")
def _bernoulli(c: Context, x: Tensor, p: Any, generator: Any = None) -> Tensor:
    if generator is not None:
        raise Decline
    if c.is_gpu:
        if type(p) not in (int, float) or not 0 <= p <= 1:
            raise Decline
        return philox.is_below(philox.words(c), p)
    if c.op.name == "aten.bernoulli.p":
        return _mask(c, p)
    if not p.dtype.is_float:
        raise Decline
    each = fn("probability", p.widen())
    return _fraction(c, each.dtype) < each


@rule("rrelu_with_noise")
def _rrelu(c: Context, x: Tensor, noise: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    low, high, training, _ = args
    if training:
        raise Decline
    x = x.widen()
    return where(x > 0, x, x * ((low + high) / 2)), noise


@rule("rrelu_with_noise_backward")
def _rrelu_backward(c: Context, grad: Tensor, x: Tensor, noise: Tensor, *args: Any) -> Tensor:
    low, high, training, _ = args
    grad = c.lift(grad)
    return grad * noise if training else where(x.widen() > 0, grad, grad * ((low + high) / 2))


@rule("native_dropout")
def _dropout(c: Context, x: Tensor, p: float, train: bool | None) -> Results:
    if train is False:
        return x, c.lift(True, dtypes.BOOL).broadcast(x.shape)
    if c.is_gpu:
        return _dropout_on_gpu(c, x, p)
    kept = _mask(c, 1 - p)
    return _dropout_backward(c, x, kept, 0.0 if p == 1 else 1 / (1 - p)), kept


def _dropout_on_gpu(c: Context, x: Tensor, p: float) -> Results:
    if type(p) not in (int, float) or not c.dtype.is_float or c.dtype is dtypes.F64:
        raise Decline
    if p == 1:  # eager draws nothing
        return c.full(0), c.lift(False, dtypes.BOOL).broadcast(x.shape)
    kept = philox.is_below(philox.dropout_words(c, c.op.args[0]), 1 - p)
    return _dropout_backward(c, x, kept, 1 / (1 - p)), kept


@rule("native_dropout_backward")
def _dropout_backward(c: Context, grad: Tensor, kept: Tensor, scale: Operand) -> Tensor:
    factor = c.lift(scale)
    if isinstance(scale, float) and scale:
        # Eager divides by 1 - p as it computes. A CPU's then has a mask of the result's type.
        kind = np.float64 if c.dtype is dtypes.F64 else np.float32
        factor = c.lift(float(1 / kind(1 / scale)), None if c.is_gpu else c.dtype).widen()
    return c.lift(grad) * where(kept, factor, 0)  # a dropped NaN stays one, as in eager


short_rules(
    {
        "rand.default rand_like.default": lambda c, *_: _uniform(c, None, 0, 1),
        "randint.default": lambda c, high, *_: _randint(c, 0, high),
        "randint.low": lambda c, low, high, *_: _randint(c, low, high),
        "randint_like.default": lambda c, like, high, *_: _randint(c, 0, high),
        "randint_like.low_dtype": lambda c, like, low, high, *_: _randint(c, low, high),
        "bernoulli.default": lambda c, p, g=None: _bernoulli(c, p, p, g),
        "rrelu_with_noise_": lambda c, *args: [None, *_rrelu(c, *args)],
    }
)
