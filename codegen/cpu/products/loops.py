"""Builds the loops over a product's items, blocks, strips and tiles. The package shows them."""

from collections.abc import Callable
from typing import NamedTuple

from ....dialects import sizes
from ....dialects.dtypes import I64, U8
from ....dialects.machines import Cpu
from ....dialects.sizes import Size
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import Scope, unflatten
from ...nests.nest import INNER_PART
from .. import transposes
from ..functions import Functions
from ..memory import CpuMemory
from ..vector_loops import Span
from . import items, strided
from .epilogue import Epilogue
from .packing import Factor, Inlined
from .register_tiles import Source, Sums, Tile
from .schedule import Blocked
from .workspace import Workspace

_ROW_START = 1024  # multiply-adds that a row of the result costs an item, whose lines it shares


class _Block(NamedTuple):
    scope: Scope  # which knows the batch
    rows: Span
    columns: Span
    steps: Span  # its elements of the inner axis ...
    inner: Span  # ... and the item's
    is_deep: Lanes | None  # whether those differ; None if they never do


_Part = tuple[Factor, Span, Span]  # a factor, its packed lines, and a tile's lines


class ProductLoops:
    """Rows are the left operand's and columns the right one's. All indices here have 64 bits."""

    def __init__(
        self, scope: Scope, schedule: Blocked, functions: Functions, workspaces: Pointer, team: Span
    ) -> None:
        nest, machine = scope.nest, scope.emit.target.machine
        assert nest.products and isinstance(machine, Cpu) and isinstance(scope.memory, CpuMemory)
        self.top, self.emit, self.nest, self.products = scope, scope.emit, nest, nest.products
        self.schedule, self.functions, self.team = schedule, functions, team
        self.machine, self.layout = machine, Workspace(nest, schedule, machine)
        self.workspaces = workspaces.view(U8)
        self.memory = self.workspaces.at(team[0] * self.layout.size)
        self.arithmetic, self.units = self.layout.arithmetic, self.layout.units
        count = len(self.products.factors)
        self.factors = [Factor(scope, i, schedule, self.layout, self.memory) for i in range(count)]
        self.lefts = [factor for factor in self.factors if factor.is_left]
        self.rights = [factor for factor in self.factors if not factor.is_left]
        self.height, self.width = self.lefts[0].free.extent, self.rights[0].free.extent
        self.epilogue = Epilogue(scope, scope.memory, schedule, self.units.rows)

    def build(self) -> None:
        emit, scope, batch = self.emit, self.top, self.nest.axes[:-2]
        rows = self._side(self.height, self.epilogue.part_rows, self.rights, self.schedule.swapped)
        columns = self._side(self.width, self.units.columns, self.lefts, not self.schedule.swapped)
        matrices = self._size(sizes.product(axis.extent for axis in batch))
        least = self._ceildiv(columns.units, self.schedule.columns // self.units.columns)
        down, across = items.grid(self.functions, self.team[1], matrices, rows, columns, least)
        pieces = self._pieces(rows, down)

        def item(number: Lanes) -> None:
            place = []
            for count in (pieces, across, down):
                place.append(emit.urem(number, count))
                number = emit.udiv(number, count)
            index = unflatten(scope, number, [axis.extent for axis in batch])
            self._item(
                scope.at(**{axis.name: i for axis, i in zip(batch, index, strict=True)}),
                self._range(rows, place[2] * pieces + place[0], down * pieces, self.height),
                self._range(columns, place[1], across, self.width),
            )

        total = matrices * down * across * pieces
        with self.epilogue.scratch.allocated(scope, self.schedule.scratch == "stack"):
            items.share_out(self.workspaces, self.layout.size, self.team, total, item)
        self.epilogue.memory.fence()

    def _pieces(self, rows: items.Side, down: Lanes) -> Lanes:
        """How many items one cell of the grid is cut into. Each packs anew only if it is deep."""
        emit, units = self.emit, self.emit.udiv(rows.units, down)
        count = emit.udiv(units * rows.unit, self.schedule.stolen_rows)
        if self.layout.may_be_deep:
            is_deep = self._size(self.layout.part) > self.schedule.depth
            count = emit.select(
                is_deep, self._ceildiv(units * rows.unit, self.schedule.rows), count
            )
        return emit.select(self.team[1] > 1, emit.imax(emit.imin(count, units), 1), 1)

    def _size(self, size: Size) -> Lanes:
        return self.top.first(size, I64)

    def _ceildiv(self, a: Lanes, b: Lanes | int) -> Lanes:
        return self.emit.udiv(a + b - 1, b)

    def _side(self, extent: Size, unit: Size, others: list[Factor], is_row: bool) -> items.Side:
        """Even an empty side has a unit, since its item may have column sums to clear."""
        units = self._size(sizes.maximum(sizes.ceildiv(extent, unit), 1))
        overhead = self.machine.packing_cost if others[0].is_packed else self.machine.reading_cost
        if is_row:  # it lies along the result's rows
            overhead += _ROW_START / max(self.nest.estimate(self.layout.part), 1)
        return items.Side(units, self._size(unit), self._size(round(overhead)))

    def _range(self, side: items.Side, number: Lanes, count: Lanes, extent: Size) -> Span:
        start, stop = (
            self.emit.udiv(side.units * n, count) * side.unit for n in (number, number + 1)
        )
        return start, self.emit.imin(stop, self._size(extent))

    def _blocks(self, span: Span, size: Lanes | int, body: Callable[[Span], None]) -> None:
        def block(start: Lanes, _: list[Lanes]) -> None:
            body((start, self.emit.imin(start + size, span[1])))

        control.loop(self.emit, I64, (*span, size), block)

    def _item(self, scope: Scope, rows: Span, columns: Span) -> None:
        emit, schedule = self.emit, self.schedule
        inner = self._size(0), self._size(self.products.inner)
        if self.products.parts > 1:
            length = self._size(self.layout.part)
            start = emit.imin(scope.indices[INNER_PART] * length, inner[1])
            inner = start, emit.imin(start + length, inner[1])
        self.epilogue.begin(scope, rows, columns)
        if not self.layout.may_be_deep:
            self._block(_Block(scope, rows, columns, inner, inner, None))
            return
        is_deep = inner[1] - inner[0] > schedule.depth

        def tall_block(own: Span) -> None:
            def block(start: Lanes, _: list[Lanes]) -> None:
                steps = start, emit.imin(start + schedule.depth, inner[1])
                self._block(_Block(scope, own, columns, steps, inner, is_deep))

            stop = emit.imax(inner[1], inner[0] + 1)  # with no terms, the sums are still cleared
            control.loop(emit, I64, (inner[0], stop, schedule.depth), block)

        height = emit.imax(rows[1] - rows[0], 1)
        even = self._ceildiv(height, self._ceildiv(height, schedule.rows))
        even = self._ceildiv(even, self.units.rows) * self.units.rows
        self._blocks(rows, emit.select(is_deep, even, height), tall_block)

    def _block(self, block: _Block) -> None:
        for factor in self.rights:
            factor.pack(factor.scope(block.scope), block.columns, block.steps, self.functions)

        def packed(lines: Span) -> None:
            for factor in self.lefts:
                factor.pack(factor.scope(block.scope), lines, block.steps, self.functions)
            self._blocks(lines, self.units.finished, lambda rows: self._finish(block, lines, rows))

        if any(factor.is_packed for factor in self.lefts):
            self._blocks(block.rows, self.schedule.packed_rows, packed)
        else:
            packed(block.rows)

    def _finish(self, block: _Block, lines: Span, rows: Span) -> None:
        """Multiply some `rows` of the packed `lines`, and after the last block run the epilogue."""
        emit, layout = self.emit, self.layout
        sums = [self.memory.at(start) for start in layout.sums]
        if block.is_deep is not None:  # else each strip can take the place of the one before
            offset = emit.select(block.is_deep, (rows[0] - block.rows[0]) * layout.sums_row, 0)
            sums = [start.at(offset) for start in sums]
        is_last = None if block.is_deep is None else block.steps[1].eq(block.inner[1])

        def strip(own: Span) -> None:
            def tile(columns: Span) -> None:
                if not self.schedule.swapped and self.epilogue.prefetched:
                    with control.when(is_last):
                        self.epilogue.prefetch(block.scope, own, columns[0], self.schedule.tile[1])
                offset = (own[0] - rows[0]) * layout.sums_row
                offset += (columns[0] - block.columns[0]) * self.arithmetic.total.bytes
                self._tiles(block, lines, own, columns, [start.at(offset) for start in sums])

            self._blocks(block.columns, self.schedule.tile[1], tile)

        if self.schedule.swapped:
            self._blocks(rows, self.schedule.tile[0], strip)
        else:
            strip(rows)
        with control.when(is_last):
            if self.schedule.swapped:
                turned = self._transposed(sums, rows, block.columns)
                self.epilogue.run(block.scope, block.columns, rows, turned, layout.transposed_row)
            else:
                self.epilogue.run(block.scope, rows, block.columns, sums, layout.sums_row)

    def _transposed(self, sums: list[Pointer], rows: Span, columns: Span) -> list[Pointer]:
        layout, lanes, word = self.layout, self.arithmetic.lanes, self.arithmetic.total.bytes
        targets = [self.memory.at(start) for start in layout.transposed]
        across, stride = self._size(layout.sums_row), self._size(layout.transposed_row)
        count = self._ceildiv(columns[1] - columns[0], lanes) * lanes

        def strip(row: Lanes, _: list[Lanes]) -> None:
            for start, target in zip(sums, targets, strict=True):
                source = transposes.Rows(start.at(row * across), across, self._size(lanes), count)
                transposes.transpose_rows(
                    self.functions, source, target.at(row * word), stride, word
                )

        control.loop(self.emit, I64, (0, rows[1] - rows[0], lanes), strip)
        return targets

    def _tiles(
        self, block: _Block, lines: Span, rows: Span, columns: Span, sums: list[Pointer]
    ) -> None:
        """One tile of each product. At the right edge that is a variant with fewer vectors."""
        widths, lanes = self._tile_widths(), self.arithmetic.lanes
        for width in widths:
            fits = self._ceildiv(columns[1] - columns[0], lanes).eq(width) if widths[1:] else None
            height, is_dot = self.schedule.tile[0], self.products.is_dot
            tile = Tile(self.arithmetic, height, width, is_dot, self.schedule.tile_unroll)
            with control.when(fits):
                for pair, start in zip(self.products.pairs, sums, strict=True):
                    left, right = (self.factors[i] for i in pair)
                    if self.schedule.swapped:
                        left, right = right, left
                    is_first = block.steps[0].eq(block.inner[0])
                    own = Sums(start, self._size(self.layout.sums_row), is_first)
                    self._tile(
                        block, tile, (left, lines, rows), (right, block.columns, columns), own
                    )

    def _tile_widths(self) -> list[int]:
        if self.products.is_dot:
            return [self.schedule.tile[1]]
        full = self.schedule.tile[1] // self.arithmetic.lanes
        if not isinstance(self.width, int):
            return list(range(full, 0, -1))
        whole, rest = divmod(-(-self.width // self.arithmetic.lanes), full)
        return [width for width, is_used in ((full, whole), (rest, rest)) if is_used]

    def _tile(self, block: _Block, tile: Tile, left: _Part, right: _Part, sums: Sums) -> None:
        steps, group = block.steps, self.arithmetic.group
        count = self._ceildiv(steps[1] - steps[0], group)
        chain = self._size(self.products.chain // group)
        sides = (*left, tile.rows), (*right, tile.columns)
        if all(factor.placement != "inline" for factor, *_ in sides):
            a, b = (
                factor.strided(factor.scope(block.scope), lines, own[0], steps, size)
                for factor, lines, own, size in sides
            )
            strided.multiply(self.functions, tile, (a, b), count, chain, sums=sums)
            return
        sources: list[Source] = []
        for factor, lines, own, size in sides:
            scope = factor.scope(block.scope)
            if factor.placement == "inline":
                sources.append(Inlined(factor, scope, own, steps, size))
            else:
                operand = factor.strided(scope, lines, own[0], steps, size)
                sources.append(strided.Reader(tile, factor.is_left, operand))
        tile.multiply(sources[0], sources[1], count, chain, sums)
