"""Pooling.

A window is unrolled into shifted reads. Each gradient is written as a gather: a position of the
input looks at the few windows that hold it, so nothing is scattered.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ....dialects import dtypes, sizes
from ....dialects.sizes import Shape, Size
from ..rules import Context, Results, rule
from ..tensor import Decline, Tensor, add_up, dim, fn, positions, where

_LARGEST_UNROLLED_BLOCK = 16  # elements; a larger one is worth the loops of a reduction


@dataclass(frozen=True)
class _Window:
    """How windows slide along one axis."""

    axis: int
    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def start(self) -> Size:
        return dim(self.axis) * self.stride - self.padding

    @property
    def overlap(self) -> int:
        """How many windows can hold one position."""
        return -(-self.size // self.stride)

    def holder(self, back: int) -> tuple[Size, Size]:
        """The window `back` before the last that starts by this position, and the place in it."""
        position = dim(self.axis) + self.padding
        return position // self.stride - back, position % self.stride + back * self.stride


def _spatial(c: Context, rank: int) -> range:
    """The last axes, as many as the `2d` or `3d` in the operator's name says."""
    return range(rank - int(next(filter(str.isdigit, c.op.base_name))), rank)


def _windows(
    c: Context, x: Tensor, size: Shape, stride: Shape, padding: Shape, dilation: Shape = (1,)
) -> list[_Window]:
    axes = _spatial(c, x.rank)
    lists: list[Any] = [size, stride or size, padding or (0,), dilation or (1,)]
    lists = [[data] if isinstance(data, int) else data for data in lists]
    if 0 in x.shape or any(type(n) is not int for data in lists for n in data):
        raise Decline
    return [_Window(a, *(data[i % len(data)] for data in lists)) for i, a in enumerate(axes)]


def _check_unrolled(c: Context, counts: Iterable[int]) -> None:
    if math.prod(counts) > c.machine.largest_window:
        raise Decline


def _radices(windows: Sequence[_Window]) -> Shape:
    """Strides that number the places in a window, with room for those that `holder` can give."""
    return sizes.row_major(tuple(window.overlap * window.stride for window in windows))


@rule("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    c: Context, x: Tensor, size: Shape, stride: Shape, padding: Shape, dilation: Shape, *_: Any
) -> Results:
    windows = _windows(c, x, size, stride, padding, dilation)
    _check_unrolled(c, [window.size for window in windows])
    x, radices = x.widen(), _radices(windows)
    first = [
        sizes.maximum(sizes.ceildiv(-w.start, w.dilation), 0) if w.padding else 0 for w in windows
    ]
    place = c.wrap(c.b.iota(sizes.dot(first, radices), c.shape, dtypes.I32))
    best = None
    for steps in itertools.product(*(range(w.size) for w in windows)):
        shifted = {w.axis: w.start + k * w.dilation for w, k in zip(windows, steps, strict=True)}
        seen = x.pad(c.shape, x.index(shifted), x.dtype.lowest)
        if best is not None:
            wins = (seen > best) | seen.ne(seen) if x.dtype.is_float else seen > best
            place, seen = where(wins, sizes.dot(steps, radices), place), where(wins, seen, best)
        best = seen
    is_narrow = math.prod(w.overlap * w.stride for w in windows) <= 128
    place = place.to(dtypes.I8) if is_narrow else place

    index, rest = c.lift(0, dtypes.I64), place.to(dtypes.I64)
    for window, radix in zip(windows, radices, strict=True):
        step, rest = fn("truncdiv", rest, radix), fn("fmod", rest, radix)
        start = c.wrap(c.b.iota(window.start, c.shape))
        index = index * x.shape[window.axis] + start + step * window.dilation
    c.facts["window place", index.value] = windows, place
    return best, index


@rule("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _max_pool_backward(c: Context, grad: Tensor, x: Tensor, *args: Any) -> Tensor:
    windows, index, grad = _windows(c, x, *args[:4]), args[5], grad.widen()
    ours, place = c.facts.get(("window place", index.value), (None, None))
    if ours != windows or any(window.dilation != 1 for window in windows):
        outer = x.shape[: windows[0].axis]
        base = c.full(0, (*outer, sizes.product(x.shape[len(outer) :]))).widen()
        entries = (*sizes.dims(len(outer)), sizes.symbol("i0"))
        return base.scatter(grad, [index.value], entries, "add")
    terms = []
    for backs in itertools.product(*(range(w.overlap) for w in windows)):
        holders, places = zip(*map(_Window.holder, windows, backs), strict=True)
        entries = x.index({w.axis: holder for w, holder in zip(windows, holders, strict=True)})
        here = c.wrap(c.b.iota(sizes.dot(places, _radices(windows)), x.shape, dtypes.I32))
        won = place.pad(x.shape, entries, -1).to(dtypes.I32).eq(here)
        terms.append(where(won, grad.pad(x.shape, entries), 0))
    return add_up(terms)


def _along(c: Context, expr: Size, axis: int, shape: Shape) -> Tensor:
    """`expr`, which depends on the position along `axis` alone."""
    return positions(c.b, expr, tuple(n if i == axis else 1 for i, n in enumerate(shape)))


def _divide(c: Context, y: Tensor, x: Tensor, windows: list[_Window], *args: Any) -> Tensor:
    """Divide `y`, which has an element for each window over `x`, by the windows' sizes."""
    ceil_mode, count_padding, divisor = args
    if not ceil_mode and (count_padding or not any(window.padding for window in windows)):
        divisor = divisor or math.prod(window.size for window in windows)
    if divisor is not None:
        return y.over(divisor) if y.dtype.is_float else fn("truncdiv", y, divisor)
    count = c.lift(1)
    for w in windows:
        margin = w.padding if count_padding else 0
        end = sizes.minimum(w.start + w.size, x.shape[w.axis] + margin)
        count = count * c.lift(_along(c, end - sizes.maximum(w.start, -margin), w.axis, y.shape))
    return y / count if y.dtype.is_float else fn("truncdiv", y, count)


@rule("avg_pool2d avg_pool3d")
def _avg_pool(c: Context, x: Tensor, *args: Any) -> Tensor:
    windows, x = _windows(c, x, *args[:3]), x.widen()
    extent = tuple(window.size for window in windows)
    if math.prod(extent) <= c.machine.largest_window:
        shifts = itertools.product(
            *([(w.axis, w.start + k) for k in range(w.size)] for w in windows)
        )
        total = add_up(x.pad(c.shape, x.index(dict(shift))) for shift in shifts)
    else:
        index = x.index({w.axis: w.start + dim(x.rank + k) for k, w in enumerate(windows)})
        spread = x.pad((*c.shape, *extent), index)
        total = spread.sum(range(x.rank, spread.rank)).reshape(c.shape)
    return _divide(c, total, x, windows, *args[3:])


@rule("avg_pool2d_backward avg_pool3d_backward")
def _avg_pool_backward(c: Context, grad: Tensor, x: Tensor, *args: Any) -> Tensor:
    windows = _windows(c, x, *args[:3])
    _check_unrolled(c, [window.overlap for window in windows])
    grad, terms = _divide(c, grad.widen(), x, windows, *args[3:]), []
    for backs in itertools.product(*(range(w.overlap) for w in windows)):
        held = [(w, *w.holder(back)) for w, back in zip(windows, backs, strict=True)]
        term = grad.pad(x.shape, x.index({w.axis: holder for w, holder, _ in held}))
        for w, _, place in held:
            if not sizes.is_below(place, w.size, sizes.dim_ranges(x.shape)):
                term = where(_along(c, place, w.axis, x.shape) < w.size, term, 0)
        terms.append(term)
    return add_up(terms)


def block_sum(x: Tensor, factors: dict[int, Size], shape: Shape) -> Tensor:
    """Sum each block of `factors` neighbours into one element of `shape`."""
    counts = [n for n in factors.values() if isinstance(n, int)]
    if len(counts) == len(factors) and math.prod(counts) <= _LARGEST_UNROLLED_BLOCK:
        steps = [
            [(a, dim(a) * n + k) for k in range(n)] for a, n in zip(factors, counts, strict=True)
        ]
        return add_up(x.view(shape, x.index(dict(each))) for each in itertools.product(*steps))
    split = [m for axis, n in enumerate(shape) for m in (n, factors.get(axis, 1))]
    kept = [i for i, n in enumerate(split) if n != 1]
    blocks = x.reshape(split[i] for i in kept)
    return blocks.sum([axis for axis, i in enumerate(kept) if i % 2]).reshape(shape)


def block_repeat(x: Tensor, factors: dict[int, Size], shape: Shape) -> Tensor:
    return x.view(shape, x.index({a: sizes.floordiv(dim(a), n) for a, n in factors.items()}))


def _factors(c: Context, large: Shape, small: Shape) -> dict[int, Size] | None:
    if 0 in large or 0 in small:
        raise Decline
    found = {axis: sizes.exact_div(large[axis], small[axis]) for axis in _spatial(c, len(large))}
    whole = {axis: factor for axis, factor in found.items() if factor is not None}
    return whole if len(whole) == len(found) else None


def _spans(c: Context, source: Tensor, axis: int, length: Size) -> tuple[Tensor, Tensor]:
    """For each of `length` equal spans of an axis, the sum and count of the elements it touches."""
    size = source.shape[axis]
    if not isinstance(size, int) or not isinstance(length, int):
        raise Decline
    longest = max(-(-(i + 1) * size // length) - i * size // length for i in range(length))
    if longest**2 > c.machine.largest_window:
        raise Decline
    shape, start = source.resized({axis: length}), dim(axis) * size // length
    count = _along(c, sizes.ceildiv((dim(axis) + 1) * size, length) - start, axis, shape)
    reads = (source.pad(shape, source.index({axis: start + k})) for k in range(longest))
    return add_up(where(count > k, read, 0) for k, read in enumerate(reads)), c.lift(count)


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(c: Context, x: Tensor, size: Any) -> Tensor:
    x = c.lift(x)
    if factors := _factors(c, x.shape, c.shape):
        return block_sum(x, factors, c.shape).over(sizes.product(factors.values()))
    for axis in _spatial(c, x.rank):
        total, count = _spans(c, x, axis, c.shape[axis])
        x = total / count
    return x


@rule("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_pool_backward(c: Context, grad: Tensor, x: Tensor) -> Tensor:
    grad = c.lift(grad)
    if factors := _factors(c, x.shape, grad.shape):
        return block_repeat(grad.over(sizes.product(factors.values())), factors, x.shape)
    for axis in _spatial(c, x.rank):  # a span touches an element exactly if the converse holds
        count = _spans(c, x, axis, grad.shape[axis])[1]
        grad = _spans(c, grad / count, axis, x.shape[axis])[0]
    return grad
