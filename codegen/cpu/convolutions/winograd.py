"""Winograd's transforms, by which (m + 2)^2 products give an m x m tile of a 3x3 convolution."""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from ....dialects.cook_toom import Matrix, matrix
from ....dialects.dtypes import BOOL, I64, U8
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ..functions import Functions, varying
from ..products.arithmetic import Arithmetic
from .tables import Table
from .workspace import Planes


class Grids(NamedTuple):
    """Small squares of places, each of which holds some vectors. A table says where they start."""

    start: Pointer
    table: Table
    side: int  # of the table's entries
    down: Lanes | int
    across: Lanes | int
    squares: Lanes
    vectors: Lanes


class Transforms:
    """`memory` is the thread's workspace. A square goes to the row of its number in each plane."""

    def __init__(
        self, functions: Functions, arithmetic: Arithmetic, side: int, memory: Pointer
    ) -> None:
        self.functions, self.arithmetic, self.side = functions, arithmetic, side
        self.memory, self.emit = memory, memory.emit

    def to_planes(
        self, name: str, grids: Grids, planes: Planes, flag: Pointer | None = None
    ) -> None:
        """A `flag` is set to whether the middle rows of all the squares hold only integers."""
        self._call(_Transform(self.arithmetic, self.side, name, False), grids, planes, flag)

    def from_planes(self, name: str, planes: Planes, grids: Grids, flag: Pointer) -> None:
        """The `flag` is set to whether any result is an infinity or a NaN."""
        self._call(_Transform(self.arithmetic, self.side, name, True), grids, planes, flag)

    def _call(self, own: "_Transform", grids: Grids, planes: Planes, flag: Pointer | None) -> None:
        def build(pointers: list[Pointer], integers: list[Lanes]) -> None:
            (start, table, first_plane, *flags), (down, across, *counts, plane, row) = (
                pointers,
                integers,
            )
            given = Grids(start, Table(table), grids.side, down, across, counts[0], counts[1])
            own.build(given, first_plane, plane, row, flags[0] if flags else None)

        pointers = [grids.start, grids.table.start, self.memory.at(planes.start)]
        if flag:
            pointers.append(flag)
        numbers = grids.down, grids.across, grids.squares, grids.vectors, planes.plane, planes.row
        direction = "to" if own.is_inverse else "from"
        stem = f"winograd{self.side}.{self.arithmetic.name}.{direction}_{own.name}"
        variant = grids.side, flag is None
        self.functions.call_routine(stem, variant, build, pointers, varying(self.emit, numbers))


class _Transform(NamedTuple):
    arithmetic: Arithmetic
    side: int
    name: str
    is_inverse: bool

    def build(
        self, grids: Grids, planes: Pointer, plane: Lanes, row: Lanes, flag: Pointer | None
    ) -> None:
        emit, word, lanes = planes.emit, self.arithmetic.word, self.arithmetic.lanes
        weights = matrix(self.name, self.side)
        points, places = len(weights), len(weights[0])
        apply = functools.partial(self._gather if self.is_inverse else self._spread, weights)

        def vector(corner: Pointer, in_planes: Pointer, tally: Lanes) -> Lanes:
            """The tally stays 0 until it meets a fraction, or a result that is not finite."""
            source = _Square(corner.view(word), grids.down, grids.across, places)
            target = _Square(in_planes.view(word), plane * points, plane, points)
            if self.is_inverse:
                source, target = target, source
            given = [[place.read(lanes) for place in line] for line in source.rows()]
            if flag and not self.is_inverse:
                tally = sum((abs(_fraction(x)) for x in given[1]), start=tally)
            for column, line in zip(
                zip(*map(apply, given), strict=True), target.columns(), strict=True
            ):
                results = apply(list(column))
                for place, result in zip(line, results, strict=True):
                    place.write(result)
                if self.is_inverse:  # a sum of finite numbers that overflows costs only time
                    tally += sum(results[1:], start=results[0]) * 0
            return tally

        def square(number: Lanes, carried: list[Lanes]) -> list[Lanes]:
            corner = grids.start.at(grids.table.offset(number, grids.side))

            def step(offset: Lanes, carried: list[Lanes]) -> list[Lanes]:
                offset = control.opaque(offset)
                return [vector(corner.at(offset), planes.at(number * row + offset), carried[0])]

            width = lanes * word.bytes
            return control.loop(emit, I64, (0, grids.vectors * width, width), step, carried)

        zeros = emit.constant(0, word, lanes)
        (tally,) = control.loop(emit, I64, (0, grids.squares, 1), square, [zeros])
        if flag:
            has_met = emit.any(tally.ne(0))
            flag.view(BOOL).write(has_met if self.is_inverse else ~has_met)

    def _spread(self, weights: Matrix, xs: list[Lanes]) -> list[Lanes]:
        """`weights @ xs`. A point and its negative share their even and their odd terms."""
        first, *paired, last = weights
        found = [self._sum(first, xs)]
        for row in paired[::2]:
            even = self._sum(row[::2], xs[::2])
            scale = next(weight for weight in reversed(row[1::2]) if weight)
            odd = self._sum([weight / scale for weight in row[1::2]], xs[1::2])
            found += (self._sum((Fraction(1), sign * scale), [even, odd]) for sign in (1, -1))
        return [*found, self._sum(last, xs)]

    def _gather(self, weights: Matrix, xs: list[Lanes]) -> list[Lanes]:
        """`xs @ weights`, for which a point and its negative are first added and subtracted."""
        pairs = list(zip(xs[1:-1:2], xs[2:-1:2], strict=True))
        both = [a + b for a, b in pairs], [a - b for a, b in pairs]
        return [
            self._sum((column[0], *column[1:-1:2], column[-1]), [xs[0], *both[power % 2], xs[-1]])
            for power, column in enumerate(zip(*weights, strict=True))
        ]

    def _sum(self, weights: Sequence[Fraction], xs: Sequence[Lanes]) -> Lanes:
        """A weight of 0 leaves its term out, and one of 1 saves a multiplication."""
        terms = sorted(
            (term for term in zip(weights, xs, strict=True) if term[0]), key=lambda t: t[0] != 1
        )
        (weight, total), *others = terms
        total = total if weight == 1 else total * float(weight)
        for weight, x in others:
            if abs(weight) == 1:
                total = total + x if weight == 1 else total - x
            else:
                factor = x.emit.constant(float(weight), x.dtype, x.width)
                total = self.arithmetic.multiply_add(total, factor, x)
        return total


def _fraction(x: Lanes) -> Lanes:
    """Its distance from an integer. Adding so large a number rounds it, on any processor."""
    large = 1.5 * 2.0 ** (52 if x.dtype.bits == 64 else 23)
    return x - (x + large - large)


class _Square(NamedTuple):
    """Each address is derived from the one before, or LLVM would keep them all on the stack."""

    corner: Pointer
    down: Lanes | int
    across: Lanes | int
    side: int

    def rows(self) -> list[list[Pointer]]:
        return [self._line(start, self.across) for start in self._line(self.corner, self.down)]

    def columns(self) -> list[list[Pointer]]:
        return [self._line(start, self.down) for start in self._line(self.corner, self.across)]

    def _line(self, start: Pointer, step: Lanes | int) -> list[Pointer]:
        found = [start]
        while len(found) < self.side:
            found.append(found[-1].view(U8).at(step).view(start.dtype))
        return found
