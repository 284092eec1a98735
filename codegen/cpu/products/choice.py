"""Chooses the tile, the blocks and the packing of a product, from the machine model."""

from dataclasses import replace

from ....dialects import sizes
from ....dialects.machines import Cpu
from ...nests.nest import INNER, Nest
from ..schedule import Vectorised
from .arithmetic import Arithmetic
from .schedule import Blocked, Packing, contiguous_buffers, in_memory, is_lhs, placements
from .workspace import Units, Workspace

_MOST_ROWS = 8  # of a tile: each takes a general register for its address
_MOST_VECTORS = 8  # of a tile, and so the most variants for the edge of a dynamic size


def choose(nest: Nest, machine: Cpu, epilogue: Vectorised) -> Blocked:
    return _Chooser(nest, machine).choose(epilogue)


class _Chooser:
    def __init__(self, nest: Nest, machine: Cpu) -> None:
        assert nest.products is not None
        self.nest, self.machine, self.products = nest, machine, nest.products
        self.arithmetic = Arithmetic.of(self.products.dtype, machine)
        self.inner = max(-(-nest.estimate(self.products.inner) // self.products.parts), 1)
        self.swapped = self._is_swapped()
        self.lefts = [f for f in self.products.factors if is_lhs(f) != self.swapped]
        self.rights = [f for f in self.products.factors if is_lhs(f) == self.swapped]
        self.height, self.width = self._lines(self.lefts[0]), self._lines(self.rights[0])

    def choose(self, epilogue: Vectorised) -> Blocked:
        tile = self._tile()
        large = (
            name
            for name, (buffer, _) in contiguous_buffers(self.nest).items()
            if self._is_large(self.nest.estimate(buffer.span) * buffer.dtype.bytes)
            and name not in epilogue.streaming
        )
        schedule = Blocked(
            **vars(epilogue),
            swapped=self.swapped,
            tile=tile,
            tile_unroll=1 if self.products.is_dot else self.machine.tile_unroll,
            steps_ahead=self.machine.steps_ahead if not self.products.is_dot else 0,
            packing=tuple(self._packing(factor, tile) for factor in self.products.factors),
            prefetch_results=() if self.swapped else tuple(large),
            depth=self.products.chain,
            columns=1,
            rows=1,
            stolen_rows=self.machine.stolen_rows,
            packed_rows=1,
        )
        return self._with_blocks(schedule)

    def _lines(self, factor: Nest) -> int:
        return max(self.nest.estimate(factor.axes[-2].extent), 1)

    def _is_large(self, size: int) -> bool:
        return 4 * size >= self.machine.prefetched_bytes

    def _is_swapped(self) -> bool:
        """A few rows had better be packed, and the weights read where they lie.

        A few columns would leave most lanes idle, where many rows can be packed without turning.
        """
        lhs, rhs = self.products.factors[:2]
        rows, columns = self._lines(lhs), self._lines(rhs)
        if self.products.is_dot or self.nest.reductions:
            return False
        lanes = self.arithmetic.lanes
        if 2 * columns <= lanes <= rows:
            return not _is_along_inner(lhs)
        is_skinny = (
            lanes < 2 * rows and rows <= self.machine.few_product_rows and 2 * rows <= columns
        )
        return is_skinny and _is_along_inner(rhs) and self.inner >= 2 * rows

    def _tile(self) -> tuple[int, int]:
        """The one that takes the fewest cycles, edges included."""
        arithmetic, machine = self.arithmetic, self.machine
        lanes = 1 if self.products.is_dot else arithmetic.lanes
        vectors = -(-self.width // lanes)
        is_static = isinstance(self.rights[0].axes[-2].extent, int)
        has_panels = not self.products.is_dot and not _is_along_inner(self.lefts[0])

        def cycles(rows: int, columns: int) -> float:
            """Of a step, in multiply-adds. Loads cost a little even where they are hidden."""
            loads, sums = rows + columns, rows * columns
            return max(sums, loads, machine.core.fma_chains) + (rows + 3 * columns + 2) / 16

        def time(tile: tuple[int, int]) -> float:
            rows, columns = tile
            whole, rest = divmod(vectors, columns)
            edge = columns if self.products.is_dot else rest
            strip = whole * cycles(rows, columns) + (cycles(rows, edge) if rest else 0)
            # Tiles that do not divide a vector make for long units, which threads share badly.
            is_odd = (has_panels or self.swapped) and arithmetic.lanes % rows
            is_odd = is_odd or (
                self.products.is_dot and vectors > columns and columns.bit_count() > 1
            )
            return -(-self.height // rows) * strip * (1.05 if is_odd else 1)

        most = _MOST_VECTORS if is_static or self.products.is_dot else _MOST_VECTORS // 2
        tiles = [
            (rows, columns)
            for rows in range(1, min(_MOST_ROWS, self.height) + 1)
            for columns in range(1, min(most, vectors) + 1)
            if arithmetic.registers(rows, columns) <= machine.vector_registers
        ]
        rows, columns = min(tiles, key=time)
        return rows, columns * lanes

    def _packing(self, factor: Nest, tile: tuple[int, int]) -> Packing:
        is_left, is_dot = is_lhs(factor) != self.swapped, self.products.is_dot
        allowed = placements(factor, is_left, is_dot, self.arithmetic)
        size = self._lines(factor) * self.inner * self.products.dtype.bytes
        batch = self.nest.estimate(sizes.product(axis.extent for axis in self.nest.axes[:-2]))
        is_along = _is_along_inner(factor)
        is_reused = self.width > tile[1] if is_left else self.height > tile[0]
        is_small = 2 * size <= self.machine.core.cache_kib[0] << 10
        if is_dot:
            is_wanted = True
            otherwise = "rows" if is_reused or not is_along else "inline"
        elif is_left:
            is_wanted, otherwise = is_along or is_small, "rows" if is_along else "panels"
        else:
            is_whole = sizes.exact_div(factor.axes[-2].extent, self.arithmetic.lanes) is not None
            is_few = self.height <= 2 * tile[0]
            is_wanted = (is_few or (is_small and is_whole)) and (
                is_whole or self.machine.has_masked_loads
            )
            otherwise = "transposed" if is_along else "panels"
        placement = "direct" if is_wanted and "direct" in allowed else otherwise
        ahead = self.machine.lines_ahead if self._is_large(size * batch) else 0
        if placement == "direct" and not (is_left or is_dot):  # each step is a jump in memory
            ahead = self.machine.steps_ahead if self._is_large(size) and self.width > tile[1] else 0
        elif placement == "direct" and (
            is_reused or (is_dot and min(self.height, self.width) <= 2)
        ):
            ahead = 0  # the hardware keeps up with a few long lines
        return Packing(placement=placement, ahead=ahead)

    def _with_blocks(self, schedule: Blocked) -> Blocked:
        """The depth decides the other sides. Try those that cut the inner axis evenly."""
        chain, units = self.products.chain, Units(self.nest, schedule, self.arithmetic)
        chains, most = -(-self.inner // chain), max(self.machine.deepest_block // chain, 1)
        depths = {-(-chains // -(-chains // n)) * chain for n in range(1, min(chains, most) + 1)}
        options = [self._blocks(schedule, units, depth) for depth in sorted(depths, reverse=True)]
        fitting = (
            option
            for option in options
            if Workspace(self.nest, option, self.machine).size <= self.machine.most_workspace
        )
        return min(fitting, key=self._traffic, default=options[-1])

    def _blocks(self, schedule: Blocked, units: Units, depth: int) -> Blocked:
        machine, total = self.machine, self.arithmetic.total.bytes
        line = depth * total // self.arithmetic.group  # its bytes, once it is packed

        def side(room: int, unit: int, factors: list[Nest]) -> int:
            most, extent = (
                max(min(room, machine.widest_block) // unit, 1),
                factors[0].axes[-2].extent,
            )
            if isinstance(extent, int):  # as the even blocks that it will be cut into
                count = max(-(-extent // unit), 1)
                most = -(-count // -(-count // most))
            return most * unit

        columns = side(
            machine.packed_bytes // (line * len(self.rights)), units.columns, self.rights
        )
        sums = 3 * machine.packed_bytes // (2 * total * columns * len(self.products.pairs))
        packed = machine.packed_bytes // (3 * line * len(self.lefts))
        rows, packed_rows = (side(room, units.rows, self.lefts) for room in (sums, packed))
        blocks = {"columns": columns, "rows": rows, "packed_rows": packed_rows}
        if not _is_along_inner(self.lefts[0]):  # fewer rows would be shorter runs of memory
            blocks["stolen_rows"] = max(schedule.stolen_rows, packed_rows)
        return replace(schedule, depth=depth, **blocks)

    def _traffic(self, schedule: Blocked) -> float:
        """What a schedule spends on moving operands and sums, in multiply-adds."""
        machine, blocks = self.machine, -(-self.inner // schedule.depth)
        size = self.products.dtype.bytes
        time = machine.waiting_cost * (blocks - 1) * self.height * self.width
        time *= len(self.products.pairs)
        for factor, packing in zip(self.products.factors, schedule.packing, strict=True):
            if is_lhs(factor) != self.swapped:
                across, passes = schedule.packed_rows, -(-self.width // schedule.columns)
            else:
                across = schedule.columns
                passes = -(-self.height // schedule.rows) if blocks > 1 else 1
            run = min(schedule.depth, self.inner) if _is_along_inner(factor) else across
            is_packed = packing.placement not in ("direct", "inline")
            each = machine.packing_cost if is_packed else machine.reading_cost
            each *= 1 + machine.short_run_bytes / (run * size)
            time += each * passes * self._lines(factor) * self.inner
        return time


def _is_along_inner(factor: Nest) -> bool:
    """Whether its elements lie closer along the inner axis than across it, by its largest load."""
    free, inner = factor.axes[-2:]
    if 1 in (free.extent, inner.extent):
        return free.extent == 1
    if found := in_memory(factor):
        return factor.estimate(found.along) <= factor.estimate(found.across)
    loads = [scalar for scalar in factor.scalars() if scalar.kind == "load"]
    if not loads:
        return True
    offset = max(loads, key=lambda load: factor.estimate(load.data.span)).exprs[0]
    origin = factor.hints | dict.fromkeys([*(a.name for a in factor.axes), *factor.lookups], 0)

    def reach(axis: str) -> int:
        return abs(sizes.estimate(offset, origin | {axis: 4}) - sizes.estimate(offset, origin))

    return reach(INNER) <= reach(free.name)
