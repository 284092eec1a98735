"""Random operators on the CPU, which draw from torch's generator exactly what eager draws.

Eager fills a result in the order of its memory. Any operator without a row here is ATen's call.
"""

import math
from collections.abc import Callable
from typing import Any

from ...dialects import dtypes, sizes
from ...dialects.dtypes import DType
from ...dialects.sizes import Size
from ..analysis import layout
from . import rules
from .philox import dropout_backward
from .rules import Context, Results, Rule
from .tensor import Decline, Operand, Tensor, dim, fn, where

RULES: dict[str, Rule] = {}
_ONE_WORD_RANGE = 1 << 28  # from there on, eager takes two words for an integer


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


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


@_rule("native_dropout.default")
def _dropout(c: Context, x: Tensor, p: float, train: bool | None) -> Results:
    if train is False:
        return x, c.lift(True, dtypes.BOOL).broadcast(x.shape)
    kept = _mask(c, 1 - p)
    return dropout_backward(c, x, kept, 0.0 if p == 1 else 1 / (1 - p)), kept


@_rule("bernoulli.p")
def _bernoulli(c: Context, x: Tensor, p: Operand, generator: Any = None) -> Tensor:
    if generator is not None:
        raise Decline
    return _mask(c, p)


@_rule("bernoulli.Tensor")
def _bernoulli_each(c: Context, x: Tensor, p: Tensor, generator: Any = None) -> Tensor:
    if generator is not None or not p.dtype.is_float:
        raise Decline
    p = fn("probability", p.widen())
    return _fraction(c, p.dtype) < p


_rule("bernoulli.default")(lambda c, p, generator=None: _bernoulli_each(c, p, p, generator))


@_rule("uniform.default")
def _uniform(c: Context, x: Any, low: Operand, high: Operand, generator: Any = None) -> Tensor:
    """Whether eager fuses `x * (high - low) + low` depends on its build, unless nothing rounds."""
    if generator is not None or not c.dtype.is_float or (low, high) not in ((0, 1), (-1, 1)):
        raise Decline
    drawn = _fraction(c, c.dtype)
    if low:
        drawn = drawn * 2 - 1
    if c.dtype.bits > 16:
        return drawn
    rounded = drawn.to(c.dtype).widen()
    return where(rounded.eq(high), low, rounded)


_rule("rand.default rand_like.default")(lambda c, *_: _uniform(c, None, 0, 1))


@_rule("rrelu_with_noise.default rrelu_with_noise_.default")
def _rrelu(c: Context, x: Tensor, noise: Tensor, *args: Any) -> Results:
    """In training, eager draws only for the elements that are negative."""
    *_, training, _ = args
    if training:
        raise Decline
    return rules.RULES[c.op.base_name](c, x, noise, *args)


def _randint(c: Context, low: Size, high: Size) -> Tensor:
    if not isinstance(count := high - low, int) or not 0 < count < _ONE_WORD_RANGE:
        raise Decline
    if not c.dtype.is_integer:  # eager then moves the ends to what the type holds
        raise Decline
    (word,) = _words(c, 1)
    return fn("fmod", word, count).to(dtypes.I64) + low


_rule("randint.default")(lambda c, high, *_: _randint(c, 0, high))
_rule("randint.low")(lambda c, low, high, *_: _randint(c, low, high))
_rule("randint_like.default")(lambda c, like, high, *_: _randint(c, 0, high))
_rule("randint_like.low_dtype")(lambda c, like, low, high, *_: _randint(c, low, high))
