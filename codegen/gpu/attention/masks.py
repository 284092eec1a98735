"""Judges a whole tile of a mask from its corners, by interval arithmetic in the kernel.

    (i >= j) & (i - j < 256)        is nowhere true if i.high < j.low or i.low - j.high >= 256

So a tile is skipped, or runs without its mask, and no list of blocks has to be built beforehand.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ....dialects import sizes
from ....dialects.dtypes import BOOL
from ...emitter import functions
from ...emitter.casts import cast
from ...emitter.lanes import Lanes
from ...emitter.scope import Scope
from ...nests.nest import Scalar

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Interval(NamedTuple):
    """Integers wrap around. If `low` is then above `high`, the ends say nothing."""

    low: Lanes
    high: Lanes
    span: int  # the most that the ends differ by
    is_sound: Lanes


class Truth(NamedTuple):
    may: Lanes  # if this is false, it holds nowhere in the tile
    must: Lanes  # if this is true, it holds everywhere
    is_vague: bool = False  # the corners say nothing about a part of it


def terms_of(mask: Scalar) -> Iterator[Scalar]:
    """What the mask is the conjunction of, but for tests of whether a bias is -inf.

    Those are nearly always true, and would cost as much as the bias itself.
    """
    is_true = mask.kind == "constant" and mask.data
    if _function(mask) == "and":
        for side in mask.args:
            yield from terms_of(side)
    elif not is_true and not (_function(mask) == "ne" and mask.args[0].dtype.is_float):
        yield mask


def _function(scalar: Scalar) -> str | None:
    return scalar.data if scalar.kind == "elementwise" else None


def _both(a: Lanes, b: Lanes) -> Lanes:
    if a.known is None and b.known is None:
        return a & b
    known, other = (a, b) if a.known is not None else (b, a)
    return other if known.known else known


def _not(x: Lanes) -> Lanes:
    return ~x if x.known is None else x.emit.constant(not x.known, BOOL)


def _either(a: Lanes, b: Lanes) -> Lanes:
    return _not(_both(_not(a), _not(b)))


def _opposite(x: Truth) -> Truth:
    return Truth(_not(x.must), _not(x.may), x.is_vague)


def _conjunction(a: Truth, b: Truth) -> Truth:
    return Truth(_both(a.may, b.may), _both(a.must, b.must), a.is_vague or b.is_vague)


def _disjunction(a: Truth, b: Truth) -> Truth:
    return _opposite(_conjunction(_opposite(a), _opposite(b)))


class Corners:
    """`ranges` has the first position, the last and the most positions on each side of the tile."""

    def __init__(self, scope: Scope, ranges: dict[str, tuple[Lanes, Lanes, int]]) -> None:
        self.scope, self.emit, self.ranges = scope.at(), scope.emit, ranges
        self.true, self.false = (scope.emit.constant(x, BOOL) for x in (True, False))
        self.truth = functools.cache(self._truth)
        self.interval = functools.cache(self._interval)

    def of_all(self, terms: Iterable[Scalar]) -> Truth:
        return functools.reduce(_conjunction, map(self.truth, terms), Truth(self.true, self.true))

    def implied(self, scalar: Scalar, value: bool = True) -> dict[Scalar, bool]:
        """What is known all over a tile, once the corners have shown `scalar` to be `value`."""
        name, found = _function(scalar), {scalar: value}
        if name == "not":
            return found | self.implied(scalar.args[0], not value)
        if name in ("and", "or") and scalar.axes & self.ranges.keys():
            sides = [x for x in scalar.args if self.can_show(x, value)]
            if value == (name == "and") or len(sides) == 1:
                for side in sides:
                    found |= self.implied(side, value)
        return found

    def can_show(self, scalar: Scalar, value: bool = True) -> bool:
        truth = self.truth(scalar)
        return truth.must.known is not False if value else truth.may.known is not True

    def _truth(self, scalar: Scalar) -> Truth:
        name = _function(scalar)
        if not scalar.axes & self.ranges.keys():
            return Truth(self.scope.value(scalar), self.scope.value(scalar))
        if name == "not":
            return _opposite(self.truth(scalar.args[0]))
        if name in ("and", "or"):
            return (_conjunction if name == "and" else _disjunction)(*map(self.truth, scalar.args))
        if name == "where":
            condition, first, second = map(self.truth, scalar.args)
            otherwise = _conjunction(_opposite(condition), second)
            return _disjunction(_conjunction(condition, first), otherwise)
        if name in _COMPARISONS:
            a, b = map(self.interval, scalar.args)
            if a and b:
                may, must, _ = _compared(name, a, b)
                is_sound = _both(a.is_sound, b.is_sound)
                return Truth(_either(may, _not(is_sound)), _both(must, is_sound))
        return Truth(self.true, self.false, is_vague=True)

    def _interval(self, scalar: Scalar) -> Interval | None:
        if scalar.dtype.kind != "signed":
            return None
        if not scalar.axes & self.ranges.keys():
            return Interval(self.scope.value(scalar), self.scope.value(scalar), 0, self.true)
        operands = [x for x in map(self.interval, scalar.args) if x]
        ends = self._ends(scalar, *operands) if len(operands) == len(scalar.args) else None
        if ends is None or ends[2] > scalar.dtype.highest:
            return None
        is_sound = functools.reduce(_both, (x.is_sound for x in operands), ends[0] <= ends[1])
        return Interval(*ends, is_sound)

    def _ends(self, scalar: Scalar, *operands: Interval) -> tuple[Lanes, Lanes, int] | None:
        emit, name = self.emit, _function(scalar) or scalar.kind
        match name, operands:
            case "index", ():
                return self._ends_of_index(scalar)
            case "cast", (x,):
                return cast(x.low, scalar.dtype), cast(x.high, scalar.dtype), x.span
            case "neg", (x,):
                return -x.high, -x.low, x.span
            case "abs", (x,):  # that of the lowest integer is negative, and makes the ends cross
                low, high = emit.imax(emit.imax(x.low, -x.high), 0), emit.imax(-x.low, x.high)
                return low, emit.select(x.low.eq(scalar.dtype.lowest), x.low, high), x.span
            case "add", (a, b):
                return a.low + b.low, a.high + b.high, a.span + b.span
            case "sub", (a, b):
                return a.low - b.high, a.high - b.low, a.span + b.span
            case "minimum" | "maximum", (a, b):
                pick = functools.partial(functions.apply, name)
                return pick(a.low, b.low), pick(a.high, b.high), max(a.span, b.span)
            case "mul" | "floordiv" | "truncdiv", (a, b) if b.span == 0 and (b.low.known or 0) > 0:
                low, high = (functions.apply(name, end, b.low) for end in (a.low, a.high))
                return low, high, a.span * (int(b.low.known or 0) if name == "mul" else 1)
        return None

    def _ends_of_index(self, scalar: Scalar) -> tuple[Lanes, Lanes, int] | None:
        lows, highs, span = {}, {}, 0
        for name, (first, last, count) in self.ranges.items():
            slope = sizes.slope(scalar.exprs[0], name)
            if not isinstance(slope, int) or scalar.needs:
                return None
            lows[name], highs[name] = (first, last) if slope >= 0 else (last, first)
            span += abs(slope) * count
        return self.scope.at(**lows).value(scalar), self.scope.at(**highs).value(scalar), span


def _compared(name: str, a: Interval, b: Interval) -> Truth:
    if name == "lt":
        return Truth(a.low < b.high, a.high < b.low)
    if name == "gt":
        return _compared("lt", b, a)
    if name == "ne":
        return _disjunction(_compared("lt", a, b), _compared("gt", a, b))
    return _opposite(_compared({"le": "gt", "ge": "lt", "eq": "ne"}[name], a, b))
