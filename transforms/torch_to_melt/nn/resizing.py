"""Resizing of images: nearest, linear and cubic, of one to three axes.

Along each axis an output pixel is a weighted sum of a few input pixels, its *taps*. Where their
positions are an integer formula of the pixel's own, they are views. A gradient is gathered from the
few outputs that may have a pixel as a tap, or else scattered.

Eager has several kernels for each operator, and chooses among them by size, layout and device.
Where they would read different pixels, the operator stays a call.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ....dialects import dtypes, sizes
from ....dialects.dtypes import DType
from ....dialects.sizes import Shape, Size
from ..rules import Context, rule
from ..tensor import Decline, Tensor, add_up, clamp, dim, fma, fn, positions, where
from .pooling import block_repeat, block_sum

_CUBIC = -0.75  # the parameter of Keys's kernel
_MOST_GATHERED = 16  # outputs that one input pixel looks at for its gradient


class _Tap(NamedTuple):
    position: Tensor  # in the input
    weight: Tensor
    formula: Size | None = None  # the same position, of the output's index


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

    def fraction(self, align_corners: bool = False) -> Fraction | None:
        """The same as a fraction. For sizes that are not known, only if nothing rounds it."""
        if isinstance(self.old, int) and isinstance(self.new, int):
            if align_corners:
                return Fraction(self.old - 1, max(self.new - 1, 1))
            exact = 1 / Fraction(self.scale) if self.scale else Fraction(self.old, self.new)
            return exact.limit_denominator(self.new * 16)
        factor = sizes.exact_div(self.new, self.old)
        is_exact = isinstance(factor, int) and factor.bit_count() == 1 and not align_corners
        is_plain = is_exact and self.scale in (None, factor) and sizes.as_symbol(self.old)
        return Fraction(1, factor) if is_plain and isinstance(factor, int) else None

    def inside(self, formula: Size | None) -> Size | None:
        if formula is None:
            return None
        ranges = {f"d{self.axis}": self.new}
        return sizes.minimum(sizes.maximum(formula, 0, ranges), self.old - 1, ranges)

    def pixels(self, c: Context, rank: int) -> Tensor:
        """The number of each output pixel."""
        shape = tuple(self.new if axis == self.axis else 1 for axis in range(rank))
        return positions(c.b, dim(self.axis), shape)


def _axes(old: Shape, new: Shape, scales: Sequence[Any]) -> list[_Axis]:
    if 0 in old or 0 in new or any(not isinstance(s, int | float | None) for s in scales):
        raise Decline
    given = enumerate(scales, start=2)
    return [_Axis(a, old[a], new[a], s if s is not None and s > 0 else None) for a, s in given]


def _read(x: Tensor, shape: Shape, axes: Sequence[_Axis], taps: Sequence[_Tap]) -> Tensor:
    pairs = list(zip(axes, taps, strict=True))
    entries = {a.axis: tap.formula for a, tap in pairs if tap.formula is not None}
    looked_up = [(a, tap) for a, tap in pairs if tap.formula is None]
    if not looked_up:
        return x.view(shape, x.index(entries))
    entries |= {a.axis: sizes.symbol(f"i{k}") for k, (a, _) in enumerate(looked_up)}
    indices = [tap.position.broadcast(shape).value for _, tap in looked_up]
    return x.wrap(x.b.gather(x.value, indices, x.index(entries)))


def _spread(c: Context, grad: Tensor, a: _Axis, taps: Sequence[_Tap]) -> Tensor:
    """The gradient of resizing one axis."""
    shape = grad.resized({a.axis: a.old})
    if (outputs := _outputs_of(a, taps)) is None:
        total, entries = c.lift(0).broadcast(shape), grad.index({a.axis: sizes.symbol("i0")})
        for position, weight, _ in taps:
            indices = [position.broadcast(grad.shape).value]
            total = total.scatter(grad * weight, indices, entries, "add")
        return total
    line = tuple(a.old if axis == a.axis else 1 for axis in range(grad.rank))
    own, terms = c.wrap(c.b.iota(dim(a.axis), line)), []
    for output in outputs:
        index = grad.index({a.axis: output})
        hits = [tap.position.to(own.dtype).pad(line, index, -1).eq(own) for tap in taps]
        weights = [tap.weight.broadcast(tap.position.shape).pad(line, index) for tap in taps]
        weight = add_up(where(*pair, 0) for pair in zip(hits, weights, strict=True))
        is_tap = functools.reduce(operator.or_, hits)  # or else an infinite neighbour gives NaN
        terms.append(where(is_tap, grad.pad(shape, index) * weight, 0))
    return add_up(terms)


def _outputs_of(a: _Axis, taps: Sequence[_Tap]) -> list[Size] | None:
    """Formulas of an input pixel, which cover the outputs that have it as a tap, if those are few.

    With a whole factor they repeat, so a short axis stands for one of any length.
    """
    formulas = [tap.formula for tap in taps if tap.formula is not None]
    if len(formulas) < len(taps):
        return None
    hints = dict.fromkeys(sizes.symbols(a.old), 16)
    old, new = sizes.estimate(a.old, hints), sizes.estimate(a.new, hints)
    outputs, ratio = np.arange(new), Fraction(new, old)
    pixels = [_at_each(formula, a.axis, new, hints) for formula in formulas]
    gaps = np.concatenate([outputs - x * ratio.numerator // ratio.denominator for x in pixels])
    if np.ptp(gaps) >= _MOST_GATHERED:
        return None
    first = dim(a.axis) * ratio.numerator // ratio.denominator
    return [first + gap for gap in range(int(gaps.min()), int(gaps.max()) + 1)]


def _at_each(formula: Size, axis: int, count: int, hints: Mapping[str, int]) -> Any:
    values = {**hints, f"d{axis}": np.arange(count)}
    found = sizes.evaluate(formula, values, {"min": np.minimum, "max": np.maximum})
    return np.broadcast_to(found, count)


def _formula(a: _Axis, ratio: Fraction, shift: Fraction, pixels: Any) -> Size | None:
    """floor(ratio * d + shift) in integers, if that gives eager's `pixels` within the axis."""
    scale = math.lcm(ratio.denominator, shift.denominator)
    formula = (dim(a.axis) * int(ratio * scale) + int(shift * scale)) // scale
    if pixels is None:
        return formula
    is_narrow = scale * max(ratio, Fraction(1)) * len(pixels) < 2**30  # for a kernel's indices
    ours = np.minimum(_at_each(formula, a.axis, len(pixels), {}), sizes.estimate(a.old, {}) - 1)
    return formula if is_narrow and np.array_equal(ours, pixels) else None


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


def _nearest_tap(c: Context, a: _Axis, rank: int) -> _Tap:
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
    position = fn("minimum", (centres * a.ratio(c, dtypes.F32)).to(dtypes.I64), a.old - 1)
    formula, ratio = None, a.fraction()
    if isinstance(a.old, int) and isinstance(a.new, int) and ratio is not None:
        pixels = _candidates(c, a, a.old, a.new)[0]
        formula = _formula(a, ratio, ratio / 2 if is_exact else Fraction(), pixels)
    return _Tap(position, c.lift(1), a.inside(formula))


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
    return _read(x, c.shape, axes, [_nearest_tap(c, a, x.rank) for a in axes])


@rule(" ".join(f"{name}_backward" for name in _NEAREST))
def _nearest_backward(c: Context, grad: Tensor, new: Any, old: Any, *scales: Any) -> Tensor:
    grad, axes = grad.widen(), _axes(c.shape, grad.shape, scales)
    if factors := _whole_factors(c, axes):
        return block_sum(grad, factors, c.shape)
    for a in axes:
        grad = _spread(c, grad, a, [_nearest_tap(c, a, grad.rank)])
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
    formula = _left_formula(a, dtype, align_corners, is_cubic)

    def tap(step: Size, weight: Tensor) -> _Tap:
        moved = None if formula is None else a.inside(formula + step)
        return _Tap(clamp(left + step, 0, a.old - 1), weight, moved)

    if is_cubic:
        return list(map(tap, range(-1, 3), (_far(t + 1), _near(t), _near(1 - t), _far(1 - t + 1))))
    # An axis that keeps its size reads each pixel twice, so no infinite neighbour gives it a NaN.
    step = sizes.minimum(sizes.maximum(a.new - a.old, a.old - a.new), 1)
    return [tap(0, 1 - t), tap(step, t)]


def _left_formula(a: _Axis, dtype: DType, align_corners: bool, is_cubic: bool) -> Size | None:
    """The pixel at or before each output's place, as in `_taps`, if a formula gives that."""
    if (ratio := a.fraction(align_corners)) is None:
        return None
    pixels, real = None, np.float32 if dtype is dtypes.F32 else np.float64
    if isinstance(a.old, int) and isinstance(a.new, int):
        if align_corners:
            place = np.arange(a.new) * float(real(a.old - 1) / real(max(a.new - 1, 1)))
        else:
            step = real(1 / a.scale) if a.scale else real(a.old) / real(a.new)
            place = (np.arange(a.new) + 0.5) * float(step) - 0.5
        pixels = np.minimum(np.floor(place.astype(np.float32)), a.old - 1)
    formula = _formula(a, ratio, Fraction() if align_corners else (ratio - 1) / 2, pixels)
    if formula is None or is_cubic:
        return formula
    return sizes.maximum(formula, 0, {f"d{a.axis}": a.new})


def _near(x: Tensor) -> Tensor:
    """The cubic's weight at a distance of up to 1."""
    return fma(fma(x, _CUBIC + 2, -(_CUBIC + 3)) * x, x, 1)


def _far(x: Tensor) -> Tensor:
    """Its weight at a distance from 1 to 2."""
    return fma(fma(fma(x, _CUBIC, -5 * _CUBIC), x, 8 * _CUBIC), x, -4 * _CUBIC)


_WEIGHTED = [f"upsample_{name}" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")]


@rule(" ".join(f"{name}.default" for name in _WEIGHTED))
def _interpolate(c: Context, x: Tensor, size: Any, align_corners: bool, *scales: Any) -> Tensor:
    """A sum of products. The shorter `a + (b - a) * t` would make NaN of an infinite `a`.

    The last axis goes first, as in eager, so that outputs along the others can share that work.
    Four plain loads of neighbouring channels are quicker than a tensor in between.
    """
    axes, is_cubic = _axes(x.shape, c.shape, scales), "cubic" in c.op.base_name
    taps = {a: _taps(c, a, x.rank, align_corners) for a in axes}

    def blend(x: Tensor, group: Sequence[_Axis], *chosen: _Tap) -> Tensor:
        if len(chosen) == len(group):
            return _read(x, x.resized({a.axis: a.new for a in group}), group, chosen).widen()
        own = taps[group[len(chosen)]]
        return add_up(blend(x, group, *chosen, tap) * tap.weight for tap in own)

    if len(axes) == 2 and not is_cubic and c.result.strides[-1] != 1:
        return blend(x, axes)
    for a in reversed(axes):
        x = blend(x, [a])
    return x


@rule(" ".join(f"{name}_backward" for name in _WEIGHTED))
def _interpolate_backward(
    c: Context, grad: Tensor, new: Any, old: Any, align_corners: bool, *scales: Any
) -> Tensor:
    axes, grad = _axes(c.shape, grad.shape, scales), grad.widen()
    for a in axes:
        grad = _spread(c, grad, a, _taps(c, a, grad.rank, align_corners))
    return grad
