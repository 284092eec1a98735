"""Where attention's blocks lie in a thread's memory. With head sizes, that may be dynamic."""

from typing import NamedTuple

from ....dialects import sizes
from ....dialects.machines import Cpu
from ....dialects.machines.cpus import LINE_BYTES
from ....dialects.sizes import Size
from ...nests.nest import Nest
from ..products.factors import is_lhs
from ..products.workspace import padded
from .schedule import Attending, arithmetic_of


class Area(NamedTuple):
    """In bytes."""

    start: Size
    stride: Size  # from one row to the next, or from one panel


class Workspace:
    """Raises `FieldError` for blocks that cannot work."""

    def __init__(self, nest: Nest, schedule: Attending, machine: Cpu) -> None:
        attention = nest.attention
        assert attention is not None
        self.arithmetic = arithmetic = arithmetic_of(attention, machine)
        schedule.verify_blocks(attention, arithmetic)
        self.word = arithmetic.word.bytes
        lanes = arithmetic.lanes
        is_forward = bool(attention.logits)
        self.end: Size = LINE_BYTES  # the first line is for the count of `items.share_out`
        held = schedule.item_queries if is_forward else schedule.queries  # queries at a time
        lengths = {"keys": schedule.keys, "queries": schedule.queries}

        # For each factor, its packed block, and the rows in which it waits to be transposed.
        self.packed: list[tuple[Area, Area]] = []
        for factor in (factor for pair in attention.scores for factor in pair):
            size = sizes.ceildiv(factor.axes[-1].extent, lanes) * lanes
            if is_lhs(factor):
                rows = self._rows(held, size)
                self.packed.append((rows, rows))
            else:
                width = schedule.score_tile[1]
                self.packed.append(
                    (self._rows(schedule.keys // width, size * width), self._rows(lanes, size))
                )
        self.sums: list[Area] = []
        for each in attention.sums:
            size = each.rows.axes[-2].extent
            width = schedule.sum_tile[1]
            length = lengths[each.axis]
            panels = self._rows(sizes.ceildiv(size, width), length * width)
            self.packed.append((panels, self._rows(lanes, length)))
            count = held if each.axis == "keys" else schedule.keys
            self.sums.append(self._rows(count, sizes.ceildiv(size, lanes) * lanes))

        # Weights take the places of the scores.
        count = max(len(attention.scores), len({each.weights for each in attention.sums}))
        self.blocks = [self._rows(schedule.queries, schedule.keys) for _ in range(count)]
        if is_forward:
            self.peaks, self.totals = self._take(held), self._take(held * lanes)
            self.largest = self._take(schedule.queries * lanes)
            self.shifts, self.scales = (self._take(schedule.queries) for _ in range(2))

    @property
    def size(self) -> int:
        """What the launch lends each thread. Blocks of a dynamic size are on the heap."""
        return self.end if isinstance(self.end, int) else LINE_BYTES

    def _take(self, words: Size) -> Size:
        start = self.end
        self.end += sizes.ceildiv(words * self.word, LINE_BYTES) * LINE_BYTES
        return start

    def _rows(self, count: Size, words: Size) -> Area:
        start, stride = self.end, padded(words * self.word)
        self.end += count * stride
        return Area(start, stride)
