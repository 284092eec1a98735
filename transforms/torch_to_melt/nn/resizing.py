"""Resizing of images: nearest, linear and cubic, of one to three axes.

Along each axis an output pixel is a weighted sum of a few input pixels, its *taps*. A gradient is
scattered back to the same taps. Eager has several kernels for each operator, and chooses among them
by size, layout and device. Where they would read different pixels, the operator stays a call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....dialects import dtypes, sizes
from ....dialects.dtypes import DType
from ....dialects.sizes import Shape, Size
from ..rules import Context, rule
from ..tensor import Decline, Tensor, add_up, clamp, dim, fma, fn, positions, where
from .pooling import block_repeat, block_sum

_CUBIC = -0.75  # the parameter of Keys's kernel
_Tap = tuple[Tensor, Tensor]  # positions in the input, and weights


@dataclass(frozen=True)
class _Axis:
    """An axis that grows or shrinks from `old` to `new` pixels, by `scale` if the user gave one."""

    axis: int
    old: Size
    new: Size
    scale: float | None

    def may_round_to(self, factor: int) -> bool:
        """Whether a larger scale may give `factor` times the pixels. Some kernels then drop it."""
        if self.scale in (None, factor) or self.old == 1:
            return False
        if isinstance(self.old, int) and isinstance(self.new, int):
            return self.new == factor * self.old
        return self.scale is not None and factor < self.scale < factor + 0.5

    def ratio(self, c: Context, dtype: DType, align_corners: bool = False) -> Tensor:
        """The distance between output pixels, in input pixels."""
        if align_corners:
            return c.lift(self.old - 1, dtype) / c.lift(sizes.maximum(self.new - 1, 1), dtype)
        if self.scale:
            return c.lift(1 / self.scale, dtype)
        return c.lift(self.old, dtype) / c.lift(self.new, dtype)

    def pixels(self, c: Context, rank: int) -> Tensor:
        """The number of each output pixel."""
        shape = tuple(self.new if axis == self.axis else 1 for axis in range(rank))
        return positions(c.b, dim(self.axis), shape)


def _axes(old: Shape, new: Shape, scales: Sequence[Any]) -> list[_Axis]:
    if 0 in old or 0 in new or any(not isinstance(s, int | float | None) for s in scales):
        raise Decline
    given = enumerate(scales, start=2)
    return [_Axis(a, old[a], new[a], s if s is not None and s > 0 else None) for a, s in given]


def _read(x: Tensor, shape: Shape, axes: Sequence[_Axis], indices: Sequence[Tensor]) -> Tensor:
    entries = x.index({a.axis: sizes.symbol(f"i{k}") for k, a in enumerate(axes)})
    return x.wrap(x.b.gather(x.value, [i.broadcast(shape).value for i in indices], entries))


def _spread(c: Context, grad: Tensor, a: _Axis, taps: Sequence[_Tap]) -> Tensor:
    """The gradient of resizing one axis."""
    total = c.lift(0).broadcast(grad.resized({a.axis: a.old}))
    entries = grad.index({a.axis: sizes.symbol("i0")})
    for index, weight in taps:
        total = total.scatter(grad * weight, [index.broadcast(grad.shape).value], entries, "add")
    return total


def _candidates(c: Context, a: _Axis, old: int, new: int) -> list[Any]:
    """The nearest pixels by each of eager's ways to round. The first is the one that we compute."""
    ratio, is_exact = 1 / a.scale if a.scale else old / new, "exact" in c.op.base_name
    centres = np.arange(new) + (0.5 if is_exact else 0.0)
    product = centres * float(np.float32(ratio))  # exact, as inside a fused multiply-add
    found = [product, centres * ratio] if c.dtype is dtypes.F64 else [product]
    if is_exact:
        found.append((product - 0.5).astype(np.float32) + np.float32(0.5))
    return [np.minimum(np.floor(x.astype(np.float32)), old - 1) for x in found]


def _whole_factor(c: Context, a: _Axis) -> int | None:
    """How often each pixel is repeated, if all are so alike."""
    factor = sizes.exact_div(a.new, a.old)
    if not isinstance(factor, int) or a.scale not in (None, factor):
        return None
    if factor.bit_count() == 1:  # nothing is rounded
        return factor
    if not isinstance(a.old, int):
        return None
    new = a.old * factor
    ways = _candidates(c, a, a.old, new)
    return factor if all(np.array_equal(way, np.arange(new) // factor) for way in ways) else None


def _whole_factors(c: Context, axes: Sequence[_Axis]) -> dict[int, Size] | None:
    found: dict[int, Size] = {a.axis: n for a in axes if (n := _whole_factor(c, a))}
    return found if len(found) == len(axes) else None


def _nearest_pixels(c: Context, a: _Axis, rank: int) -> Tensor:
    is_exact, is_f64 = "exact" in c.op.base_name, c.dtype is dtypes.F64
    if not is_exact and (a.may_round_to(1) or a.may_round_to(2)):
        raise Decline
    if is_exact or is_f64:
        if not isinstance(a.old, int) or not isinstance(a.new, int):
            raise Decline
        ours, *others = _candidates(c, a, a.old, a.new)
        if not all(np.array_equal(ours, other) for other in others):
            raise Decline
    centres = a.pixels(c, rank).to(dtypes.F32)
    centres = centres + 0.5 if is_exact else centres
    return fn("minimum", (centres * a.ratio(c, dtypes.F32)).to(dtypes.I64), a.old - 1)


_NEAREST = [
    f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"
]


@rule(" ".join(f"{name}.default" for name in _NEAREST))
def _nearest(c: Context, x: Tensor, size: Any, *scales: Any) -> Tensor:
    if not x.dtype.is_float and x.dtype is not dtypes.U8:  # eager has no kernel, and raises
        raise Decline
    axes = _axes(x.shape, c.shape, scales)
    if factors := _whole_factors(c, axes):
        return block_repeat(x, factors, c.shape)
    return _read(x, c.shape, axes, [_nearest_pixels(c, a, x.rank) for a in axes])


@rule(" ".join(f"{name}_backward" for name in _NEAREST))
def _nearest_backward(c: Context, grad: Tensor, new: Any, old: Any, *scales: Any) -> Tensor:
    grad, axes = grad.widen(), _axes(c.shape, grad.shape, scales)
    if factors := _whole_factors(c, axes):
        return block_sum(grad, factors, c.shape)
    for a in axes:
        grad = _spread(c, grad, a, [(_nearest_pixels(c, a, grad.rank), c.lift(1))])
    return grad


def _taps(c: Context, a: _Axis, rank: int, align_corners: bool) -> list[_Tap]:
    if not c.dtype.is_float:  # bytes are resized in fixed point, or not, by layout and processor
        raise Decline
    if not align_corners and a.may_round_to(1):
        raise Decline
    is_cubic, dtype = "cubic" in c.op.base_name, c.dtype.computed_in
    pixels, ratio = a.pixels(c, rank).to(dtype), a.ratio(c, dtype, align_corners)
    place = pixels * ratio if align_corners else fma(pixels + 0.5, ratio, -0.5)
    place = place if is_cubic else where(place < 0, 0, place)
    left = fn("minimum", fn("floor", place.to(dtypes.F32)).to(dtypes.I64), a.old - 1)
    t = clamp(place - left.to(dtype), 0, 1)
    if is_cubic:
        weights = _far(t + 1), _near(t), _near(1 - t), _far(1 - t + 1)
        return [(clamp(left + k, 0, a.old - 1), w) for k, w in enumerate(weights, start=-1)]
    # An axis that keeps its size reads each pixel twice, so no infinite neighbour gives it a NaN.
    step = sizes.minimum(sizes.maximum(a.new - a.old, a.old - a.new), 1)
    return [(left, 1 - t), (fn("minimum", left + step, a.old - 1), t)]


def _near(x: Tensor) -> Tensor:
    """The cubic's weight at a distance of up to 1."""
    return fma(fma(x, _CUBIC + 2, -(_CUBIC + 3)) * x, x, 1)


def _far(x: Tensor) -> Tensor:
    """Its weight at a distance from 1 to 2."""
    return fma(fma(fma(x, _CUBIC, -5 * _CUBIC), x, 8 * _CUBIC), x, -4 * _CUBIC)


_WEIGHTED = [f"upsample_{name}" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")]


@rule(" ".join(f"{name}.default" for name in _WEIGHTED))
def _interpolate(c: Context, x: Tensor, size: Any, align_corners: bool, *scales: Any) -> Tensor:
    """A sum of products. The shorter `a + (b - a) * t` would make NaN of an infinite `a`."""
    axes = _axes(x.shape, c.shape, scales)
    taps = [_taps(c, a, x.rank, align_corners) for a in axes]

    def blend(*indices: Tensor) -> Tensor:
        if len(indices) == len(axes):
            return _read(x, c.shape, axes, indices).widen()
        return add_up(blend(*indices, index) * weight for index, weight in taps[len(indices)])

    return blend()


@rule(" ".join(f"{name}_backward" for name in _WEIGHTED))
def _interpolate_backward(
    c: Context, grad: Tensor, new: Any, old: Any, align_corners: bool, *scales: Any
) -> Tensor:
    axes, grad = _axes(c.shape, grad.shape, scales), grad.widen()
    for a in axes:
        grad = _spread(c, grad, a, _taps(c, a, grad.rank, align_corners))
    return grad
