"""The one generator of register tiles, for any vectors and any number of registers.

With 32 registers of 16 lanes, a tile of 8 rows by 3 vectors keeps 24 sums. Each step loads three
vectors of the right operand and broadcasts eight words of the left, for 24 multiply-adds.

In a *dot* tile both operands lie along the inner axis. Each sum is then one element of the result,
spread over the lanes of a vector.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ....dialects.dtypes import I64
from ....dialects.machines.cpus import LINE_BYTES
from ....dialects.sizes import Size
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import exact
from ..vector_loops import Span, tail_mask
from .arithmetic import Arithmetic

Steps = Callable[[Span, list[Lanes]], list[Lanes]]  # adds a span of them to the totals


class Source(Protocol):
    """Where a tile gets one of its operands."""

    def read(self, line: int, step: Lanes, mask: Lanes | None) -> Lanes:
        """The vector of words for one of the tile's rows or columns, from `step` on."""

    def prefetch(self, step: Lanes) -> None:
        """Ask for a little of what a later tile will read."""


class Sums(NamedTuple):
    """The tile's place in memory. With `is_first`, what is there does not count."""

    start: Pointer
    row_bytes: Lanes
    is_first: Lanes


@dataclass(frozen=True)
class Tile:
    arithmetic: Arithmetic
    rows: int
    columns: int  # vectors, or in a dot tile elements
    is_dot: bool = False
    # It may cut the steps of a chain into stretches, and prepare the right operand for each.
    in_stretches: Callable[[Span, Steps, list[Lanes]], list[Lanes]] | None = None

    def multiply(self, left: Source, right: Source, steps: Lanes, chain: Lanes, sums: Sums) -> None:
        """Add `steps` words of the product to `sums`, in chains of `chain` words."""
        emit = steps.emit

        def one_chain(start: Lanes, _: list[Lanes]) -> None:
            totals = self._chain(left, right, start, emit.imin(exact("add", start, chain), steps))
            rows = self._across_lanes(totals) if self.is_dot else self._rows(totals)
            _add_to(sums, rows, sums.is_first & start.eq(0))

        if not self.is_dot:  # sums that wait for a later block have left the first caches
            for row in range(self.rows):
                start = sums.start.at(exact("mul", sums.row_bytes, row))
                for offset in range(0, self.columns * emit.target.vector_bits // 8, LINE_BYTES):
                    start.at(offset).prefetch(1)
        control.loop(emit, I64, (0, emit.imax(steps, 1), chain), one_chain)

    def _chain(self, left: Source, right: Source, start: Lanes, stop: Lanes) -> list[Lanes]:
        """The loop is not unrolled: LLVM would then load far ahead, and spill sums."""
        arithmetic, emit, lanes = self.arithmetic, start.emit, self.arithmetic.lanes

        def whole(step: Lanes, totals: list[Lanes]) -> list[Lanes]:
            left.prefetch(step)
            right.prefetch(step)
            return self._step(left, right, step, None, totals)

        def masked(step: Lanes, totals: list[Lanes]) -> list[Lanes]:
            return self._step(left, right, step, tail_mask(step, stop, lanes), totals)

        def stretch(span: Span, totals: list[Lanes]) -> list[Lanes]:
            return control.loop(emit, I64, (*span, 1), whole, totals)

        count = (self.rows + arithmetic.is_offset) * self.columns
        totals = [emit.constant(0, arithmetic.total, lanes)] * count
        if self.is_dot:
            end = exact("add", start, exact("sub", stop, start) & -lanes)
            totals = control.loop(emit, I64, (start, end, lanes), whole, totals)
            totals = control.loop(emit, I64, (end, stop, lanes), masked, totals)
        elif self.in_stretches:
            totals = self.in_stretches((start, stop), stretch, totals)
        else:
            totals = stretch((start, stop), totals)
        if arithmetic.is_offset:
            totals, excess = totals[: -self.columns], totals[-self.columns :]
            totals = [x - excess[i % self.columns] for i, x in enumerate(totals)]
        return totals

    def _step(
        self, left: Source, right: Source, step: Lanes, mask: Lanes | None, totals: list[Lanes]
    ) -> list[Lanes]:
        """If the left is offset, one more row, of zeros, finds what that adds to each sum."""
        arithmetic, found = self.arithmetic, list[Lanes]()
        vectors = [right.read(column, step, mask) for column in range(self.columns)]
        zeros = step.emit.constant(0, arithmetic.word, arithmetic.lanes)
        for row in range(len(totals) // self.columns):
            x = arithmetic.offset(left.read(row, step, mask) if row < self.rows else zeros)
            own = totals[row * self.columns : (row + 1) * self.columns]
            found += (arithmetic.multiply_add(t, x, y) for t, y in zip(own, vectors, strict=True))
        return found

    def _rows(self, items: list[Lanes]) -> list[list[Lanes]]:
        return [items[row * self.columns : (row + 1) * self.columns] for row in range(self.rows)]

    def _across_lanes(self, totals: list[Lanes]) -> list[list[Lanes]]:
        emit, lanes = totals[0].emit, self.arithmetic.lanes
        packed = across_lanes(totals, operator.add)
        scalars = [emit.extract(packed[i // lanes], i % lanes) for i in range(len(totals))]
        return [[emit.pack(row)] for row in self._rows(scalars)]


def edge_widths(full: int, extent: Size, lanes: int) -> list[int]:
    """The vectors of each variant that tiles of `full` vectors need to cover an axis."""
    if not isinstance(extent, int):
        return list(range(full, 0, -1))
    whole, rest = divmod(-(-extent // lanes), full)
    return [width for width, is_used in ((full, whole), (rest, rest)) if is_used]


def across_lanes(vectors: Sequence[Lanes], add: Callable[[Lanes, Lanes], Lanes]) -> list[Lanes]:
    """Vectors whose lanes are the sums of these, in order.

    Each round adds the two halves of what is left of every sum, and so fits two vectors into one.
    A sum's additions are the same wherever in the list it stands.
    """
    emit, lanes = vectors[0].emit, vectors[0].width
    found, size = list(vectors), lanes
    while size > 1:
        half = size // 2
        low = [first + i for first in range(0, 2 * lanes, size) for i in range(half)]
        high = [lane + half for lane in low]
        pairs = zip(found[::2], [*found[1::2], found[-1]], strict=False)
        found = [add(emit.shuffle(a, b, low), emit.shuffle(a, b, high)) for a, b in pairs]
        size = half
    return found


def _add_to(sums: Sums, rows: list[list[Lanes]], is_first: Lanes) -> None:
    places = []
    for number, row in enumerate(rows):
        start = sums.start.at(exact("mul", sums.row_bytes, number)).view(row[0].dtype)
        places += [(start.at(i * x.width), x) for i, x in enumerate(row)]
    with control.when(is_first):
        for place, x in places:
            place.write(x)
    with control.when(~is_first):
        for place, x in places:
            place.write(place.read(x.width) + x)
