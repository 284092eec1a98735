"""Multiplies one block of each operand: strip by strip, and each strip tile by tile."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ....dialects.dtypes import I64
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import Scope
from ..accesses import transposes
from ..functions import Functions
from ..vector_loops import Span
from . import strided
from .epilogue import Epilogue
from .factors import is_lhs
from .inlined import InlinedLines, InlinedVectors
from .packing import Factor, Slot
from .panels import Later
from .register_tiles import Source, Sums, Tile, edge_widths
from .schedule import Blocked
from .workspace import Workspace


class Block(NamedTuple):
    """Rows are the left operand's and columns the right one's."""

    scope: Scope  # which knows the batch
    rows: Span
    columns: Span
    steps: Span  # its elements of the inner axis ...
    inner: Span  # ... and the item's
    is_deep: Lanes | None  # whether those differ; None if they never do


class _Lines(NamedTuple):
    """The rows or the columns of one tile, among those that are packed."""

    own: Span
    packed: Span


def in_pieces(span: Span, size: Lanes | int, body: Callable[[Span], None]) -> None:
    emit = span[0].emit

    def piece(start: Lanes, _: list[Lanes]) -> None:
        start = control.opaque(start)
        body((start, control.opaque(emit.imin(start + size, span[1]))))

    control.loop(emit, I64, (*span, size), piece)


class Strips:
    """`memory` is the thread's workspace, which has the `layout`."""

    def __init__(
        self,
        epilogue: Epilogue,
        schedule: Blocked,
        layout: Workspace,
        memory: Pointer,
        functions: Functions,
    ) -> None:
        scope = epilogue.top
        assert scope.nest.products is not None
        self.emit, self.products, self.epilogue = scope.emit, scope.nest.products, epilogue
        self.schedule, self.layout = schedule, layout
        self.memory, self.functions = memory, functions
        self.arithmetic, self.factors = layout.arithmetic, []
        for nest, packing, start in zip(
            self.products.factors, schedule.packing, layout.packed, strict=True
        ):
            is_left = is_lhs(nest) != schedule.swapped
            slot = Slot(
                packing=packing,
                is_left=is_left,
                is_dot=self.products.is_dot,
                packed=memory.at(start),
                staging=memory.at(layout.staging),
                row_bytes=layout.packed_row,
                panel_lines=layout.units.panel if is_left else schedule.tile[1],
                panel_bytes=layout.left_panel if is_left else layout.right_panel,
                prefetch_level=schedule.prefetch_level,
                steps_ahead=schedule.steps_ahead,
            )
            self.factors.append(Factor(scope, nest, self.arithmetic, slot))
        self.lefts = [factor for factor in self.factors if factor.is_left]
        self.rights = [factor for factor in self.factors if not factor.is_left]

    def multiply(self, block: Block) -> None:
        for factor in self.rights:
            factor.pack(factor.scope(block.scope), block.columns, block.steps, self.functions)

        def packed(rows: Span) -> None:
            for factor in self.lefts:
                factor.pack(factor.scope(block.scope), rows, block.steps, self.functions)
            in_pieces(rows, self.layout.units.finished, lambda own: self._finish(block, own, rows))

        if any(factor.is_packed for factor in self.lefts):
            in_pieces(block.rows, self.schedule.packed_rows, packed)
        else:
            packed(block.rows)

    def _constant(self, number: int) -> Lanes:
        return self.emit.constant(number, I64)

    def _finish(self, block: Block, rows: Span, packed: Span) -> None:
        """Multiply some of the packed rows. After the last block, run the epilogue on them."""
        layout, (height, width) = self.layout, self.schedule.tile
        sums, is_last = [self.memory.at(start) for start in layout.sums], None
        if block.is_deep is not None:  # else each strip can take the place of the one before
            offset = self.emit.select(block.is_deep, (rows[0] - block.rows[0]) * layout.sums_row, 0)
            sums, is_last = [start.at(offset) for start in sums], block.steps[1].eq(block.inner[1])

        def tile(strip: Span, columns: Span) -> None:
            if self.epilogue.prefetched and not self.schedule.swapped:
                with control.when(is_last):
                    self.epilogue.prefetch(block.scope, strip, columns[0], width)
            offset = (strip[0] - rows[0]) * layout.sums_row
            offset += (columns[0] - block.columns[0]) * self.arithmetic.total.bytes
            sides = _Lines(strip, packed), _Lines(columns, block.columns)
            self._tiles(block, sides, [start.at(offset) for start in sums])

        def strip(own: Span) -> None:
            in_pieces(block.columns, width, lambda columns: tile(own, columns))

        if not self.schedule.swapped:
            strip(rows)
            with control.when(is_last):
                self.epilogue.run(block.scope, rows, block.columns, sums, layout.sums_row)
            return
        in_pieces(rows, height, strip)
        with control.when(is_last):
            turned = self._transposed(sums, rows, block.columns)
            self.epilogue.run(block.scope, block.columns, rows, turned, layout.transposed_row)

    def _transposed(self, sums: list[Pointer], rows: Span, columns: Span) -> list[Pointer]:
        layout, lanes, word = self.layout, self.arithmetic.lanes, self.arithmetic.total.bytes
        targets = [self.memory.at(start) for start in layout.transposed]
        across, stride = self._constant(layout.sums_row), self._constant(layout.transposed_row)
        length = columns[1] - columns[0] + (lanes - 1) & -lanes

        def band(row: Lanes, _: list[Lanes]) -> None:
            for start, target in zip(sums, targets, strict=True):
                own = transposes.Rows(start.at(row * across), across, self._constant(lanes), length)
                transposes.transpose_rows(self.functions, own, target.at(row * word), stride, word)

        control.loop(self.emit, I64, (0, rows[1] - rows[0], lanes), band)
        return targets

    def _tiles(self, block: Block, sides: tuple[_Lines, _Lines], sums: list[Pointer]) -> None:
        """One tile of each product. At the right edge that is a variant with fewer vectors."""
        widths, columns = self._tile_widths(), sides[1].own
        vectors = self.emit.ceildiv(columns[1] - columns[0], self.arithmetic.lanes)
        row_bytes = self._constant(self.layout.sums_row)
        is_first = block.steps[0].eq(block.inner[0])
        for width in widths:
            tile = Tile(self.arithmetic, self.schedule.tile[0], width, self.products.is_dot)
            with control.when(vectors.eq(width) if len(widths) > 1 else None):
                for pair, start in zip(self.products.pairs, sums, strict=True):
                    factors = [self.factors[i] for i in pair]
                    if self.schedule.swapped:
                        factors.reverse()
                    self._tile(block, tile, factors, sides, Sums(start, row_bytes, is_first))

    def _tile_widths(self) -> list[int]:
        if self.products.is_dot:
            return [self.schedule.tile[1]]
        lanes = self.arithmetic.lanes
        return edge_widths(self.schedule.tile[1] // lanes, self.rights[0].free.extent, lanes)

    def _tile(
        self, block: Block, tile: Tile, factors: list[Factor], sides: tuple[_Lines, ...], sums: Sums
    ) -> None:
        """A call of the tile's routine, unless it has a factor to compute."""
        steps, group = block.steps, self.arithmetic.group
        count = self.emit.ceildiv(steps[1] - steps[0], group)
        chain = self._constant(self.products.chain // group)
        operands: list[strided.Strided | Source] = []
        for factor, lines, size in zip(factors, sides, (tile.rows, tile.columns), strict=True):
            scope = factor.scope(block.scope)
            if factor.placement != "inline":
                operands.append(factor.strided(scope, lines.packed, lines.own[0], steps, size))
            elif tile.is_dot:
                operands.append(InlinedLines(factor, scope, lines.own, steps, size))
            else:
                operands.append(vectors := InlinedVectors(factor, scope, lines.own, steps, size))
                tile = replace(tile, in_stretches=vectors.in_groups)
        in_memory = [x for x in operands if isinstance(x, strided.Strided)]
        if len(in_memory) == len(operands):
            later = self._later(block, factors[1], sides, in_memory[1].step, count)
            strided.multiply(self.functions, tile, in_memory, [count, chain], sums, later)
            return
        sources = [
            strided.Reader(tile, x, factor.is_left) if isinstance(x, strided.Strided) else x
            for x, factor in zip(operands, factors, strict=True)
        ]
        tile.multiply(sources[0], sources[1], count, chain, sums)

    def _later(
        self,
        block: Block,
        right: Factor,
        sides: tuple[_Lines, ...],
        step: Lanes | int,
        count: Lanes,
    ) -> Later | None:
        """The panel that takes this one's place in the next block: further down, or else across."""
        if not (self.schedule.lookahead and right.placement == "direct"):
            return None
        emit, height, (rows, columns) = self.emit, self.schedule.tile[0], sides
        is_last = block.steps[1].eq(block.inner[1])
        column = columns.own[0] + emit.select(is_last, block.columns[1] - block.columns[0], 0)
        first = emit.select(is_last, block.inner[0], block.steps[1])
        start = right.address(right.scope(block.scope), column, first)
        strips = emit.ceildiv(block.rows[1] - block.rows[0], height)
        rate = emit.ceildiv(self._constant(0) + step, strips)
        number = emit.udiv(rows.own[0] - block.rows[0], height)
        return Later(start, rate, self.schedule.lookahead).of_strip(number, count)
