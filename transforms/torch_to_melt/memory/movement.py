"""Operators that copy elements to other places: joining, repeating, padding and masking."""

from collections.abc import Sequence
from typing import Any

from ....dialects import dtypes, sizes
from ....dialects.schema import Number
from ....dialects.sizes import Shape, Size
from ..rules import Context, rule
from ..tensor import Tensor, add_up, dim, positions, where
from .views import accumulate


@rule("cat")
def _concat(c: Context, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    axis %= len(c.shape)
    kept = [x.to(c.dtype) for x in parts if 0 not in x.shape]
    alike = [x.broadcast((*c.shape[:axis], x.shape[axis], *c.shape[axis + 1 :])) for x in kept]
    return c.wrap(c.b.concat([x.value for x in alike], axis)) if alike else c.full(0)


@rule("stack")
def _stack(c: Context, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    axis %= len(c.shape)
    return _concat(c, [x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


@rule("repeat")
def _repeat(c: Context, x: Tensor, repeats: Shape) -> Tensor:
    if 0 in c.shape:
        return c.full(0)
    ranges, own = sizes.dim_ranges(c.shape), sizes.dims(len(c.shape))[len(c.shape) - x.rank :]
    return x.view(c.shape, [sizes.mod(d, n, ranges) for d, n in zip(own, x.shape, strict=True)])


@rule("flip")
def _flip(c: Context, x: Tensor, axes: Sequence[int]) -> Tensor:
    flipped = x.axes(axes) if axes else []
    return x.view(x.shape, x.index({axis: x.shape[axis] - 1 - dim(axis) for axis in flipped}))


@rule("roll")
def _roll(c: Context, x: Tensor, shifts: Shape, axes: Sequence[int] = ()) -> Tensor:
    if 0 in x.shape or not x.rank:
        return x
    if not axes:
        x, axes = x.reshape([x.value.numel]), [0]
    for shift, axis in zip(shifts, map(x.axis, axes), strict=True):
        length = x.shape[axis]
        cut = sizes.mod(-shift, length)
        parts = [x.slice(axis, cut, length - cut).value, x.slice(axis, 0, cut).value]
        x = c.wrap(c.b.concat(parts, axis))
    return x


def _sliding(image: Shape, *args: Any) -> tuple[Shape, Shape]:
    """The windows over an image as [..., kernel y, kernel x, y, x], and their map into it."""
    outer, counts, entries = len(image) - 2, [], []
    for k, (size, dilation, padding, stride) in enumerate(zip(*args, strict=True)):
        counts.append((image[outer + k] + 2 * padding - dilation * (size - 1) - 1) // stride + 1)
        entries.append(dim(outer + k) * dilation + dim(outer + 2 + k) * stride - padding)
    return (*image[:outer], *args[0], *counts), (*sizes.dims(outer), *entries)


@rule("col2im")
def _col2im(c: Context, columns: Tensor, size: Any, *args: Any) -> Tensor:
    shape, (*outer, y, x) = _sliding(c.shape, *args)
    top, left = args[2]
    padded = c.full(0, (*c.shape[:-2], c.shape[-2] + 2 * top, c.shape[-1] + 2 * left))
    axes = [len(outer), len(outer) + 1]
    padded = accumulate(padded, columns.reshape(shape), (*outer, y + top, x + left), axes)
    return padded.slice(axes[0], top, c.shape[-2]).slice(axes[1], left, c.shape[-1])


@rule("triu tril")
def _triangle(c: Context, x: Tensor, diagonal: Size = 0) -> Tensor:
    above = dim(1) - dim(0) - diagonal
    kept = positions(c.b, above if c.op.base_name == "triu" else -above, x.shape[-2:]) >= 0
    return where(kept, x, 0)


def _before(rank: int, padding: Shape) -> dict[int, Size]:
    return {rank - 1 - i: amount for i, amount in enumerate(padding[::2])}


@rule("constant_pad_nd")
def _pad(c: Context, x: Tensor, padding: Shape, value: Number = 0) -> Tensor:
    index = x.index({axis: dim(axis) - n for axis, n in _before(x.rank, padding).items()})
    if isinstance(value, int | float):
        return x.pad(c.shape, index, value)
    inside = c.lift(True, dtypes.BOOL).broadcast(x.shape).pad(c.shape, index, False)
    return where(inside, x.pad(c.shape, index), value)


def _border_map(c: Context, x: Tensor, padding: Shape) -> dict[int, Size]:
    entries = {}
    for axis, before in _before(x.rank, padding).items():
        position, last = dim(axis) - before, x.shape[axis] - 1
        if c.op.base_name.startswith("reflection"):
            position = sizes.minimum(sizes.maximum(position, -position), 2 * last - position)
        entries[axis] = sizes.minimum(sizes.maximum(position, 0), last)
    return entries


_BORDERS = [f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)]


@rule(" ".join(f"{name}_backward" for name in _BORDERS))
def _border_backward(c: Context, grad: Tensor, x: Tensor, padding: Shape) -> Tensor:
    """Along each axis in turn, the borders are folded back onto what lies between them."""
    if not all(map(sizes.is_nonnegative, padding)) or 0 in x.shape:  # it crops
        entries = _border_map(c, x, padding)
        return accumulate(c.full(0), grad, x.index(entries), sorted(entries))
    grad, is_reflected = grad.widen(), c.op.base_name.startswith("reflection")
    for (axis, before), after in zip(_before(x.rank, padding).items(), padding[1::2], strict=True):
        length, position = x.shape[axis], dim(axis)
        total = grad.slice(axis, before, length)
        borders = (0, before, before, 0), (before + length, after, length - 2, length - 1)
        for start, width, mirror, edge in borders:
            if width != 0:
                border = grad.slice(axis, start, width)
                border = border if is_reflected else _summed(border, axis)
                entry = mirror - position if is_reflected else position - edge
                total += border.pad(total.shape, total.index({axis: entry}))
        grad = total
    return grad


def _summed(x: Tensor, axis: int) -> Tensor:
    count = x.shape[axis]
    if isinstance(count, int) and count <= x.b.graph.target.machine.most_unrolled_pieces:
        return add_up(x.slice(axis, k, 1) for k in range(count))
    return x.sum([axis])


rule(" ".join(_BORDERS))(lambda c, x, padding: x.view(c.shape, x.index(_border_map(c, x, padding))))
rule("im2col")(lambda c, x, *args: x.pad(*_sliding(x.shape, *args)))
