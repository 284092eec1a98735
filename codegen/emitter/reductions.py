"""The arithmetic of each kind of reduction, on a state of one value for each result."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ...dialects import table
from ...dialects.dtypes import DType
from ..math import exponential
from ..nests.nest import Reduction
from .functions import apply
from .lanes import Emitter, Lanes

State = list[Lanes]
_T = TypeVar("_T")


def states_of(reductions: Sequence[Reduction], flat: Sequence[Lanes]) -> dict[Reduction, State]:
    """Deal out the values that a loop carries."""
    values = iter(flat)
    return {r: [next(values) for _ in table.REDUCTIONS[r.kind].results] for r in reductions}


def tree(combine: Callable[[_T, _T], _T], xs: Sequence[_T]) -> _T:
    half = len(xs) // 2
    return combine(tree(combine, xs[:half]), tree(combine, xs[half:])) if half else xs[0]


def _sum(xs: Sequence[Lanes]) -> Lanes:
    return tree(Lanes.__add__, xs)


def _masked(xs: Sequence[Lanes], masks: Sequence[Lanes | None], other: float) -> list[Lanes]:
    pairs = zip(xs, masks, strict=True)
    return [x if mask is None else x.emit.select(mask, x, other) for x, mask in pairs]


class Reducer:
    """A reduction by one associative function."""

    is_symmetric = True  # `merge` gives the same bits with its operands swapped

    def __init__(self, fn: str, identity: Callable[[DType], int | float]) -> None:
        self.fn, self.identity = fn, identity

    def start(self, emit: Emitter, dtype: DType, width: int) -> State:
        return [emit.constant(self.identity(dtype), dtype, width)]

    def add(self, state: State, xs: Sequence[Lanes]) -> State:
        """Take in several elements in each lane. Only one step waits for the state."""
        return self.merge(state, [tree(lambda a, b: apply(self.fn, a, b), xs)])

    def merge(self, a: State, b: State) -> State:
        return [apply(self.fn, a[0], b[0])]

    def add_along(self, state: State, xs: Sequence[Lanes]) -> State:
        """Like `add`, if the lanes are going to be merged with each other."""
        return self.add(state, xs)

    def add_where(self, state: State, xs: Sequence[Lanes], masks: Sequence[Lanes | None]) -> State:
        """Like `add`, with a mask for each of `xs` that may be absent."""
        return self.add(state, _masked(xs, masks, self.identity(xs[0].dtype)))

    def add_along_where(self, state: State, xs: Sequence[Lanes], mask: Lanes) -> State:
        return self.add_along(state, _masked(xs, [mask] * len(xs), self.identity(xs[0].dtype)))

    def across_lanes(self, state: State) -> State:
        """Merge the lanes into a scalar state, by halves."""
        while (half := state[0].width // 2) > 0:
            low = [x.emit.shuffle(x, x, range(half)) for x in state]
            state = self.merge(low, [x.emit.shuffle(x, x, range(half, 2 * half)) for x in state])
        return state


class Welford(Reducer):
    """The state is (mean, sum of squared distances from it, count); merging is Chan's formula."""

    is_symmetric = False

    def start(self, emit: Emitter, dtype: DType, width: int) -> State:
        return [emit.constant(0, dtype, width)] * 3

    def add(self, state: State, xs: Sequence[Lanes]) -> State:
        if len(xs) == 1:
            count = state[2] + 1
            return [*self.step(state, xs[0], 1 / count), count]
        mean = _sum(xs) * (1 / len(xs))
        if len(xs).bit_count() > 1:  # equal elements add up exactly only by doubling
            mean += _sum([x - mean for x in xs]) * (1 / len(xs))
        gaps = [x - mean for x in xs]
        squares = gaps[0] * gaps[0]
        for gap in gaps[1:]:
            squares = apply("fma", gap, gap, squares)
        count = state[2] + len(xs)
        return self._join(state, mean, squares, len(xs) / count, count)

    def add_where(self, state: State, xs: Sequence[Lanes], masks: Sequence[Lanes | None]) -> State:
        if all(mask is None for mask in masks):
            return self.add(state, xs)
        emit = xs[0].emit
        count = _sum(_masked([emit.constant(1, xs[0].dtype)] * len(xs), masks, 0))
        mean = _sum(_masked(xs, masks, 0))
        if len(xs) > 1:
            share = 1 / emit.select(count > 0, count, 1)
            mean *= share
            mean += _sum(_masked([x - mean for x in xs], masks, 0)) * share  # as in `add`
        gaps = _masked([x - mean for x in xs], masks, 0)
        return self.merge(state, [mean, _sum([gap * gap for gap in gaps]), count])

    def add_along_where(self, state: State, xs: Sequence[Lanes], mask: Lanes) -> State:
        return self.add_where(state, xs, [mask] * len(xs))

    def step(self, state: State, x: Lanes, weight: Lanes) -> State:
        """Mean and squares after one more element. Lanes with one count share `weight`, 1/count."""
        gap = x - state[0]
        mean = apply("fma", gap, weight, state[0])
        return [mean, apply("fma", gap, x - mean, state[1])]

    def merge(self, a: State, b: State) -> State:
        count = a[2] + b[2]
        return self._join(a, b[0], b[1], b[2] / count.emit.select(count > 0, count, 1), count)

    def _join(self, a: State, mean: Lanes, squares: Lanes, share: Lanes, count: Lanes) -> State:
        gap = mean - a[0]
        moved = gap * share
        return [a[0] + moved, apply("fma", moved * a[2], gap, a[1] + squares), count]


class OnlineSoftmax(Reducer):
    """The state is (max, sum of exp(x - max)); the sum is rescaled as the max grows."""

    def start(self, emit: Emitter, dtype: DType, width: int) -> State:
        return [emit.constant(dtype.lowest, dtype, width), emit.constant(0, dtype, width)]

    def add(self, state: State, xs: Sequence[Lanes]) -> State:
        peak = apply("maximum", state[0], tree(lambda a, b: apply("maximum", a, b), xs))
        if len(xs) == 1 and not peak.emit.target.is_gpu:
            return [peak, self._with_one_more(state, xs[0])]
        shift = _finite(peak)
        fresh = _sum([apply("exp", x - shift) for x in xs])
        return [peak, apply("fma", state[1], apply("exp", state[0] - shift), fresh)]

    def _with_one_more(self, state: State, x: Lanes) -> Lanes:
        """Either the element or the old max is the new one, whose exponential is 1, or NaN."""
        gap = x - _finite(state[0])
        power = exponential.exp_beside_one(-abs(gap))
        return x.emit.select(gap > 0, apply("fma", state[1], power, (x - x) + 1), state[1] + power)

    def add_along(self, state: State, xs: Sequence[Lanes]) -> State:
        """All lanes share one max, which seldom grows, so a branch can skip the rescaling."""
        emit, (peak, total) = xs[0].emit, state

        def rescaled() -> State:
            (top,) = _MAX.across_lanes(_MAX.add([peak], xs))
            return [emit.splat(top, peak.width), total * apply("exp", peak - _finite(top))]

        grows = tree(lambda a, b: a | b, [~(x <= emit.extract(peak, 0)) for x in xs])
        peak, total = emit.patch(emit.any(grows), state, rescaled)
        shift = _finite(emit.extract(peak, 0))
        return [peak, total + _sum([exponential.exp_beside_one(x - shift) for x in xs])]

    def merge(self, a: State, b: State) -> State:
        peak = apply("maximum", a[0], b[0])
        shift = _finite(peak)
        return [peak, _sum([total * apply("exp", own - shift) for own, total in (a, b)])]


def _finite(peak: Lanes) -> Lanes:
    """While every element so far is -inf, subtracting the max would make NaN of them."""
    lowest = -peak.dtype.largest
    return peak.emit.select(peak < lowest, lowest, peak)


_MAX = Reducer("maximum", lambda dtype: dtype.lowest)
WELFORD = Welford("", lambda dtype: 0)
REDUCERS: dict[str, Reducer] = {
    "sum": Reducer("add", lambda dtype: 0),
    "prod": Reducer("mul", lambda dtype: 1),
    "max": _MAX,
    "min": Reducer("minimum", lambda dtype: dtype.highest),
    "welford": WELFORD,
    "softmax": OnlineSoftmax("", lambda dtype: dtype.lowest),
}
