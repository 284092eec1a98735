"""Chooses the tile, the box and the blocks of a convolution, by estimating the time of each.

Only the convolution's shapes decide those, and not what is fused with it.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ....dialects import sizes
from ....dialects.machines import Cpu
from ....dialects.machines.cpus import LINE_BYTES
from ....dialects.ops.convolutions import Window
from ...nests.nest import Nest
from ..products.arithmetic import Arithmetic
from ..products.panels import Later
from ..schedule import Vectorised
from .blocks import CHAIN_STEPS
from .filters import Panels
from .schedule import Convolving, Loading, depth_unit, image_strides, loadable_axes

_MOST_ROWS, _MOST_DEPTHWISE_ROWS = 8, 9  # of a tile: each takes a general register for its address
_MOST_VECTORS = 6
_MOST_SPAN = 1 << 27  # bytes of an image that is read in place; offsets in a box have 32 bits
_TILES_TRIED = 5
_BOX_POSITIONS = 32, 64, 96, 128, 192, 256, 512, 1024
_BLOCK_SIDES = 16, 32, 64, 128, 256, 512
_DYNAMIC_EXTENT = 8  # a dynamic size may grow beyond the one that was traced, so counts as so long


def choose(nest: Nest, machine: Cpu, epilogue: Vectorised) -> Convolving:
    return _Chooser(nest, machine).choose(epilogue)


def _ceildiv(a: int, b: int) -> int:
    return -(-a // b)


def _even(count: int, most: int, unit: int = 1) -> int:
    """The longest of the nearly equal pieces of whole units that `count` is cut into."""
    units = _ceildiv(count, unit)
    return _ceildiv(units, _ceildiv(units, max(most // unit, 1))) * unit


class _Box(NamedTuple):
    positions: float
    patch: float  # its places in the image
    places: float  # those that tiles take as rows or steps: positions, or Winograd's tiles


class _Chooser:
    """Times are counted in multiply-adds of whole vectors."""

    def __init__(self, nest: Nest, machine: Cpu) -> None:
        assert nest.convolution is not None
        self.nest, self.machine, self.own = nest, machine, nest.convolution
        self.arithmetic = Arithmetic.of(self.own.total, machine)
        self.lanes = self.arithmetic.lanes
        self.vectors = _ceildiv(self.own.columns, self.lanes)
        self.panels = Panels.of(self.own, self.lanes)
        self.planes = (self.own.winograd + 2) ** 2 if self.own.winograd else self.own.taps
        self.transform = self.planes * machine.convolution.transform if self.own.winograd else 0
        self.extents = [max(nest.estimate(window.positions), 1) for window in self.own.windows]
        for axis, window in enumerate(self.own.windows[1:], 1):
            if not isinstance(window.positions, int):
                self.extents[axis] = max(self.extents[axis], _DYNAMIC_EXTENT)

    def choose(self, epilogue: Vectorised) -> Convolving:
        """For each shape of tile, the box and the depth are improved in turn."""
        own, loading = self.own, tuple(map(self._loading, self.own.factors))
        has_few = own.channels < self.lanes and not (own.winograd or own.is_depthwise)
        boxes, depths = list(dict.fromkeys(self._boxes())), self._depths()
        start = Convolving(
            **vars(epilogue),
            tile=(),
            steps_ahead=0 if own.is_depthwise else self.machine.steps_ahead,
            box=boxes[len(boxes) // 2],
            depth=depths[len(depths) // 2],
            columns=1,
            loading=loading,
            direct=self.panels is not None,
            in_place=self._reads_in_place(),
            by_boxes=self._goes_by_boxes(),
            planar=has_few and loading[0].along == "width",
        )

        def best_with(tile: tuple[int, int]) -> Convolving:
            widths = self._columns(tile)
            best = replace(start, tile=tile, columns=widths[0])
            best = min((replace(best, box=x) for x in boxes), key=time)
            best = min((replace(best, depth=x) for x in depths), key=time)
            best = min((replace(best, columns=x) for x in widths), key=time)
            return min((replace(best, box=x) for x in boxes), key=time)

        time = functools.cache(self._time)
        best = min(map(best_with, self._tiles()), key=time)
        if not self.panels or own.is_depthwise:
            return best
        strips = _ceildiv(math.prod(best.box) // max(own.winograd**2, 1), best.tile[0])
        return replace(best, lookahead=Later.lines_for(best.tile[1] * own.total.bytes, strips))

    def _reads_in_place(self) -> bool:
        """If each place is used once and its channels lie side by side, packing is only a copy."""
        strides, own = image_strides(self.own), self.own
        if strides is None or own.taps > 1 or strides[-1] != own.total.bytes:
            return False
        sides = (*map(Window.reach, own.windows, self.extents), own.channels)
        return sum(map(operator.mul, sides, strides)) < _MOST_SPAN

    def _goes_by_boxes(self) -> bool:
        """Each thread then reads the part of the image that it wrote, and all of a small filter."""
        own = self.own
        is_small = own.is_depthwise or own.columns * self.planes <= 2 * math.prod(self.extents)
        return self.panels is not None and is_small

    def _loading(self, factor: Nest) -> Loading:
        """Along the axis on which its largest load is contiguous, if vectors may lie so."""
        axes, machine = loadable_axes(self.own, factor), self.machine
        loads = {x: factor.estimate(x.data.span) for x in factor.scalars() if x.kind == "load"}
        if not loads:
            return Loading(along=axes[0].name)
        largest = max(loads, key=loads.__getitem__)
        along = next((a for a in axes if sizes.slope(largest.exprs[0], a.name) == 1), axes[0])
        if 8 * loads[largest] * largest.dtype.bytes < machine.prefetched_bytes:
            return Loading(along=along.name)
        # A square that is transposed takes several times as long as a plain run.
        return Loading(
            along=along.name, ahead=machine.lines_ahead // (2 if along is axes[0] else 8)
        )

    def _tiles(self) -> list[tuple[int, int]]:
        if self.own.is_depthwise:
            rows = _even(self.own.taps * self.own.channels, _MOST_DEPTHWISE_ROWS)
            return [(rows if self.own.is_gradient else _MOST_ROWS, self.lanes)]
        fitting = [
            (rows, vectors * self.lanes)
            for rows in range(2, _MOST_ROWS + 1)
            for vectors in range(1, min(_MOST_VECTORS, self.vectors) + 1)
            if self.arithmetic.registers(rows, vectors) <= self.machine.vector_registers
            and not (self.panels and self.panels.width % (vectors * self.lanes))
        ]
        return sorted(fitting, key=lambda tile: self._step_time(tile) / tile[0])[:_TILES_TRIED]

    def _step_time(self, tile: tuple[int, ...]) -> float:
        """Of one step of a strip, across all columns. Loads cost a little even if hidden."""

        def step(vectors: int) -> float:
            bound = max(tile[0] * vectors, tile[0] + vectors, self.machine.core.fma_chains)
            return bound + self.machine.convolution.load * (tile[0] + 2 * vectors + 4)

        whole, rest = divmod(self.vectors, tile[1] // self.lanes)
        return whole * step(tile[1] // self.lanes) + (step(rest) if rest else 0)

    def _columns(self, tile: tuple[int, int]) -> list[int]:
        unit = math.lcm(tile[1], 8)  # an epilogue may write whole bytes of a packed mask
        return sorted({_even(self.own.columns, side, unit) for side in _BLOCK_SIDES[2:]})

    def _depths(self) -> list[int]:
        channels, unit = self.own.channels, depth_unit(self.own)
        return sorted({min(_even(channels, side, unit), channels) for side in _BLOCK_SIDES})

    def _boxes(self) -> Iterator[tuple[int, ...]]:
        """Long lines make for long runs of memory, and square boxes for small patches."""
        unit, last = self.own.winograd or 1, len(self.extents) - 1
        for positions, lines in itertools.product(_BOX_POSITIONS, (1, 4)):
            left, sides = positions * max(unit * unit // 4, 1), list[int]()
            for axis in range(last, 0, -1):
                most = left // (lines * unit) if axis > 1 else left
                sides.insert(0, _even(self.extents[axis], most, unit))
                left = max(left // sides[0], 1)
            is_static = isinstance(self.own.windows[0].positions, int)
            yield (_even(self.extents[0], left) if is_static else min(left, 8), *sides)

    def _time(self, schedule: Convolving) -> float:
        own, machine, costs = self.own, self.machine, self.machine.convolution
        size = self._bytes(schedule)
        grid = [_ceildiv(n, side) for n, side in zip(self.extents, schedule.box, strict=True)]
        box = self._average_box(grid)
        down = _ceildiv(own.channels, schedule.depth)
        across = _ceildiv(own.columns, schedule.columns)
        spilled = max(size - machine.convolution_bytes, 0) / LINE_BYTES * costs.spilled_line
        each = across * (self._patch_time(schedule, box) + down * (costs.block + spilled))
        if own.is_gradient:
            each += self._gradient_time(schedule, box, down)
            total, items = math.prod(grid) * each, down * across * own.parts
        else:
            each += self._forward_time(schedule, box, down)
            packings = math.prod(grid) if down > 1 else 1
            each_vector = own.taps * costs.filter_vector + self.transform
            if self.panels:  # which come from a further cache each time, unless they stay
                each_vector = self.planes * costs.panel_vector
            total = math.prod(grid) * each + packings * own.channels * self.vectors * each_vector
            items = math.prod(grid) * across
        total *= max(size / costs.most_bytes, 1)
        return total * (1 + costs.idle_items / (items * own.groups))

    def _bytes(self, schedule: Convolving) -> int:
        """About the size of its `Workspace`, which takes too long to lay out for each option."""
        own, depth, columns = self.own, schedule.depth, schedule.columns
        channels = columns * depth if own.is_depthwise else depth
        if not schedule.planar:
            channels += self.lanes
        patch = math.prod(map(Window.reach, own.windows, schedule.box)) * channels
        positions = math.prod(schedule.box) * math.prod(window.period for window in own.windows)
        words = patch + (positions + depth * own.taps) * columns
        if own.winograd:
            words += self.planes * (
                positions // own.winograd**2 * (channels + columns) + depth * columns
            )
        return words * own.total.bytes

    def _average_box(self, grid: list[int]) -> _Box:
        own, sides = self.own, [n / count for n, count in zip(self.extents, grid, strict=True)]
        pairs = zip(own.windows, sides, strict=True)
        patch = math.prod((n - 1) * window.step + len(window.offsets) for window, n in pairs)
        places = math.prod(sides)
        if own.winograd:
            tiles = math.prod(_ceildiv(n, own.winograd) for n in self.extents[1:])
            places = self.extents[0] * tiles / math.prod(grid)
        return _Box(math.prod(sides), patch, places)

    def _packing(self, count: int, total: int) -> float:
        """Of one vector, if a block has `count` of the tensor's `total` channels or columns."""
        costs, run = self.machine.convolution, count * self.own.total.bytes
        return costs.patch_vector * (1 + costs.short_run_bytes / run if count < total else 1)

    def _patch_time(self, schedule: Convolving, box: _Box) -> float:
        """For all channels, and one block of the columns."""
        own = self.own
        if schedule.in_place:
            return (
                box.patch
                * _ceildiv(own.channels, self.lanes)
                * self.machine.convolution.panel_vector
            )
        if own.is_depthwise:
            vectors = own.channels * self.vectors / _ceildiv(own.columns, schedule.columns)
            return vectors * box.patch * self._packing(schedule.columns, own.columns)
        vectors = (
            own.channels / self.lanes if schedule.planar else _ceildiv(own.channels, self.lanes)
        )
        packing = self._packing(schedule.depth, own.channels)
        return vectors * (box.patch * packing + box.places * self.transform)

    def _forward_time(self, schedule: Convolving, box: _Box, blocks: int) -> float:
        own, costs = self.own, self.machine.convolution
        steps = own.channels * self.planes + costs.chain * blocks * (
            self.planes if own.winograd else 1
        )
        time = math.ceil(box.places / schedule.tile[0]) * steps * self._step_time(schedule.tile)
        return time + self.vectors * box.positions * self._packing(schedule.columns, own.columns)

    def _gradient_time(self, schedule: Convolving, box: _Box, blocks: int) -> float:
        own, costs, rows = self.own, self.machine.convolution, schedule.tile[0]
        strips = _ceildiv(schedule.depth * own.taps, rows)
        if own.winograd:
            strips = _ceildiv(schedule.depth, rows) * self.planes
        steps = box.places + costs.chain * math.ceil(box.places / CHAIN_STEPS)
        packing = box.positions * self._packing(schedule.columns, own.columns)
        packing += box.places * self.transform
        return blocks * (strips * steps * self._step_time(schedule.tile) + self.vectors * packing)
