"""Runs a scan down columns one row after another, so that memory is read in its order.

An item is a block of the columns. Their running totals wait in scratch memory.
"""

from ..emitter import control
from ..emitter.lanes import Lanes
from ..emitter.pointers import Cells
from ..emitter.scope import Scope, exact
from ..nests.nest import Scalar
from ..nests.sweeps import Sweep
from . import scans
from .accesses.memory import CpuMemory
from .loops import NestLoops
from .schedule import Vectorised
from .vector_loops import Spans, block_of, cover


class ColumnScanLoops(NestLoops):
    def __init__(self, scope: Scope, memory: CpuMemory, schedule: Vectorised) -> None:
        super().__init__(scope, memory, schedule)
        self.blocks[self.last] = schedule.scanned_columns
        self.first: Lanes  # column, of the item that is being built

    def _item(self, scope: Scope, spans: Spans) -> None:
        (axis,), (sweep,), span = self.rows, self.sweeps, spans[self.last]
        self.first = span[0]

        def clear(column: Lanes, _: list[Lanes]) -> None:
            for scan in self.nest.scans:
                self._totals(scan).write(column, scans.start(self.emit, scan, self.width))

        def row(points: list[Scope], _: list[Lanes]) -> None:
            self._block(points[0], span)

        def matrix(at: Scope) -> None:
            control.loop(self.emit, self.nest.index, (0, span[1] - span[0], self.width), clear)
            self._hoist(at, sweep)
            cover(at, axis, block_of(at, axis, span[0], 0), 1, 0, row)

        self._over_blocks(scope, spans, matrix)

    def _totals(self, scan: Scalar) -> Cells:
        start = 8 * self.schedule.scanned_columns * self.nest.scans.index(scan)
        return Cells(self.scratch.base.at(start), scan.dtype)

    def _running(self, sweep: Sweep) -> list[Scalar]:
        return []

    def _prepare(self, point: Scope, sweep: Sweep) -> None:
        super()._prepare(point, sweep)
        column = exact("sub", point.indices[self.last.name], self.first)
        for scan in self.nest.scans:
            totals = self._totals(scan)
            totals.write(column, scans.advance(point, scan, totals.read(column, point.width)))
