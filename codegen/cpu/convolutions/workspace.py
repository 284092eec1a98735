"""Where things lie in a thread's workspace, for a convolution."""

import math
import operator
from typing import NamedTuple

from ....dialects.machines import Cpu
from ....dialects.machines.cpus import LINE_BYTES
from ...nests.nest import Nest
from ...schedules.fields import require
from ..products.arithmetic import Arithmetic
from ..products.workspace import padded, round_up
from .filters import Panels
from .schedule import Convolving, image_strides
from .tables import ENTRY_BYTES, SPARE_ENTRIES

_MOST_BYTES = 1 << 26


class Block(NamedTuple):
    """A packed operand. It has a side and a stride for each axis of its factor."""

    start: int
    sides: tuple[int, ...]
    strides: tuple[int, ...]
    is_padded: tuple[bool, ...] = ()  # along which of the first axes it may reach past the tensor


class Planes(NamedTuple):
    """A matrix for each element of a tile that Winograd's method has transformed."""

    start: int
    plane: int
    row: int


def dense(sides: tuple[int, ...], last: int) -> tuple[int, ...]:
    """Row-major strides."""
    return tuple(last * math.prod(sides[axis + 1 :]) for axis in range(len(sides)))


class Workspace:
    """Offsets and strides are in bytes. Raises `FieldError` for blocks that cannot work."""

    def __init__(self, nest: Nest, schedule: Convolving, machine: Cpu) -> None:
        own = nest.convolution
        assert own is not None
        self.own, self.schedule, self.machine = own, schedule, machine
        self.arithmetic = Arithmetic.of(own.total, machine)
        self.lanes, self.word = self.arithmetic.lanes, own.total.bytes
        self.panels = Panels.of(own, self.lanes) if schedule.direct else None
        self._verify()
        self.size = LINE_BYTES  # the first line is for the count of `items.share_out`
        depth, positions = schedule.depth, math.prod(schedule.box)
        self.row = schedule.columns * self.word  # of the sums, and of the right operand
        if schedule.columns > schedule.tile[1]:
            self.row = padded(self.row)
        padded_axes = (w.may_reach_outside or bool(own.winograd) for w in own.windows[1:])
        self.patch = self._patch()._replace(is_padded=(False, *padded_axes))
        self.right, self.right_row = self._right(), self.row
        if self.panels and not own.winograd:
            self.right_row = self.panels.width * self.word
        if own.winograd and own.is_gradient:  # whose tiles reach past the edges
            self.right = self.right._replace(is_padded=(False, True, True))
        longest = max(*self.patch.sides, *self.right.sides, depth * own.taps)
        self.staged_row = padded(round_up(longest, self.lanes) * self.word)
        self.staging = self._take(self.lanes * self.staged_row)

        # What Winograd's method fails on is rare, so one small routine redoes it for all kernels.
        self.direct_tile = (8, self.lanes) if own.winograd else schedule.tile
        self.phases = math.prod(window.period for window in own.windows)
        most_taps = math.prod(max(each.taps for each in window.phases) for window in own.windows)
        height, steps = self._rows_and_steps(positions, depth * most_taps)
        self.phase_sums = round_up(height, self.direct_tile[0]) * self.row
        self.sums = self._take(self.phases * self.phase_sums)
        self.phase_steps = (steps + SPARE_ENTRIES) * ENTRY_BYTES
        self.steps = self._take(self.phases * self.phase_steps)
        self.rows = self._take((height + SPARE_ENTRIES) * ENTRY_BYTES)
        if own.winograd:
            self._take_planes(positions // own.winograd**2)
        problem = f"the blocks then take {self.size} bytes"
        require(self.size <= _MOST_BYTES, "box", schedule.box, problem)

    def _rows_and_steps(self, places: int, terms: int) -> tuple[int, int]:
        """A convolution has a row for each place, and a filter's gradient sums over them."""
        return (terms, places) if self.own.is_gradient else (places, terms)

    def _take_planes(self, tiles: int) -> None:
        depth = self.schedule.depth
        height, steps = self._rows_and_steps(tiles, depth)
        self.left_planes = self._planes(tiles, self._channels(depth))
        self.right_planes = self._planes(0 if self.panels else steps, self.row)
        self.sum_planes = self._planes(round_up(height, self.schedule.tile[0]), self.row)
        self.tiles = self._take((tiles + SPARE_ENTRIES) * ENTRY_BYTES)
        self.filters = self._take((depth + SPARE_ENTRIES) * ENTRY_BYTES)

    def _take(self, size: int) -> int:
        start = self.size
        self.size += round_up(size, LINE_BYTES)
        return start

    def _channels(self, count: int) -> int:
        return padded(round_up(count, self.lanes) * self.word)

    def _patch(self) -> Block:
        own, schedule = self.own, self.schedule
        sides = tuple(w.reach(n) for w, n in zip(own.windows, schedule.box, strict=True))
        channels = schedule.depth
        if schedule.in_place and (in_memory := image_strides(own)):
            reach = sum(map(operator.mul, (*sides, channels), in_memory))
            require(reach < 2**31, "in_place", True, "a box would span 2 GiB")
            return Block(0, (*sides, channels), in_memory)
        if own.is_depthwise:
            line = self._channels(schedule.columns)
            strides = (*dense((*sides, channels), line), self.word)
            return self._block((*sides, channels, schedule.columns), strides, line * channels)
        if schedule.planar:
            plane, *places = dense((channels, *sides), self.word)
            return self._block((*sides, channels), (*places, plane), self.word)
        has_few = (
            channels < self.lanes and schedule.loading[0].along == "channel" and not own.winograd
        )
        place = channels * self.word if has_few else self._channels(channels)
        return self._block((*sides, channels), (*dense(sides, place), self.word), place)

    def _right(self) -> Block:
        own, schedule, word = self.own, self.schedule, self.word
        if own.is_gradient:
            strides = (*dense(schedule.box, self.row), word)
            return self._block((*schedule.box, schedule.columns), strides, self.row)
        depth = 0 if self.panels and not own.winograd else schedule.depth
        if schedule.loading[1].along == "channel":  # it is transposed in whole squares
            depth = round_up(depth, self.lanes)
        strides = 0, word, own.taps * self.row, self.row
        return self._block((1, schedule.columns, depth, own.taps), strides, self.row)

    def _block(self, sides: tuple[int, ...], strides: tuple[int, ...], step: int) -> Block:
        """Packing may write a square of vectors past the end, which are `step` bytes apart."""
        size = max(side * stride for side, stride in zip(sides, strides, strict=True))
        return Block(self._take(size + self.lanes * step), sides, strides)

    def _planes(self, rows: int, row: int) -> Planes:
        plane = padded(rows * row)
        return Planes(self._take((self.own.winograd + 2) ** 2 * plane), plane, row)

    def _verify(self) -> None:
        schedule, lanes, (rows, columns) = self.schedule, self.lanes, self.schedule.tile
        require(columns % lanes == 0, "tile", schedule.tile, f"a vector has {lanes} columns")
        is_small = rows <= SPARE_ENTRIES and rows * columns <= 64 * lanes
        require(is_small, "tile", schedule.tile, f"that is over {SPARE_ENTRIES} rows or 64 sums")
        is_single = columns == lanes or not self.own.is_depthwise
        require(is_single, "tile", schedule.tile, "a depthwise tile is one vector wide")
        if schedule.direct:
            require(self.panels is not None, "direct", True, "the filter does not lie in panels")
            assert self.panels is not None
            is_single = self.panels.width >= self.own.columns
            problem = f"must divide the panels of {self.panels.width} columns"
            require(is_single or self.panels.width % columns == 0, "tile", schedule.tile, problem)
        unit = math.lcm(columns, schedule.trip)
        problem = f"must be a multiple of {unit}"
        require(schedule.columns % unit == 0, "columns", schedule.columns, problem)
