"""The sizes that follow from a product's schedule, and where things lie in a thread's workspace."""

import math
from typing import overload

from ....dialects import sizes
from ....dialects.machines import Cpu
from ....dialects.machines.cpus import LINE_BYTES
from ....dialects.sizes import Size
from ...nests.nest import Nest
from ...schedules.fields import require
from .arithmetic import Arithmetic
from .factors import is_lhs
from .schedule import Blocked

_MOST_BYTES = 1 << 26


def round_up(count: int, unit: int) -> int:
    return count + -count % unit


@overload
def padded(count: int) -> int: ...
@overload
def padded(count: Size) -> Size: ...
def padded(count: Size) -> Size:
    """Bytes in an odd number of cache lines, so that rows of them fall into different sets."""
    return ((count + LINE_BYTES - 1) // LINE_BYTES // 2 * 2 + 1) * LINE_BYTES


class Units:
    """What the sides of a block must be multiples of, so that tiles and vectors start at them."""

    def __init__(self, nest: Nest, schedule: Blocked, arithmetic: Arithmetic) -> None:
        assert nest.products is not None
        rows, columns = schedule.tile
        trip = schedule.width * max(1, *(sweep.unroll for sweep in schedule.sweeps))
        self.panel = math.lcm(rows, arithmetic.lanes)  # the rows in a panel of the left operand
        # The epilogue takes so many rows of sums at a time.
        self.finished = math.lcm(self.panel, trip) if schedule.swapped else rows
        self.rows, self.columns = self.finished, columns
        for factor, packing in zip(nest.products.factors, schedule.packing, strict=True):
            if packing.placement == "panels" and is_lhs(factor) != schedule.swapped:
                self.rows = math.lcm(self.rows, self.panel)
        if not schedule.swapped:
            self.columns = math.lcm(columns, trip)
        if nest.having("row"):  # the epilogue sweeps over whole rows
            self.columns = round_up(nest.estimate(nest.axes[-1].extent), self.columns)


class Workspace:
    """Offsets and strides are in bytes. Raises `FieldError` for blocks that cannot work."""

    def __init__(self, nest: Nest, schedule: Blocked, machine: Cpu) -> None:
        products = nest.products
        assert products is not None
        self.arithmetic = arithmetic = Arithmetic.of(products.dtype, machine)
        self.units = units = Units(nest, schedule, arithmetic)
        self._verify(nest, schedule)
        lanes, word, columns = arithmetic.lanes, arithmetic.word.bytes, schedule.columns
        self.size = LINE_BYTES  # the first line is for the count of `items.share_out`
        self.part: Size = products.inner  # the inner axis of one item
        if products.parts > 1:
            chains = sizes.ceildiv(products.inner, products.parts * products.chain)
            self.part = chains * products.chain
        self.may_be_deep = not (isinstance(self.part, int) and self.part <= schedule.depth)

        depth = schedule.depth if self.may_be_deep else nest.estimate(self.part)
        steps = round_up(-(-depth // arithmetic.group), lanes)
        self.packed_row = padded(steps * word)
        self.left_panel = padded(steps * units.panel * word)
        self.right_panel = padded(steps * schedule.tile[1] * word)
        self.packed: list[int] = []
        for factor, packing in zip(products.factors, schedule.packing, strict=True):
            is_left = is_lhs(factor) != schedule.swapped
            if not packing.is_packed:
                size = 0
            elif packing.placement == "rows":
                size = (schedule.packed_rows if is_left else columns) * self.packed_row
            elif is_left:
                size = schedule.packed_rows // units.panel * self.left_panel
            else:
                size = columns // schedule.tile[1] * self.right_panel
            self.packed.append(self._take(size))
        is_staged = any(packing.placement == "transposed" for packing in schedule.packing)
        self.staging = self._take(lanes * self.packed_row if is_staged else 0)

        self.sums_row = padded(columns * word)
        rows = schedule.rows if self.may_be_deep else units.finished
        self.sums = [self._take(rows * self.sums_row) for _ in products.pairs]
        self.transposed_row = padded(units.finished * word)
        size = columns * self.transposed_row if schedule.swapped else 0
        self.transposed = [self._take(size) for _ in products.pairs]
        self._take(8 * schedule.width)  # a masked vector of the epilogue reads whole sums
        self.size = round_up(self.size, LINE_BYTES)
        problem = f"the blocks then take {self.size} bytes"
        require(self.size <= _MOST_BYTES, "columns", columns, problem)

    def _take(self, size: int) -> int:
        self.size += size
        return self.size - size

    def _verify(self, nest: Nest, schedule: Blocked) -> None:
        products, arithmetic, (rows, columns) = nest.products, self.arithmetic, schedule.tile
        assert products is not None
        schedule.verify_packing(products, arithmetic)
        lanes = 1 if products.is_dot else arithmetic.lanes
        require(columns % lanes == 0, "tile", schedule.tile, f"a vector has {lanes} columns")
        require(rows * columns <= 64 * lanes, "tile", schedule.tile, "that is over 64 sums")
        is_known = isinstance(nest.axes[-1].extent, int) or not nest.having("row")
        require(is_known, "columns", schedule.columns, "a block must hold a row of unknown length")
        for name, unit in (
            ("columns", self.units.columns),
            ("rows", self.units.rows),
            ("packed_rows", self.units.rows),
        ):
            side = getattr(schedule, name)
            require(side % unit == 0, name, side, f"must be a multiple of {unit}")
