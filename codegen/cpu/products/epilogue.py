"""Runs a product's nest on a strip of finished sums."""

from ....dialects import sizes
from ....dialects.dtypes import I64
from ....dialects.sizes import Size
from ...emitter import casts, control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import Scope
from ...nests.nest import COLUMN, PART, ROW
from ..accesses.memory import CpuMemory
from ..epilogue import RowEpilogue
from ..vector_loops import Span, cover
from .schedule import Blocked, contiguous_buffers


class Epilogue(RowEpilogue):
    """Rows and columns are the result's own here, whether or not the operands are swapped.

    If it sums columns, each part of those sums takes `part_rows` rows, which one item must have.
    """

    def __init__(self, scope: Scope, memory: CpuMemory, schedule: Blocked, row_unit: int) -> None:
        super().__init__(scope, memory, schedule)
        self.prefetched = [
            contiguous_buffers(self.nest)[name] for name in schedule.prefetch_results
        ]
        self.part_rows: Size = row_unit
        if self.splits:
            units = sizes.ceildiv(self.splits[0].extent, self.nest.parts * row_unit)
            self.part_rows = sizes.maximum(units, 1) * row_unit

    def begin(self, scope: Scope, rows: Span, columns: Span) -> None:
        """Clear the column sums of an item's parts. The last item has those that get no rows."""
        if not self.splits:
            return
        emit, each = self.emit, scope.first(self.part_rows, I64)
        is_last = rows[1] >= scope.first(self.splits[0].extent, I64)
        stop = emit.select(is_last, scope.first(self.nest.parts, I64), emit.udiv(rows[1], each))

        def clear(points: list[Scope], _: list[Lanes]) -> None:
            for reduction in self.columns:
                points[0].put_partials(reduction, [emit.constant(0, reduction.input.dtype)])

        def part(number: Lanes, _: list[Lanes]) -> None:
            cover(
                scope.at(**{PART: number}), self.last, self._narrow(columns), self.width, 0, clear
            )

        control.loop(emit, I64, (emit.udiv(rows[0], each), stop, 1), part)

    def run(
        self, scope: Scope, rows: Span, columns: Span, sums: list[Pointer], stride: int
    ) -> None:
        """`sums` are at the first row and column, and their rows lie `stride` bytes apart."""

        def row(number: Lanes, _: list[Lanes]) -> None:
            at = scope.at(**{ROW: casts.cast(number, self.nest.index)})
            if self.splits:
                at.indices[PART] = self.emit.udiv(number, scope.first(self.part_rows, I64))
            self.row(at, columns, [x.at((number - rows[0]) * stride) for x in sums])

        control.loop(self.emit, I64, (*rows, 1), row)

    def prefetch(self, scope: Scope, rows: Span, column: Lanes, width: int) -> None:
        """Ask for the memory that so many columns will need, while their tile is multiplied."""

        def row(number: Lanes, _: list[Lanes]) -> None:
            point = scope.at(**{ROW: number}).lanes(COLUMN, column, width)
            for buffer, offset in self.prefetched:
                self.memory.prefetch(point, buffer, offset, self.schedule.prefetch_level)

        if self.prefetched:
            control.loop(self.emit, I64, (*rows, 1), row)
