"""The transpose schedule: strided operands pass through a tile that is transposed in registers."""

from ...dialects import sizes
from ..emitter import control
from ..emitter.lanes import Lanes
from ..emitter.pointers import Pointer, on_stack
from ..emitter.scope import Scope, exact
from ..nests.nest import Scalar
from ..nests.sweeps import Sweep
from .accesses.memory import CpuMemory
from .accesses.transposes import RAW, transpose
from .loops import NestLoops
from .schedule import Tiled
from .vector_loops import Span, Spans, cover

_FEW_ITEMS = 3  # along an axis, too many of which would prefetch past its end


class TiledLoops(NestLoops):
    """An item fills a tile for each tiled load, and then runs over the tile's rows as usual."""

    def __init__(self, scope: Scope, memory: CpuMemory, schedule: Tiled) -> None:
        super().__init__(scope, memory, schedule)
        self.across, loads = schedule.tiling(self.nest)
        self.square, self.prefetched = schedule.square, schedule.prefetch_tiles
        self.blocks = {self.across: schedule.rows, self.last: schedule.block}
        cells = schedule.rows * schedule.block
        self.tiles = {load: on_stack(self.emit, load.dtype, cells) for load in loads}

    def _item(self, scope: Scope, spans: Spans) -> None:
        rows, columns = spans[self.across], spans[self.last]
        self._fill(scope, rows, columns)
        cover(scope, self.across, rows, 1, 0, lambda at, _: self._block(at[0], columns))

    def _cell(self, load: Scalar, row: Lanes, column: Lanes) -> Pointer:
        rows, columns = self.blocks[self.across], self.blocks[self.last]
        offset = exact("add", exact("mul", row & rows - 1, columns), column & columns - 1)
        return self.tiles[load].at(offset)

    def _fill(self, scope: Scope, rows: Span, columns: Span) -> None:
        emit, width = scope.emit, self.square
        last = exact("sub", columns[1], 1)

        def square(inner: Scope, column: Lanes) -> None:
            row = inner.indices[self.across.name]
            for load in self.tiles:
                raw, vectors = RAW[load.dtype.bytes], []
                for k in range(width):  # past the end, the last column is read again
                    at = inner.at(**{self.last.name: emit.imin(exact("add", column, k), last)})
                    pointer = self.memory.pointers[load.data].view(raw).at(at.first(load.exprs[0]))
                    self._prefetch(at, load)
                    vectors.append(pointer.read(width, inner.mask))
                for k, vector in enumerate(transpose(vectors)):
                    self._cell(load, exact("add", row, k), column).write(vector)

        def strip(column: Lanes, _: list[Lanes]) -> None:
            cover(scope, self.across, rows, width, 0, lambda at, _: square(at[0], column))

        control.loop(emit, scope.nest.index, (*columns, width), strip)

    def _prefetch(self, scope: Scope, load: Scalar) -> None:
        """For the next tile. Each of its columns is too short for the hardware to notice."""
        if load.name not in self.prefetched:
            return
        for axis in reversed(self.nest.axes):  # the first along which several items follow
            size = self.blocks.get(axis, 1)
            if self.nest.estimate(axis.extent) > _FEW_ITEMS * size:
                break
        offset = load.exprs[0] + size * (sizes.slope(load.exprs[0], axis.name) or 0)
        self.memory.prefetch(scope, load.data, offset, self.schedule.prefetch_level)

    def _prepare(self, scope: Scope, sweep: Sweep) -> None:
        super()._prepare(scope, sweep)
        row, column = scope.indices[self.across.name], scope.indices[self.last.name]
        for load in self.tiles:
            scope.values[load] = self._cell(load, row, column).read(scope.width)
