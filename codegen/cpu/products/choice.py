"""Chooses the tile, the packing and the blocks of a product, from the machine model."""

import math
from dataclasses import replace

from ....dialects import sizes
from ....dialects.machines import Cpu
from ...nests.nest import ROW, Nest
from ..schedule import Vectorised
from .arithmetic import Arithmetic
from .factors import is_along_inner, is_lhs, large_loads, panel_width, placements, strides_of
from .panels import Later
from .schedule import Blocked, Packing, contiguous_buffers
from .workspace import Units, Workspace

_MOST_ROWS = 8  # of a tile: each takes a general register for its address
_MOST_VECTORS = 8  # of a tile
_MOST_COMPUTED_LINES = 4  # of a dot tile, each with the addresses of a prologue
_MOST_INLINING_ROWS = 4  # with more, a prologue would not find registers beside the sums
_MOST_AHEAD = 64  # that a schedule may say
_MOST_DYNAMIC_VECTORS = 4  # each fewer is a variant for the edge
# A dynamic size may grow far beyond the one that was traced, so it counts as at least so long.
_DYNAMIC_SIDE, _DYNAMIC_DEPTH, _DYNAMIC_SERVED_ROWS = 8, 512, 64


def choose(nest: Nest, machine: Cpu, epilogue: Vectorised) -> Blocked:
    return _Chooser(nest, machine).choose(epilogue)


def _ceildiv(a: int, b: int) -> int:
    return -(-a // b)


def _even(count: int, most: int) -> int:
    """The largest of the nearly equal pieces that `count` is cut into, if none may pass `most`."""
    return _ceildiv(count, _ceildiv(count, most))


class _Chooser:
    def __init__(self, nest: Nest, machine: Cpu) -> None:
        assert nest.products is not None
        self.nest, self.machine, self.products = nest, machine, nest.products
        self.arithmetic = Arithmetic.of(nest.products.dtype, machine)
        self.is_dot = nest.products.is_dot
        self.inner = max(_ceildiv(nest.estimate(self.products.inner), self.products.parts), 1)
        widths = {panel_width(f, self.arithmetic) for f in self.products.factors if not is_lhs(f)}
        self.panel = math.gcd(*filter(None, widths))  # 0 unless a weight is packed already
        self.swapped = not self.panel and self._is_swapped()
        self.lefts = [f for f in self.products.factors if is_lhs(f) != self.swapped]
        self.rights = [f for f in self.products.factors if is_lhs(f) == self.swapped]
        self.height, self.width = self._lines(self.lefts[0]), self._lines(self.rights[0])
        if self.panel and not isinstance(self.lefts[0].axes[-2].extent, int):
            self.height = max(self.height, _DYNAMIC_SERVED_ROWS)
        # Reading a packed weight then takes longer than multiplying by it.
        self.is_memory_bound = bool(self.panel) and self.height <= machine.streaming_cost
        is_weight = self.width * self.inner >= machine.smallest_streamed_weight
        self.is_streamed = is_weight and self.height <= machine.streamed_rows

    def choose(self, epilogue: Vectorised) -> Blocked:
        tile = self._tile()
        # A weight that comes from memory has a bias or scales that do too.
        is_served = bool(self.panel) or self.is_streamed
        large = (
            name
            for name, (buffer, offset) in contiguous_buffers(self.nest).items()
            if name not in epilogue.streaming
            and (
                self._is_large(self.nest.estimate(buffer.span) * buffer.dtype.bytes)
                if ROW in sizes.symbols(offset)
                else is_served
            )
        )
        unblocked = Blocked(
            **vars(epilogue),
            swapped=self.swapped,
            tile=tile,
            steps_ahead=0 if self.is_dot else self.machine.steps_ahead,
            lookahead=self._lookahead(tile),
            packing=tuple(self._packing(factor, tile) for factor in self.products.factors),
            prefetch_results=() if self.swapped else tuple(large),
            depth=1,
            columns=1,
            rows=1,
            stolen_rows=1,
            packed_rows=1,
        )
        return self._with_blocks(unblocked)

    def _lookahead(self, tile: tuple[int, int]) -> int:
        """Panels come from memory while those before them are multiplied, unless few rows wait."""
        if not self.panel or self.height <= tile[0]:
            return 0
        size = tile[1] * self.products.dtype.bytes * self.arithmetic.group
        return Later.lines_for(size, _ceildiv(self.height, tile[0]))

    def _lines(self, factor: Nest) -> int:
        extent = factor.axes[-2].extent
        return max(self.nest.estimate(extent), 1 if isinstance(extent, int) else _DYNAMIC_SIDE)

    def _is_large(self, size: int) -> bool:
        """Whether so many bytes will not stay in the second cache beside a packed block."""
        return 4 * size >= self.machine.prefetched_bytes

    def _is_swapped(self) -> bool:
        """A few rows had better be packed, and the weights read where they lie.

        A few columns would leave most lanes idle, where many rows can be packed without turning.
        """
        if self.is_dot or self.nest.reductions:
            return False
        lhs, rhs = self.products.factors[:2]
        rows, columns, lanes = self._lines(lhs), self._lines(rhs), self.arithmetic.lanes
        if 2 * columns <= lanes <= rows:
            return not is_along_inner(lhs)
        is_skinny = lanes // 2 < rows <= min(self.machine.few_product_rows, columns // 2)
        return is_skinny and is_along_inner(rhs) and self.inner >= 2 * rows

    def _tile(self) -> tuple[int, int]:
        """The one that takes the least time, edges included."""
        arithmetic, lanes = self.arithmetic, 1 if self.is_dot else self.arithmetic.lanes
        vectors = _ceildiv(self.width, lanes)
        is_static = isinstance(self.rights[0].axes[-2].extent, int)
        most = _MOST_VECTORS if is_static or self.is_dot else _MOST_DYNAMIC_VECTORS
        is_computed = any(strides_of(factor) is None for factor in self.rights)
        if is_computed and (self.is_dot or self.height <= _MOST_INLINING_ROWS):
            most = _MOST_COMPUTED_LINES
        widths = list(range(1, min(most, vectors) + 1))
        if self.panel and not self.is_dot:
            widths = [n for n in range(1, _MOST_VECTORS + 1) if self.panel % (n * lanes) == 0]
        tiles = [
            (rows, columns)
            for rows in range(1, min(_MOST_ROWS, self.height) + 1)
            for columns in widths
            if arithmetic.registers(rows, columns) <= self.machine.vector_registers
        ]
        rows, columns = min(tiles, key=lambda tile: self._tile_time(tile[0], tile[1], vectors))
        return rows, columns * lanes

    def _tile_time(self, rows: int, columns: int, vectors: int) -> float:
        def step(columns: int) -> float:
            """In multiply-adds. Loads cost a little even where they are hidden."""
            bound = max(rows * columns, rows + columns, self.machine.core.fma_chains)
            return bound + (rows + 3 * columns + 2) / 16

        whole, rest = divmod(vectors, columns)
        edge = step(columns if self.is_dot else rest) if rest else 0
        time = _ceildiv(self.height, rows) * (whole * step(columns) + edge)
        # A side that does not divide a vector makes for long units, which threads share badly.
        if self.is_dot:
            is_odd = vectors > columns and self.arithmetic.lanes % columns != 0
        else:
            is_in_vectors = self.swapped or not is_along_inner(self.lefts[0])
            is_odd = is_in_vectors and self.arithmetic.lanes % rows != 0
        return 1.05 * time if is_odd else time

    def _packing(self, factor: Nest, tile: tuple[int, int]) -> Packing:
        machine, is_left = self.machine, is_lhs(factor) != self.swapped
        size = self._lines(factor) * self.inner * self.products.dtype.bytes  # of one matrix
        batch = self.nest.estimate(sizes.product(axis.extent for axis in self.nest.axes[:-2]))
        ahead = machine.lines_ahead if self._is_large(size * batch) else 0
        is_reused = self.width > tile[1] if is_left else self.height > tile[0]
        if self.is_dot:
            ahead = self._dot_lines_ahead(factor, size * batch, tile[0 if is_left else 1])
        allowed = placements(factor, is_left, self.is_dot, self.arithmetic)
        if not (is_left or self.is_dot) and panel_width(factor, self.arithmetic):
            ahead = machine.streamed_steps_ahead if self.is_memory_bound else machine.steps_ahead
            return Packing(placement="direct", ahead=ahead)
        if "direct" in allowed and self._reads_well(factor, is_left, size, tile):
            if not (is_left or self.is_dot):  # unless a tile spans it, each step is a jump
                ahead = machine.steps_ahead if self._is_large(size) and self.width > tile[1] else 0
            elif is_reused:  # the hardware has time to fetch its few lines
                ahead = 0
            return Packing(placement="direct", ahead=ahead)
        if not is_along_inner(factor):
            is_streamed = self.height <= min(tile[0], _MOST_INLINING_ROWS) and not self.is_dot
            if "inline" in allowed and is_streamed and strides_of(factor) is None:
                return Packing(placement="inline", ahead=machine.streamed_steps_ahead)
            return Packing(placement="rows" if self.is_dot else "panels", ahead=ahead)
        if self.is_dot and not is_reused:
            return Packing(placement="inline", ahead=ahead)
        return Packing(placement="rows" if is_left or self.is_dot else "transposed", ahead=ahead)

    def _dot_lines_ahead(self, factor: Nest, size: int, lines: int) -> int:
        """A model's weights come from memory, even if each by itself would fit a cache."""
        machine, loads = self.machine, large_loads(factor)
        if not loads or size < machine.smallest_streamed_weight:
            return 0
        row = self.inner * max(load.dtype.bytes for load in loads)
        if row * lines <= machine.streamed_bytes_ahead:
            return min(_ceildiv(machine.streamed_bytes_ahead, row), _MOST_AHEAD)
        is_light = min(self.height, self.width) <= 2 and loads[0].dtype.bytes >= 4
        return 0 if is_light else lines  # the hardware keeps up with a few long lines

    def _reads_well(self, factor: Nest, is_left: bool, size: int, tile: tuple[int, int]) -> bool:
        """Whether tiles lose less by reading it where it lies than packing would cost."""
        is_small = 2 * size <= self.machine.core.cache_kib[0] << 10
        if is_left or self.is_dot:
            return is_small or is_along_inner(factor)
        is_whole = sizes.exact_div(factor.axes[-2].extent, self.arithmetic.lanes) is not None
        if self.height <= 2 * tile[0]:
            return is_whole or self.machine.has_masked_loads
        return is_small and is_whole

    def _with_blocks(self, schedule: Blocked) -> Blocked:
        """The depth decides the other sides. Try those that cut the inner axis evenly."""
        machine, chain = self.machine, self.products.chain
        units = Units(self.nest, schedule, self.arithmetic)
        is_static = isinstance(self.products.inner, int)
        chains = _ceildiv(self.inner if is_static else max(self.inner, _DYNAMIC_DEPTH), chain)
        most = min(chains, max(machine.deepest_block // chain, 1))
        depths = sorted({_even(chains, n) * chain for n in range(1, most + 1)}, reverse=True)
        pairs = zip(self.products.factors, schedule.packing, strict=True)
        rights = (own for factor, own in pairs if is_lhs(factor) == self.swapped)
        is_unpacked = not any(own.is_packed for own in rights)
        if is_unpacked and self.is_memory_bound and self.height > schedule.tile[0]:
            # The strips share a chain of one panel, in the first cache.
            return self._streamed_blocks(schedule, units, chain, 1)
        if is_unpacked and (self.is_streamed or self.is_memory_bound):
            return self._streamed_blocks(schedule, units, depths[0], machine.streamed_columns)
        options = [self._blocks(schedule, units, depth) for depth in depths]
        allowed = machine.workspace_blocks * self._room()
        fitting = (x for x in options if Workspace(self.nest, x, machine).size <= allowed)
        return min(fitting, key=self._traffic, default=options[-1])

    def _streamed_blocks(self, schedule: Blocked, units: Units, depth: int, width: int) -> Blocked:
        """The weight goes by once, in the order of its addresses."""
        columns = _ceildiv(width, units.columns) * units.columns
        rows = _ceildiv(self.height, units.rows) * units.rows
        stolen = self.machine.stolen_rows
        return replace(
            schedule, depth=depth, columns=columns, rows=rows, packed_rows=rows, stolen_rows=stolen
        )

    def _room(self) -> int:
        """The bytes of a packed block. A workspace counts against the memory budget."""
        machine, work = self.machine, self.nest.volume() * self.products.inner
        if not isinstance(work, int):
            return machine.packed_bytes
        least = machine.core.cache_kib[0] << 10
        return min(max(work // machine.packed_byte_work, least), machine.packed_bytes)

    def _blocks(self, schedule: Blocked, units: Units, depth: int) -> Blocked:
        machine, total = self.machine, self.arithmetic.total.bytes
        room, line = self._room(), depth * total // self.arithmetic.group  # in bytes

        def side(fitting: int, unit: int, factor: Nest) -> int:
            most = max(min(fitting, machine.widest_block) // unit, 1)
            extent = factor.axes[-2].extent
            if isinstance(extent, int):
                most = _even(max(_ceildiv(extent, unit), 1), most)
            return most * unit

        left, count = self.lefts[0], len(self.products.pairs)
        finished = 2 * units.finished * total * count  # for each column: sums, and their transpose
        columns = side(
            room // max(line * len(self.rights), finished), units.columns, self.rights[0]
        )
        rows = side(3 * room // (2 * total * columns * count), units.rows, left)
        packed = side(room // (3 * line * len(self.lefts)), units.rows, left)
        # Fewer rows of panels would be shorter runs of memory.
        stolen = machine.stolen_rows if is_along_inner(left) else max(machine.stolen_rows, packed)
        return replace(
            schedule,
            depth=depth,
            columns=columns,
            rows=rows,
            packed_rows=packed,
            stolen_rows=stolen,
        )

    def _traffic(self, schedule: Blocked) -> float:
        """What a schedule spends on moving operands and sums, in multiply-adds."""
        machine, blocks = self.machine, _ceildiv(self.inner, schedule.depth)
        sums = len(self.products.pairs) * self.height * self.width
        time = machine.waiting_cost * (blocks - 1) * sums
        for factor, packing in zip(self.products.factors, schedule.packing, strict=True):
            if is_lhs(factor) != self.swapped:
                across, passes = schedule.packed_rows, _ceildiv(self.width, schedule.columns)
            else:
                across = schedule.columns
                passes = _ceildiv(self.height, schedule.rows) if blocks > 1 else 1
            run = min(schedule.depth, self.inner) if is_along_inner(factor) else across
            each = machine.packing_cost if packing.is_packed else machine.reading_cost
            each *= 1 + machine.short_run_bytes / (run * self.products.dtype.bytes)
            time += each * passes * self._lines(factor) * self.inner
        return time
