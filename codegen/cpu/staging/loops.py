"""Builds the code that one thread runs for a staged nest."""

import itertools
from collections.abc import Sequence

from ....dialects import sizes
from ....dialects.machines.cpus import LINE_BYTES
from ....dialects.sizes import Size
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import Scope, exact
from ...nests.nest import Buffer, Store
from ...nests.sweeps import Sweep
from ..accesses.memory import CpuMemory
from ..loops import NestLoops
from ..vector_loops import Spans, block_of, cover
from . import windows
from .copies import Tile
from .schedule import Staged

_LONGEST_COLUMN = 128  # elements in one level of a cascaded sum


class StagedMemory(CpuMemory):
    """Sends an access to the tile of its window, if it has one. A tile needs no masks."""

    def __init__(self, pointers: dict[Buffer, Pointer], flag: Pointer) -> None:
        super().__init__(pointers, flag)
        self.tiles: dict[tuple[Buffer, Size], Tile] = {}

    def load(self, scope: Scope, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        if tile := self.tiles.get((buffer, offset)):
            return tile.row(scope, offset).read(scope.width)
        return super().load(scope, buffer, offset, guard)

    def bit(self, scope: Scope, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        if tile := self.tiles.get((buffer, offset)):
            return tile.row(scope, offset).read(scope.width)
        return super().bit(scope, buffer, offset, guard)

    def put(self, scope: Scope, buffer: Buffer, offset: Size, value: Lanes) -> None:
        if tile := self.tiles.get((buffer, offset)):
            return tile.row(scope, offset).write(self.emit.splat(value, scope.width))
        return super().put(scope, buffer, offset, value)

    def store_all(self, scope: Scope, stores: Sequence[Store]) -> None:
        for store in stores:
            self.store(scope, store)


class StagedLoops(NestLoops):
    """An item is a block of the lanes' axis, with the whole of each inner loop."""

    def __init__(self, scope: Scope, memory: StagedMemory, schedule: Staged) -> None:
        super().__init__(scope, memory, schedule)
        self.staged, self.inner = memory, schedule.inner_axes(self.nest)
        self.blocks = {self.last: schedule.block, **dict.fromkeys(self.inner, 0)}
        self.windows = windows.find(self.nest, self.inner)
        self.prefetched = {b for b in self.nest.buffers if b.name in schedule.prefetch_buffers}
        self.tiles: list[Tile] = []

    def _item(self, scope: Scope, spans: Spans) -> None:
        memory, span = self.staged, spans[self.last]
        lengths = windows.tile_bytes(self.windows, self.width, self.width)
        *starts, spare, _ = itertools.accumulate(lengths, initial=0)
        for window, start in zip(self.windows, starts, strict=True):
            base = self.scratch.base
            self.tiles.append(Tile(memory, window, self.width, base.at(start), base.at(spare)))
        memory.tiles = {(t.window.buffer, x): t for t in self.tiles for x in t.window.offsets}

        def vector(points: list[Scope], _: list[Lanes]) -> None:
            left = exact("sub", span[1], points[0].indices[self.last.name])
            self._nested(points[0], self.emit.imin(left, self.width), 0)

        cover(scope, self.last, span, self.width, 0, vector)

    def _nested(self, scope: Scope, count: Lanes, depth: int) -> None:
        """The inner loops from `depth` on, for `count` lanes."""
        tiles = [tile for tile in self.tiles if tile.window.depth == depth]
        for tile in tiles:
            if tile.window.is_read:
                tile.fill(self.guests.in_slab(scope, tile.window.buffer))
        loops = self.inner[depth:]
        if loops and (self.rows or len(loops) > 1 or self._has_tiles_at(depth + 1)):
            self._hoist_filled(scope, depth)
            span = block_of(scope, loops[0], count, 0)
            cover(scope, loops[0], span, 1, 0, lambda at, _: self._nested(at[0], count, depth + 1))
        elif loops:
            self._hoist_filled(scope, depth)
            self._cover(scope, loops[0], block_of(scope, loops[0], count, 0), self.sweeps[0])
        elif self.rows:
            self._row(scope)
        else:
            self._prepare(scope, self.sweeps[0])
            self._step(scope, self.sweeps[0])
        for tile in tiles:
            if tile.window.is_written:
                tile.empty(self.guests.in_slab(scope, tile.window.buffer), count)

    def _longest_column(self) -> int:
        return _LONGEST_COLUMN

    def _has_tiles_at(self, depth: int) -> bool:
        return any(window.depth == depth for window in self.windows)

    def _hoist_filled(self, scope: Scope, depth: int) -> None:
        """A load may not move along the loops inside its tile, and yet has to wait for that."""
        later = {(w.buffer, x) for w in self.windows if w.depth > depth for x in w.offsets}
        loads = (s for s in self.nest.named_scalars.values() if s.kind in ("load", "bit"))
        waiting = [load for load in loads if (load.data, load.exprs[0]) in later]
        scope.hoist(self.sweeps[0].roots(self.nest), waiting)

    def _prepare(self, point: Scope, sweep: Sweep) -> None:
        """Each point asks for its share of what a later vector needs. The sweeps take turns."""
        super()._prepare(point, sweep)
        memory, level = self.memory, self.schedule.prefetch_level
        distance = memory.machine.prefetch_distance
        chosen = [window for window in self.windows if window.buffer in self.prefetched]
        for window in chosen[self.sweeps.index(sweep) :: len(self.sweeps)]:
            deep = [*self.inner[window.depth :], *self.rows]
            shape, size = tuple(axis.extent for axis in deep), window.dtype.bytes
            position = sizes.dot([sizes.symbol(a.name) for a in deep], sizes.row_major(shape))
            run = self.width * window.stride
            share = -(-run // max(self.nest.estimate(sizes.product(shape)), 1))
            ahead = -(-distance // (run * size)) * run
            offset = window.start + ahead + position * share
            memory.prefetch(point, window.buffer, offset, level, share)
        if sweep is self.sweeps[0]:
            for buffer, offset, *_ in windows.accesses(self.nest):
                if buffer in self.prefetched and point.stride(offset) == 1:
                    ahead = max(self.width, 2 * LINE_BYTES // buffer.dtype.bytes)
                    memory.prefetch(point, buffer, offset + ahead, level)
