"""Operands that lie in memory at even strides, and the routine of a tile that reads two of them."""

from typing import NamedTuple

from ....dialects.dtypes import I64, DType
from ....dialects.machines.cpus import LINE_BYTES
from ...emitter import casts
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import exact
from ..functions import Functions
from ..vector_loops import tail_mask
from .panels import Later
from .register_tiles import Sums, Tile


class Strided(NamedTuple):
    """The part of an operand that one tile reads. Python integers are built into its routine.

    A *line* is one of its rows or columns. If it has fewer `lines` than the tile, the last is read
    again for the rest. Where columns lie along vectors, the last vector is masked instead.
    """

    start: Pointer
    across: Lanes | int  # bytes from one line to the next, or from one such vector
    step: Lanes | int  # bytes
    lines: Lanes | int
    stored: DType  # of what is loaded: a word, or an element of a vector that is then widened
    ahead: int = 0  # steps or, in a dot tile, lines by which it is prefetched; long rows: a tile


def multiply(
    functions: Functions,
    tile: Tile,
    operands: list[Strided],
    counts: list[Lanes],
    sums: Sums,
    later: Later | None = None,
) -> None:
    """Call the module's routine for the tile. `counts` are those of its steps and of a chain's."""

    def build(pointers: list[Pointer], integers: list[Lanes]) -> None:
        readers = []
        for side, operand in enumerate(operands):
            across, step, lines = integers[3 * side : 3 * side + 3]
            own = operand._replace(start=pointers[side], across=across, step=step, lines=lines)
            readers.append(Reader(tile, own, is_left=side == 0))
        steps, chain, row_bytes, is_first = integers[6:10]
        if later:
            readers[1].later = Later(pointers[3], integers[10], later.lines)
        target = Sums(pointers[2], row_bytes, is_first.ne(0))
        tile.multiply(readers[0], readers[1], steps, chain, target)

    width = tile.columns if tile.is_dot else tile.columns * tile.arithmetic.lanes
    stem = f"{'dot' if tile.is_dot else 'tile'}.{tile.arithmetic.name}.{tile.rows}x{width}"
    variant = *((operand.stored, operand.ahead) for operand in operands), later and later.lines
    pointers = [*(operand.start for operand in operands), sums.start]
    integers = [n for operand in operands for n in (operand.across, operand.step, operand.lines)]
    integers += (*counts, sums.row_bytes, sums.is_first)
    if later:
        pointers.append(later.start)
        integers.append(later.rate)
    functions.call_routine(stem, variant, build, pointers, integers)


class Reader:
    """A `register_tiles.Source`."""

    def __init__(self, tile: Tile, operand: Strided, is_left: bool) -> None:
        self.tile, self.operand, emit = tile, operand, operand.start.emit
        self.count = tile.rows if is_left else tile.columns
        self.is_broadcast = is_left and not tile.is_dot
        self.is_vectors = not is_left and not tile.is_dot
        self.across, self.step, lines = (
            emit.constant(n, I64) if isinstance(n, int) else n
            for n in (operand.across, operand.step, operand.lines)
        )
        is_whole, lanes = lines.known is not None, tile.arithmetic.lanes
        self.starts = [operand.start]
        for line in range(1, self.count):
            is_there = is_whole or self.is_vectors
            number = line if is_there else emit.imin(exact("sub", lines, 1), line)
            self.starts.append(operand.start.at(exact("mul", self.across, number)))
        self.later: Later | None = None
        self.last_mask = None
        if self.is_vectors and not is_whole:
            self.last_mask = tail_mask(emit.constant((self.count - 1) * lanes, I64), lines, lanes)

    def read(self, line: int, step: Lanes, mask: Lanes | None) -> Lanes:
        arithmetic = self.tile.arithmetic
        pointer = self.starts[line].at(exact("mul", step, self.step)).view(self.operand.stored)
        if self.is_broadcast:
            return step.emit.splat(pointer.read(), arithmetic.lanes)
        if self.is_vectors and line == self.count - 1:
            mask = self.last_mask
        return casts.cast(pointer.read(arithmetic.lanes, mask), arithmetic.word)

    def prefetch(self, step: Lanes) -> None:
        operand = self.operand
        if self.later:
            self.later.prefetch(step)
        if not operand.ahead:
            return
        if self.is_vectors:
            start = operand.start.at((step + operand.ahead) * self.step)
            size = self.count * self.tile.arithmetic.lanes * operand.stored.bytes
            for offset in range(0, size, LINE_BYTES):
                start.at(offset).prefetch(1)
            return
        if self.is_broadcast and self.across.known == operand.stored.bytes:  # in a panel
            operand.start.at((step + operand.ahead) * self.step).prefetch(1)
            return
        if self.is_broadcast:  # a cache line lasts for many steps, so the lines take turns
            next_tile = step * self.step + self.across * self.count
            turns = 1 << (self.count - 1).bit_length()
            operand.start.at(next_tile + (step & turns - 1) * self.across).prefetch(2)
            return
        for start in self.starts:
            start.at(step * self.step + self.across * operand.ahead).prefetch(2)
