"""Tiles that find their operands through tables of offsets.

An element of the patch lies at the offset of its position plus that of its channel and tap. A tile
takes its rows from one of those tables and its steps from the other. So one routine serves every
stride, dilation and layout, and the filter's gradient only swaps the tables.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ....dialects.dtypes import I32, I64
from ....dialects.machines.cpus import LINE_BYTES
from ...emitter import casts, control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ..functions import Functions, varying
from ..products.panels import Later
from ..products.register_tiles import Sums, Tile

LEFT, RIGHT = 0, 1  # an entry has an offset for each operand
ENTRY_BYTES = 8
SPARE_ENTRIES = 16  # after the last, for the rows of a tile that reaches past it
_AXES = 4


class Table(NamedTuple):
    start: Pointer

    def offset(self, entry: Lanes | int, side: int) -> Lanes:
        return casts.cast(self.start.view(I32).at(entry * 2 + side).read(), I64)

    def from_entry(self, entry: Lanes) -> "Table":
        return Table(self.start.at(entry * ENTRY_BYTES))

    def fill(
        self,
        functions: Functions,
        side: int,
        counts: Sequence[Lanes | int],
        strides: Sequence[Lanes | int],
        first: Lanes | int = 0,
    ) -> None:
        """With the offsets of a block that has such `counts` and `strides`, in row-major order."""
        emit = self.start.emit
        axes = [x for x in zip(counts, strides, strict=True) if not _is_one(x[0])]
        numbers = [first, *(n for axis in [(1, 0)] * (_AXES - len(axes)) + axes for n in axis)]
        integers = varying(emit, numbers)
        functions.call_routine("offsets", (), _fill, [self.start.view(I32).at(side)], integers)


def _is_one(count: Lanes | int) -> bool:
    return (count if isinstance(count, int) else count.known) == 1


def _fill(pointers: list[Pointer], integers: list[Lanes]) -> None:
    table, (first, *numbers) = pointers[0].view(I32), integers
    emit = table.emit

    def axes(rest: list[Lanes], offset: Lanes, entry: Lanes) -> list[Lanes]:
        if not rest:
            table.at(entry * 2).write(casts.cast(offset, I32))
            return [entry + 1]
        count, stride, *inner = rest
        return control.loop(
            emit, I64, (0, count, 1), lambda i, at: axes(inner, offset + i * stride, at[0]), [entry]
        )

    (end,) = axes(numbers, first, emit.constant(0, I64))
    axes([emit.constant(SPARE_ENTRIES, I64), emit.constant(0, I64)], first, end)


class Indexed(NamedTuple):
    """Some rows of the left operand, by as many columns of the right as one tile has."""

    left: Pointer
    right: Pointer
    rows: Table
    steps: Table
    row_count: Lanes
    step_count: Lanes
    chain: Lanes
    later: Later | None = None


def multiply(
    functions: Functions, tile: Tile, given: Indexed, sums: Sums, is_depthwise: bool, ahead: int
) -> None:
    """Call the module's routine, which runs the tile down all the rows."""

    def build(pointers: list[Pointer], integers: list[Lanes]) -> None:
        left, right, rows, steps, target = pointers[:5]
        row_count, step_count, chain, row_bytes, is_first = integers[:5]

        def strip(row: Lanes, _: list[Lanes]) -> None:
            own = Table(rows).from_entry(row)
            starts = [left.at(own.offset(line, LEFT)) for line in range(tile.rows)]
            width = tile.arithmetic.lanes * tile.arithmetic.word.bytes
            columns = [right.at(column * width) for column in range(tile.columns)]
            later = given.later and Later(pointers[5], integers[5], given.later.lines)
            later = later and later.of_strip(row.emit.udiv(row, tile.rows), step_count)
            tile.multiply(
                _Reader(tile, starts, Table(steps), LEFT, is_broadcast=not is_depthwise),
                _Reader(tile, columns, Table(steps), RIGHT, ahead=ahead, later=later),
                step_count,
                chain,
                Sums(target.at(row * row_bytes), row_bytes, is_first.ne(0)),
            )

        control.loop(left.emit, I64, (0, row_count, tile.rows), strip)

    kind, width = "depthwise" if is_depthwise else "indexed", tile.columns * tile.arithmetic.lanes
    pointers = [given.left, given.right, given.rows.start, given.steps.start, sums.start]
    integers = [given.row_count, given.step_count, given.chain, sums.row_bytes, sums.is_first]
    stem = f"{kind}.{tile.arithmetic.name}.{tile.rows}x{width}"
    if given.later:
        pointers.append(given.later.start)
        integers.append(given.later.rate)
    functions.call_routine(
        stem, (ahead, given.later and given.later.lines), build, pointers, integers
    )


class _Reader(NamedTuple):
    """A `register_tiles.Source`."""

    tile: Tile
    starts: list[Pointer]
    steps: Table
    side: int
    is_broadcast: bool = False
    ahead: int = 0
    later: Later | None = None

    def read(self, line: int, step: Lanes, mask: Lanes | None) -> Lanes:
        arithmetic = self.tile.arithmetic
        pointer = self.starts[line].at(self.steps.offset(step, self.side)).view(arithmetic.word)
        if self.is_broadcast:
            return step.emit.splat(pointer.read(), arithmetic.lanes)
        return pointer.read(arithmetic.lanes)

    def prefetch(self, step: Lanes) -> None:
        if self.later:
            self.later.prefetch(step)
        if self.ahead:
            start = self.starts[0].at(self.steps.offset(step + self.ahead, self.side))
            for offset in range(
                0, len(self.starts) * step.emit.target.vector_bits // 8, LINE_BYTES
            ):
                start.at(offset).prefetch(1)
