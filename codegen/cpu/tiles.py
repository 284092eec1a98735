"""The transpose schedule: strided operands pass through a tile that is transposed in registers."""

from torch_mlir import ir

from ...dialects import dtypes, sizes
from ..emitter import control
from ..emitter.lanes import Lanes
from ..emitter.scope import Scope, exact
from ..nests.loops import Axis, Scalar
from . import prefetch, vector_loops
from .memory import CpuMemory

ROWS, COLUMNS = 64, 64  # of a tile, along the other axis and along the last one
_RAW = {1: dtypes.U8, 2: dtypes.I16, 4: dtypes.I32, 8: dtypes.I64}


def transpose(rows: list[Lanes]) -> list[Lanes]:
    """Interleaving row i with row i + n/2, log2(n) times over, transposes an n x n block."""
    count, half = len(rows), len(rows) // 2
    low = [lane // 2 + count * (lane % 2) for lane in range(count)]
    for _ in range(count.bit_length() - 1):
        rows = [
            a.emit.shuffle(a, b, mask)
            for a, b in zip(rows[:half], rows[half:], strict=True)
            for mask in (low, [lane + half for lane in low])
        ]
    return rows


class Tiles:
    def __init__(
        self, memory: CpuMemory, across: Axis, lane: Axis, loads: list[Scalar], width: int
    ) -> None:
        self.memory, self.across, self.lane, self.width = memory, across, lane, width
        self.tiles = {load: memory.stack(ROWS * COLUMNS * load.dtype.bytes) for load in loads}

    def _cell(self, load: Scalar, row: Lanes, column: Lanes) -> ir.Value:
        offset = exact("add", exact("mul", row & ROWS - 1, COLUMNS), column & COLUMNS - 1)
        return self.memory.address(self.tiles[load], load.dtype, offset)

    def fill(self, scope: Scope, rows: vector_loops.Span, columns: vector_loops.Span) -> None:
        emit, width = scope.emit, self.width
        last = exact("sub", columns[1], 1)

        def square(inner: Scope, column: Lanes) -> None:
            row = inner.indices[self.across.name]
            for load in self.tiles:
                raw, vectors = _RAW[load.dtype.bytes], []
                for k in range(width):  # past the end, the last column is read again
                    at = inner.at(**{self.lane.name: emit.imin(exact("add", column, k), last)})
                    pointer = self.memory.address(
                        self.memory.pointers[load.data], raw, at.first(load.exprs[0])
                    )
                    self._prefetch(at, load)
                    vectors.append(
                        emit.wrap(self.memory.read(pointer, raw, width, inner.mask), raw, width)
                    )
                for k, vector in enumerate(transpose(vectors)):
                    self.memory.write(self._cell(load, exact("add", row, k), column), vector)

        def strip(column: Lanes, _: list[Lanes]) -> None:
            vector_loops.cover(
                scope, self.across, rows, width, 0, lambda at, _: square(at[0], column)
            )

        control.loop(emit, scope.nest.index, (*columns, width), strip)

    def _prefetch(self, scope: Scope, load: Scalar) -> None:
        """For the next tile. Each of its columns is too short for the hardware to notice."""
        step = sizes.slope(load.exprs[0], self.lane.name)
        if step and prefetch.is_prefetched(scope.nest, load.data):
            self.memory.prefetch(scope, load.data, load.exprs[0] + COLUMNS * step)

    def supply(self, scope: Scope) -> None:
        row, column = scope.indices[self.across.name], scope.indices[self.lane.name]
        for load in self.tiles:
            raw = self.memory.read(self._cell(load, row, column), load.dtype, scope.width)
            scope.values[load] = scope.emit.from_memory(raw, load.dtype, scope.width)
