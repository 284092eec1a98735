"""Builds the code that one thread runs for a product: its items, and the blocks of each."""

from ....dialects import sizes
from ....dialects.dtypes import I64, U8
from ....dialects.machines import Cpu
from ....dialects.sizes import Size
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import Scope, unflatten
from ...nests.nest import INNER_PART
from ..accesses.memory import CpuMemory
from ..functions import Functions
from ..vector_loops import Span
from . import items
from .epilogue import Epilogue
from .packing import Factor
from .schedule import Blocked
from .strips import Block, Strips, in_pieces
from .workspace import Workspace


class ProductLoops:
    """Rows are the left operand's and columns the right one's. All indices here have 64 bits.

    `team` is the thread's number and the count of threads, each of which has a workspace.
    """

    def __init__(
        self, scope: Scope, schedule: Blocked, functions: Functions, workspaces: Pointer, team: Span
    ) -> None:
        nest, machine = scope.nest, scope.emit.target.machine
        assert nest.products and isinstance(machine, Cpu) and isinstance(scope.memory, CpuMemory)
        self.top, self.emit, self.nest, self.products = scope, scope.emit, nest, nest.products
        self.schedule, self.functions, self.team = schedule, functions, team
        self.machine, self.layout = machine, Workspace(nest, schedule, machine)
        self.units, self.workspaces = self.layout.units, workspaces.view(U8)
        self.epilogue = Epilogue(scope, scope.memory, schedule, self.units.rows)
        memory = self.workspaces.at(team[0] * self.layout.size)
        self.strips = Strips(self.epilogue, schedule, self.layout, memory, functions)

    def build(self) -> None:
        emit, scope, batch = self.emit, self.top, self.nest.axes[:-2]
        left, right = self.strips.lefts[0], self.strips.rights[0]
        rows = self._side(left, self.epilogue.part_rows, right)
        columns = self._side(right, self.units.columns, left)
        matrices = self._size(sizes.product(axis.extent for axis in batch))
        least = emit.ceildiv(columns.units, self.schedule.columns // self.units.columns)
        down, across = items.grid(self.functions, self.team[1], matrices, rows, columns, least)
        pieces = self._pieces(rows, down)

        def item(number: Lanes) -> None:
            place = []
            for count in (pieces, across, down):
                place.append(emit.urem(number, count))
                number = emit.udiv(number, count)
            piece, column, row = place
            index = unflatten(scope, number, [axis.extent for axis in batch])
            self._item(
                scope.at(**{axis.name: i for axis, i in zip(batch, index, strict=True)}),
                self._range(rows, row * pieces + piece, down * pieces, left.free.extent),
                self._range(columns, column, across, right.free.extent),
            )

        total = matrices * down * across * pieces
        with self.epilogue.scratch.allocated(scope, self.schedule.scratch == "stack"):
            items.share_out(
                self.functions, self.workspaces, self.layout.size, self.team, total, item
            )
        self.epilogue.memory.fence()

    def _size(self, size: Size) -> Lanes:
        return self.top.first(size, I64)

    def _side(self, own: Factor, unit: Size, other: Factor) -> items.Side:
        """Even an empty side has a unit, since its item may have column sums to clear."""
        machine, units = self.machine, sizes.maximum(sizes.ceildiv(own.free.extent, unit), 1)
        overhead = machine.packing_cost if other.is_packed else machine.reading_cost
        if own.free.name == self.nest.axes[-1].name:
            overhead += machine.shared_line_cost / max(self.nest.estimate(self.layout.part), 1)
        return items.Side(self._size(units), self._size(unit), self._size(round(overhead)))

    def _pieces(self, rows: items.Side, down: Lanes) -> Lanes:
        """How many items one cell of the grid is cut into. Only deep ones each pack anew."""
        emit, units = self.emit, self.emit.udiv(rows.units, down)
        height = units * rows.unit
        count = emit.udiv(height, self.schedule.stolen_rows)
        if self.layout.may_be_deep:
            is_deep = self._size(self.layout.part) > self.schedule.depth
            count = emit.select(is_deep, emit.ceildiv(height, self.schedule.rows), count)
        return emit.select(self.team[1] > 1, emit.imax(emit.imin(count, units), 1), 1)

    def _range(self, side: items.Side, number: Lanes, count: Lanes, extent: Size) -> Span:
        emit = self.emit
        start, stop = (emit.udiv(side.units * n, count) * side.unit for n in (number, number + 1))
        return control.opaque(start), control.opaque(emit.imin(stop, self._size(extent)))

    def _item(self, scope: Scope, rows: Span, columns: Span) -> None:
        emit, schedule = self.emit, self.schedule
        inner = self._size(0), self._size(self.products.inner)
        if self.products.parts > 1:
            length = self._size(self.layout.part)
            start = emit.imin(scope.indices[INNER_PART] * length, inner[1])
            inner = start, emit.imin(start + length, inner[1])
        self.epilogue.begin(scope, rows, columns)
        if not self.layout.may_be_deep:
            self.strips.multiply(Block(scope, rows, columns, inner, inner, None))
            return
        is_deep = inner[1] - inner[0] > schedule.depth

        def through_inner_axis(own: Span) -> None:
            def block(span: Span) -> None:
                steps = span[0], emit.imin(span[1], inner[1])
                self.strips.multiply(Block(scope, own, columns, steps, inner, is_deep))

            stop = emit.imax(inner[1], inner[0] + 1)  # with no terms, the sums are still cleared
            in_pieces((inner[0], stop), schedule.depth, block)

        height = emit.imax(rows[1] - rows[0], 1)
        even = emit.ceildiv(height, emit.ceildiv(height, schedule.rows))
        even = emit.ceildiv(even, self.units.rows) * self.units.rows
        in_pieces(rows, emit.select(is_deep, even, height), through_inner_axis)
