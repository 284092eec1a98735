"""What a convolution and a filter's gradient both do with a box."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....dialects import sizes
from ....dialects.dtypes import BOOL, I64, U8
from ....dialects.machines import Cpu
from ....dialects.sizes import Size
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer, on_stack
from ...emitter.scope import Scope, unflatten
from ..accesses.memory import CpuMemory
from ..functions import Functions
from ..products import items
from ..products.panels import Later
from ..products.register_tiles import Sums, Tile, edge_widths
from ..products.strips import in_pieces
from ..vector_loops import Span
from . import planes, tables
from .epilogue import Epilogue
from .packing import Packer
from .schedule import Convolving
from .tables import LEFT, Table
from .winograd import Grids, Transforms
from .workspace import Workspace

CHAIN_STEPS = 64  # of a filter's gradient; so many positions of both operands fit the first cache


class Box(NamedTuple):
    """For each axis of the positions. Winograd's method computes whole tiles, past the edge too."""

    starts: list[Lanes]
    counts: list[Lanes]
    computed: list[Lanes]


class Share(NamedTuple):
    """The columns of an item, counted within their group."""

    group: Lanes
    columns: Span


class Blocks:
    """`team` is the thread's number and the count of threads. All indices here have 64 bits."""

    def __init__(
        self,
        scope: Scope,
        schedule: Convolving,
        functions: Functions,
        workspaces: Pointer,
        team: Span,
    ) -> None:
        nest, machine = scope.nest, scope.emit.target.machine
        assert nest.convolution and isinstance(machine, Cpu) and isinstance(scope.memory, CpuMemory)
        self.top, self.emit, self.own, self.schedule = scope, scope.emit, nest.convolution, schedule
        self.functions, self.workspaces, self.team = functions, workspaces.view(U8), team
        self.layout = layout = Workspace(nest, schedule, machine)
        self.memory = self.workspaces.at(team[0] * layout.size)
        self.epilogue = Epilogue(scope, scope.memory, schedule)
        self.patch, self.right = (
            Packer(scope, factor, block, loading, layout, self.memory, functions)
            for factor, block, loading in zip(
                self.own.factors, (layout.patch, layout.right), schedule.loading, strict=True
            )
        )
        self.sums, self.left = self.memory.at(layout.sums), self.patch.start
        self.rows, self.steps = (Table(self.memory.at(n)) for n in (layout.rows, layout.steps))
        self.transforms = Transforms(functions, layout.arithmetic, self.own.winograd, self.memory)
        self.needs_attempt = on_stack(self.emit, BOOL, 1)
        self.grid = [
            sizes.maximum(sizes.ceildiv(window.positions, side), 1)
            for window, side in zip(self.own.windows, schedule.box, strict=True)
        ]
        self.boxes = self.size(sizes.product(self.grid))

    def size(self, size: Size) -> Lanes:
        return self.top.first(size, I64)

    def share_out(self, count: Lanes, item: Callable[[Share, Lanes], None]) -> None:
        """Each block of the columns has `count` items."""
        emit, own, width = self.emit, self.own, self.schedule.columns
        blocks = -(-own.columns // width)

        def run(number: Lanes) -> None:
            share, item_number = emit.udiv(number, count), emit.urem(number, count)
            if self.schedule.by_boxes:
                shares = own.groups * blocks
                share, item_number = emit.urem(number, shares), emit.udiv(number, shares)
            group, block = unflatten(self.top, share, [own.groups, blocks])
            start = control.opaque(block * width) if blocks > 1 else self.size(0)
            stop = emit.imin(start + width, own.columns) if blocks > 1 else self.size(own.columns)
            item(Share(group, (start, stop)), item_number)

        with self.epilogue.scratch.allocated(self.top, self.schedule.scratch == "stack"):
            total = count * (own.groups * blocks)
            items.share_out(
                self.functions, self.workspaces, self.layout.size, self.team, total, run
            )
        self.epilogue.memory.fence()

    def piece(self, total: Lanes, number: Lanes, count: Lanes | int) -> Span:
        """One of `count` nearly equal ranges that cover `total`."""
        return self.emit.udiv(total * number, count), self.emit.udiv(total * (number + 1), count)

    def box(self, number: Lanes) -> Box:
        box, place = Box([], [], []), unflatten(self.top, number, self.grid)
        for axis, (window, side) in enumerate(
            zip(self.own.windows, self.schedule.box, strict=True)
        ):
            start, count = control.opaque(place[axis] * side), self.size(side)
            is_even = sizes.exact_div(window.positions, side) is not None
            if not (is_even and sizes.is_nonnegative(window.positions - 1)):
                count = self.emit.imin(self.size(window.positions) - start, side)
            unit = self.own.winograd if axis > 0 else 0  # the batch has no tiles
            box.starts.append(start)
            box.counts.append(count)
            box.computed.append(count + (unit - 1) & -unit if unit else count)
        return box

    def in_group(self, share: Share, span: Span, count: int) -> Span:
        """Of some channels or columns, where each group has `count`."""
        if self.own.groups == 1:
            return span
        return share.group * count + span[0], share.group * count + span[1]

    def pack_patch(self, box: Box, share: Share, channels: Span) -> None:
        spans = []
        for window, start, count in zip(self.own.windows, box.starts, box.computed, strict=True):
            first = start * window.step + window.offsets.start
            spans.append((first, first + (count - 1) * window.step + len(window.offsets)))
        spans.append(self.in_group(share, channels, self.own.channels))
        if self.schedule.in_place:
            self.left = self.patch.in_memory([start for start, _ in spans])
        else:
            self.patch.pack([*spans, share.columns] if self.own.is_depthwise else spans)

    def position_strides(self) -> list[int]:
        """In the patch."""
        pairs = zip(self.own.windows, self.layout.patch.strides, strict=False)
        return [window.step * stride for window, stride in pairs]

    def tap_strides(self) -> tuple[int, tuple[int, ...]]:
        """In the patch: that of the channels, and those of the window's axes."""
        strides, rank = self.layout.patch.strides, len(self.own.windows)
        return strides[rank], strides[1:rank]

    def attempts(self, attempt: Callable[[Lanes | None], None]) -> None:
        """`attempt` is told whether to use Winograd's method, and is repeated if that fails.

        A transform spreads an infinity or a NaN over a whole tile, and may overflow by itself.
        """
        if not self.own.winograd:
            attempt(None)
            return

        def once(number: Lanes, _: list[Lanes]) -> None:
            with control.when(self.needs_attempt.read()):
                attempt(number.eq(0))

        self.needs_attempt.write(self.emit.constant(True, BOOL))
        control.loop(self.emit, I64, (0, 2, 1), once)

    def _over_tiles(self, columns: Span, body: Callable[[Tile, Lanes], None]) -> None:
        """`body` gets the variant that fits each tile's columns, and their offset in bytes."""
        layout, (rows, width) = self.layout, self.layout.direct_tile
        variants = edge_widths(width // layout.lanes, self.own.columns, layout.lanes)

        def tile(own: Span) -> None:
            vectors, offset = self.vectors(own), (own[0] - columns[0]) * layout.word
            for variant in variants:
                with control.when(vectors.eq(variant) if len(variants) > 1 else None):
                    body(Tile(layout.arithmetic, rows, variant), offset)

        in_pieces(columns, width, tile)

    def vectors(self, span: Span) -> Lanes:
        return self.emit.ceildiv(span[1] - span[0], self.layout.lanes)

    def multiply(
        self,
        share: Share,
        channels: Span,
        steps: Table,
        counts: tuple[Lanes, Lanes, Lanes],
        sums: Sums,
    ) -> None:
        """By the direct method. `counts` are those of the rows, the steps and a chain's steps."""
        is_depthwise, layout = self.own.is_depthwise, self.layout

        def body(tile: Tile, offset: Lanes) -> None:
            left = self.left.at(offset if is_depthwise else 0)
            right, later = self.right.start.at(offset), None
            if layout.panels and not self.own.winograd:
                column = share.columns[0] + self.emit.udiv(offset, layout.word)
                right = layout.panels.address(self.top, share.group, column, channels[0])
                later = self._later(share, channels, column, counts[0])
            given = tables.Indexed(left, right, self.rows, steps, *counts, later)
            own = sums._replace(start=sums.start.at(offset))
            ahead = self.schedule.steps_ahead
            tables.multiply(self.functions, tile, given, own, is_depthwise, ahead)

        self._over_tiles(share.columns, body)

    def _later(self, share: Share, channels: Span, column: Lanes, rows: Lanes) -> Later | None:
        """The panel that the next tile will read: across, or else further down."""
        emit, panels, (height, width) = self.emit, self.layout.panels, self.schedule.tile
        if not (panels and self.schedule.lookahead):
            return None
        goes_down = (column + width >= share.columns[1]) & (channels[1] < self.own.channels)
        channel = emit.select(column + width < share.columns[1], channels[0], 0)
        start = panels.address(
            self.top,
            share.group,
            emit.select(goes_down, share.columns[0], column + width),
            emit.select(goes_down, channels[1], channel),
        )
        strips = emit.imax(emit.ceildiv(rows, height), 1)
        rate = emit.ceildiv(self.size(self.layout.right_row), strips)
        return Later(start, rate, self.schedule.lookahead)

    def transform_patch(self, box: Box, channels: Span) -> Lanes:
        """Gives the number of its tiles."""
        layout, strides = self.layout, self.layout.patch.strides[:3]
        grids = self.tiles(box, self.patch.start, LEFT, strides, channels)
        self.transforms.to_planes("image", grids, layout.left_planes)
        return grids.squares

    def tiles(
        self, box: Box, start: Pointer, side: int, strides: Sequence[Lanes | int], span: Span
    ) -> Grids:
        """The box's tiles in a block of such strides, for a span of its channels or columns."""
        table, unit = Table(self.memory.at(self.layout.tiles)), self.own.winograd
        counts = [box.counts[0], *(self.emit.udiv(n, unit) for n in box.computed[1:])]
        table.fill(self.functions, side, counts, [strides[0], *(n * unit for n in strides[1:])])
        total = math.prod(counts[1:], start=counts[0])
        return Grids(start, table, side, strides[1], strides[2], total, self.vectors(span))

    def filters(self, start: Pointer, channels: Span, columns: Span, is_flipped: bool) -> Grids:
        """The 3x3 taps of each channel, in a block that has a row for each."""
        table, row = Table(self.memory.at(self.layout.filters)), self.layout.row
        count, step = channels[1] - channels[0], -row if is_flipped else row
        table.fill(self.functions, LEFT, [count], [9 * row], 8 * row if is_flipped else 0)
        return Grids(start, table, LEFT, 3 * step, step, count, self.vectors(columns))

    def multiply_planes(self, share: Share, tiles: Lanes, channels: Span, is_first: Lanes) -> None:
        """A filter's gradient sums over the tiles, and has a row for each channel."""
        layout, depth, row = self.layout, channels[1] - channels[0], self.layout.left_planes.row
        counts, strides = (tiles, depth), (row, layout.word)
        if self.own.is_gradient:
            counts, strides = (depth, tiles), (layout.word, row)
        chain = self.own.chain or CHAIN_STEPS
        given = planes.Products(*counts, *strides, chain, self.vectors(share.columns), is_first)
        if layout.panels is None:
            planes.multiply(self.functions, layout, self.memory, given)
            return

        def panel(columns: Span) -> None:
            assert layout.panels is not None
            start = layout.panels.address(self.top, share.group, columns[0], channels[0])
            own = given._replace(vectors=self.vectors(columns))
            offset = (columns[0] - share.columns[0]) * layout.word
            planes.multiply(self.functions, layout, self.memory, own, (start, offset))

        in_pieces(share.columns, self.schedule.tile[1], panel)
