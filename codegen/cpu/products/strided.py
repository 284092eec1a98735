"""Operands that lie in memory at even strides, and the routine of a tile that reads two of them."""

from dataclasses import dataclass
from typing import NamedTuple

from ....dialects.dtypes import I64, DType
from ....dialects.machines.cpus import LINE_BYTES
from ...emitter import casts
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import exact
from ..functions import Functions
from ..vector_loops import tail_mask
from .register_tiles import Sums, Tile

Bytes = Lanes | int  # an integer is built into the routine that is given it


class Strided(NamedTuple):
    """The part of an operand that one tile reads. A *line* is one of its rows or columns.

    If it has fewer `lines` than the tile, the last is read again for the rest. In an operand of
    vectors they count elements, and the last vector is masked unless their number is built in.
    """

    start: Pointer
    across: Bytes  # from one line to the next, or in the right operand from one vector
    step: Bytes
    lines: Lanes | int
    stored: DType  # of what is loaded: a word, or in a dot tile an element that is then widened
    ahead: int = 0  # steps by which vectors are prefetched; other lines are by a tile, unless 0


def multiply(
    functions: Functions, tile: Tile, operands: tuple[Strided, Strided], *rest: Bytes, sums: Sums
) -> None:
    """Call the module's routine for the tile. The `rest` is `steps` and `chain`."""

    def build(*parameters: Pointer | Lanes) -> None:
        pointers = [x for x in parameters if isinstance(x, Pointer)]
        numbers = [x for x in parameters if isinstance(x, Lanes)]
        left, right = (
            Reader(tile, side == 0, Strided(pointers[side], *numbers[3 * side :][:3], *own[-2:]))  # type: ignore[arg-type]
            for side, own in enumerate(operands)
        )
        steps, chain, row_bytes, is_first = numbers[6:]
        tile.multiply(left, right, steps, chain, Sums(pointers[2], row_bytes, is_first.ne(0)))

    left, right = operands
    width = tile.columns if tile.is_dot else tile.columns * tile.arithmetic.lanes
    stem = f"{'dot' if tile.is_dot else 'tile'}.{tile.arithmetic.name}.{tile.rows}x{width}"
    variant = tile.unroll, *((x.stored, x.ahead) for x in operands)
    integers = [n for x in operands for n in (x.across, x.step, x.lines)]
    integers += (*rest, sums.row_bytes, sums.is_first)
    functions.call_routine(stem, variant, build, [left.start, right.start, sums.start], integers)


@dataclass
class Reader:
    """A `register_tiles.Source`."""

    tile: Tile
    is_left: bool
    operand: Strided

    def __post_init__(self) -> None:
        operand, emit = self.operand, self.operand.start.emit
        self.count = self.tile.rows if self.is_left else self.tile.columns
        self.across, self.step, lines = (
            emit.constant(n, I64) if isinstance(n, int) else n for n in operand[1:4]
        )
        self.is_vectors, self.mask = not (self.is_left or self.tile.is_dot), None
        self.starts = [operand.start]
        for line in range(1, self.count):
            is_whole = self.is_vectors or lines.known is not None
            number = line if is_whole else emit.imin(exact("sub", lines, 1), line)
            self.starts.append(operand.start.at(exact("mul", self.across, number)))
        if self.is_vectors and lines.known is None:
            lanes = self.tile.arithmetic.lanes
            self.mask = tail_mask(emit.constant((self.count - 1) * lanes, I64), lines, lanes)

    def read(self, line: int, step: Lanes, mask: Lanes | None) -> Lanes:
        arithmetic = self.tile.arithmetic
        pointer = self.starts[line].at(exact("mul", step, self.step)).view(self.operand.stored)
        if self.is_left and not self.tile.is_dot:
            return step.emit.splat(pointer.read(), arithmetic.lanes)
        if self.is_vectors and line == self.count - 1:
            mask = self.mask
        return casts.cast(pointer.read(arithmetic.lanes, mask), arithmetic.word)

    def prefetch(self, step: Lanes) -> None:
        if not self.operand.ahead:
            return
        if self.is_vectors:
            size = self.count * self.tile.arithmetic.lanes * self.operand.stored.bytes
            for k in range(self.tile.unroll):
                start = self.operand.start.at((step + (self.operand.ahead + k)) * self.step)
                for offset in range(0, size, LINE_BYTES):
                    start.at(offset).prefetch(1)
            return
        ahead = exact("add", exact("mul", step, self.step), exact("mul", self.across, self.count))
        if self.tile.is_dot:
            for start in self.starts:
                start.at(ahead).prefetch(2)
            return
        # A cache line lasts for many steps, so the tile's lines take turns.
        turns, unroll = 1 << (self.count - 1).bit_length(), self.tile.unroll
        each = max(turns * unroll * self.operand.stored.bytes // LINE_BYTES, 1)
        first = (step >> unroll.bit_length() - 1) * each & turns - 1
        for line in range(each):
            self.operand.start.at(ahead + (first + line) * self.across).prefetch(2)
