"""The words that eager's CUDA kernels draw, and the numbers that they make of them."""

import bisect

import numpy as np

from ...dialects import dtypes, ops, sizes, table
from ...dialects.graph import Tagged, Value
from ...dialects.sizes import Shape, Size
from ...dialects.torch_ir import Var
from ..analysis import layout
from .rules import Context
from .tensor import Decline, Tensor, fma


def _drawn(c: Context, strides: Shape, *vectors: Size, base: Value | None = None) -> Tensor:
    """`strides` give eager's order. The rest is for `runtime.plans.philox.reserve`."""
    count, *numbers = (Tagged("size", str(n)) for n in (sizes.product(c.shape), *vectors))
    args = count, Tagged("device", "target"), *numbers, *([Tagged("operand", 0)] if base else [])
    call = ops.Call(
        [base] if base else [], [Value((5,), dtypes.I64)], target=table.RESERVE, args=args
    )
    call.effects, call.phase = "random", c.op.phase
    marks, c.b.marks = c.b.marks, {}  # a checkpoint's backward must not reserve again
    (state,) = c.b.add(call)
    c.b.marks = marks
    moving = [0 if n == 1 else d for d, n in zip(sizes.dims(len(c.shape)), c.shape, strict=True)]
    return c.wrap(c.b.philox(state, sizes.dot(moving, strides), c.shape))


def _in_memory_order(c: Context, x: Var) -> Shape:
    return sizes.dense_strides(x.shape, layout.order_of(c.b.graph, x.strides, x.shape))


def words(c: Context) -> Tensor:
    """For a distribution, which fills the result in the order of its memory.

    Eager takes two words for an f64, and fills a tensor of 2 GiB or more in several launches.
    """
    size = c.result.to_value().span * c.dtype.bytes
    if c.dtype is dtypes.F64 or not isinstance(size, int) or size >= 2**31:
        raise Decline
    return _drawn(c, _in_memory_order(c, c.result))


def dropout_words(c: Context, x: Var) -> Tensor:
    """With vectors, eager goes through `x` in the order of its memory, and else by its indices."""
    by_indices, base = sizes.row_major(x.shape), c.argument_under(x)
    if x.order is None:
        return _drawn(c, by_indices)
    strides = _in_memory_order(c, x)
    is_alike = all(n == 1 or a == b for n, a, b in zip(x.shape, strides, by_indices, strict=True))
    is_even = all(sizes.exact_div(n, 2) is not None for n in (sizes.product(x.shape), x.offset))
    if not is_alike and (base or not is_even):  # only the call would tell which order it is
        raise Decline
    return _drawn(c, strides, x.dtype.bytes, x.offset * x.dtype.bytes, base=base)


def fraction(word: Tensor) -> Tensor:
    """In (0, 1], as `curand_uniform` gives it."""
    return fma(word.to(dtypes.F32), 2.0**-32, 2.0**-33)


def is_below(word: Tensor, limit: float) -> Tensor:
    """Whether its `fraction` is below `limit` as an f32, without computing that."""

    def reaches(number: int) -> bool:
        exact = float(np.float32(number)) * 2.0**-32 + 2.0**-33
        return bool(np.float32(exact) >= np.float32(limit))

    return word < bisect.bisect(range(2**32 - 1), False, key=reaches)
