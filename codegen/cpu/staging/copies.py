"""Moves the windows of a vector's lanes into their tile, and back.

Each register's worth of lanes is transposed on its own, with whole loads and stores. Where those
would leave the buffer or the axis, the windows pass through a *spare* array, side by side.
"""

from collections.abc import Callable

from ....dialects.dtypes import I64
from ....dialects.sizes import Size
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import Scope, exact
from ..accesses import shuffles
from ..accesses.memory import CpuMemory
from ..accesses.transposes import RAW, transpose
from ..vector_loops import tail_mask
from .windows import Window

_Shuffle = Callable[[list[Lanes]], list[Lanes]]


class Tile:
    """Row i has element i of each lane's window, in `width` lanes."""

    def __init__(
        self, memory: CpuMemory, window: Window, width: int, start: Pointer, spare: Pointer
    ) -> None:
        self.memory, self.emit, self.window, self.width = memory, memory.emit, window, width
        self.lanes, self.raw = min(width, memory.machine.lanes), RAW[window.dtype.bytes]
        self.start, self.spare = start.view(window.dtype), spare.view(window.dtype)

    def row(self, scope: Scope, offset: Size) -> Pointer:
        """That of an access. One whose guard is false may ask for a row that does not exist."""
        number, last = scope.first(offset - self.window.start), self.window.length - 1
        number = self.emit.lanewise("arith.minui", number, last)
        return self.start.at(exact("mul", number, self.width))

    def fill(self, scope: Scope) -> None:
        window, lanes, memory = self.window, self.lanes, self.memory

        def copy(place: Lanes, spare: Pointer, _: Lanes) -> None:
            if window.mode == "bit":
                spare.write(memory.bits(scope, window.buffer, place, lanes))
            else:
                spare.write(memory.read(scope, window.buffer, place, lanes, exists=False))

        def group(lane: Lanes, _: list[Lanes]) -> None:
            first = scope.first(window.start) + lane * window.stride
            is_edge = None
            if not window.is_repacked(lanes):
                end = first + ((lanes - 1) * window.stride + window.length)
                is_edge = (first < 0) | (end > scope.first(window.buffer.span))
            with control.when(is_edge):
                self._repack(first, self.emit.constant(lanes, first.dtype), copy)
            self._transpose(first, is_edge, lane, is_filling=True)

        control.loop(self.emit, scope.nest.index, (0, self.width, lanes), group)

    def empty(self, scope: Scope, count: Lanes) -> None:
        """Only the first `count` lanes exist."""
        window, lanes, emit = self.window, self.lanes, self.emit

        def copy(place: Lanes, spare: Pointer, left: Lanes) -> None:
            mask = tail_mask(emit.constant(0, left.dtype), left, lanes)
            self.memory.pointers[window.buffer].at(place).write(spare.read(lanes), mask)

        def group(lane: Lanes, _: list[Lanes]) -> None:
            first = scope.first(window.start) + lane * window.stride
            is_edge = None if window.is_repacked(lanes) else count - lane < lanes
            self._transpose(first, is_edge, lane, is_filling=False)
            with control.when(is_edge):
                self._repack(first, emit.imin(count - lane, lanes), copy)

        control.loop(emit, scope.nest.index, (0, count, lanes), group)

    def _repack(
        self, first: Lanes, count: Lanes, copy: Callable[[Lanes, Pointer, Lanes], None]
    ) -> None:
        """`copy` takes a place in the buffer, its place in the spare, and how much is left."""
        window, emit, index = self.window, self.emit, first.dtype
        runs, length = count, emit.constant(window.length, index)
        if window.length == window.stride:
            runs, length = emit.constant(1, index), exact("mul", count, window.length)

        def run(number: Lanes, _: list[Lanes]) -> None:
            place, spare = first + number * window.stride, self.spare.at(number * window.length)

            def vector(step: Lanes, _: list[Lanes]) -> None:
                copy(place + step, spare.at(step), length - step)

            control.loop(emit, index, (0, length, self.lanes), vector)

        control.loop(emit, index, (0, runs, 1), run)

    def _transpose(
        self, first: Lanes, is_edge: Lanes | None, lane: Lanes, is_filling: bool
    ) -> None:
        """Between the tile's lanes from `lane` on, and the buffer or else the spare."""
        window, emit, lanes, width = self.window, self.emit, self.lanes, self.width
        flat, stride = self.spare, emit.constant(window.length, I64)
        if is_edge is not None:
            flat = flat.only_if(is_edge, self.memory.pointers[window.buffer].at(first))
            stride = emit.select(is_edge, stride, window.stride)
        flat, tile = flat.view(self.raw), self.start.view(self.raw).at(lane)

        def move(flats: list[Pointer], rows: list[Pointer], shuffle: _Shuffle) -> None:
            sources, targets = (flats, rows) if is_filling else (rows, flats)
            for target, x in zip(targets, shuffle([p.read(lanes) for p in sources]), strict=True):
                target.write(x)

        def square(column: Lanes, _: list[Lanes]) -> None:
            column = control.opaque(emit.imin(column, window.length - lanes))  # the last overlaps
            places, rows = [flat.at(column)], tile.at(column * width)
            while len(places) < lanes:
                places.append(places[-1].at(stride))
            move(places, [rows.at(k * width) for k in range(lanes)], transpose)

        if window.is_dense(lanes):
            steps = range(window.length)
            shuffle = shuffles.deinterleave if is_filling else shuffles.interleave
            move([flat.at(k * lanes) for k in steps], [tile.at(k * width) for k in steps], shuffle)
        else:
            control.loop(emit, I64, (0, window.length, lanes), square)
