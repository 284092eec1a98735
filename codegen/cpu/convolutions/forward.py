"""Builds the code that one thread runs for `melt.convolve`."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ....dialects.dtypes import BOOL, I64
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer, on_stack
from ...emitter.scope import unflatten
from ..products.register_tiles import Sums
from ..products.strips import in_pieces
from ..vector_loops import Span
from .blocks import Blocks, Box, Share
from .tables import LEFT, RIGHT, Table
from .workspace import dense


class _Phase(NamedTuple):
    """One of the phases of all the windows together, as the code finds it."""

    steps: Table
    sums: Pointer
    first_taps: list[Lanes]
    taps: list[Lanes]
    offsets: list[Lanes]


class Forward(Blocks):
    """The sums of a box lie phase by phase, and in each position by position."""

    def build(self) -> None:
        emit, epilogue, count = self.emit, self.epilogue, self.boxes
        if epilogue.splits:  # each part of its reductions must belong to one item
            count = emit.imin(count, self.size(self.top.nest.parts))
        self.held = on_stack(emit, I64, 1)  # the first column of the filter's block that is packed
        self.held.write(self.size(-1))
        self.is_integer = on_stack(emit, BOOL, 1)  # that block
        self.is_integer.write(emit.constant(False, BOOL))
        self._over_phases(self._fill_steps)

        def item(share: Share, number: Lanes) -> None:
            columns = self.in_group(share, share.columns, self.own.columns)
            if not epilogue.splits:
                self._box(self.box(number), share, columns)
                return
            parts = self.piece(self.size(self.top.nest.parts), number, count)
            with epilogue.reducing(parts, columns):
                boxes = self.piece(self.boxes, number, count)
                control.loop(
                    emit, I64, (*boxes, 1), lambda i, _: self._box(self.box(i), share, columns)
                )

        self.share_out(count, item)

    def _over_phases(self, body: Callable[[_Phase], None]) -> None:
        emit, layout, windows = self.emit, self.layout, self.own.windows[1:]

        def pick(options: tuple[int, ...], number: Lanes) -> Lanes:
            found = self.size(options[0])
            for other, option in enumerate(options):
                if option != options[0]:
                    found = emit.select(number.eq(other), option, found)
            return found

        def phase(number: Lanes, _: list[Lanes]) -> None:
            numbers = unflatten(self.top, number, [window.period for window in windows])
            axes = (
                [pick(options, own) for options in zip(*window.phases, strict=True)]
                for window, own in zip(windows, numbers, strict=True)
            )
            steps = Table(self.steps.start.at(number * layout.phase_steps))
            sums = self.sums.at(number * layout.phase_sums)
            body(_Phase(steps, sums, *map(list, zip(*axes, strict=True))))

        control.loop(emit, I64, (0, layout.phases, 1), phase)

    def _fill_steps(self, phase: _Phase) -> None:
        """Channel by channel, so a block with fewer channels takes the first of these steps."""
        layout, windows = self.layout, self.own.windows[1:]
        counts = [self.size(self.schedule.depth), *phase.taps]
        channel, places = self.tap_strides()
        taps = dense(tuple(window.taps for window in windows), layout.right_row)
        left, right = [channel], [self.own.taps * layout.right_row]
        first_left = first_right = self.size(0)
        for axis, window in enumerate(windows):
            left.append(window.offset_step * places[axis])
            right.append(window.tap_step * taps[axis])
            first_left += (phase.offsets[axis] - window.offsets.start) * places[axis]
            first_right += phase.first_taps[axis] * taps[axis]
        phase.steps.fill(self.functions, LEFT, counts, left, first_left)
        phase.steps.fill(self.functions, RIGHT, counts, right, first_right)

    def _box(self, box: Box, share: Share, columns: Span) -> None:
        strides = [self.size(self.layout.row)]  # of the sums
        for count in reversed(box.computed[1:]):
            strides.insert(0, strides[0] * count)

        def attempt(is_fast: Lanes | None) -> None:
            def block(channels: Span) -> None:
                if not self.layout.panels:
                    self._pack_filter(share, channels, columns[0])
                self.pack_patch(box, share, channels)
                with control.when(None if is_fast is None else ~is_fast):
                    if self.layout.panels and self.own.winograd:
                        self._pack_filter(share, channels, columns[0])
                    self._directly(box, share, channels)
                if is_fast is not None:
                    with control.when(is_fast):
                        tiles = self.transform_patch(box, channels)
                        self.multiply_planes(share, tiles, channels, channels[0].eq(0))

            self._over_channels(block)
            if is_fast is not None:
                with control.when(is_fast):
                    grids = self.tiles(box, self.sums, RIGHT, strides, share.columns)
                    planes = self.layout.sum_planes
                    self.transforms.from_planes("result", planes, grids, self.needs_attempt)
                    # With a filter of integers, as for counting a mask's cells, sums must be exact.
                    self.needs_attempt.write(self.needs_attempt.read() | self.is_integer.read())

        self.attempts(attempt)
        self._finish(box, strides, columns)

    def _over_channels(self, body: Callable[[Span], None]) -> None:
        whole = self.size(0), self.size(self.own.channels)
        if self.schedule.depth == self.own.channels:
            body(whole)
        else:
            in_pieces(whole, self.schedule.depth, body)

    def _pack_filter(self, share: Share, channels: Span, first_column: Lanes) -> None:
        """A block that has all the channels serves the items that follow too."""
        own, one = self.own, (self.size(0), self.size(1))
        is_stale = (
            self.held.read().ne(first_column) if self.schedule.depth == own.channels else None
        )
        with control.when(is_stale):
            self.held.write(first_column)
            group = (share.group, share.group + 1) if own.groups > 1 else one
            self.right.pack([group, share.columns, channels, (self.size(0), self.size(own.taps))])
            if own.winograd and not self.layout.panels:
                is_flipped = own.windows[-1].is_transposed
                grids = self.filters(self.right.start, channels, share.columns, is_flipped)
                self.transforms.to_planes(
                    "filter", grids, self.layout.right_planes, self.is_integer
                )

    def _directly(self, box: Box, share: Share, channels: Span) -> None:
        assert self.own.chain is not None
        chain, row = self.own.chain, self.size(self.layout.row)
        self.rows.fill(self.functions, LEFT, box.computed, self.position_strides())
        rows = math.prod(box.computed[1:], start=box.computed[0])

        def multiply(phase: _Phase) -> None:
            taps = math.prod(phase.taps[1:], start=phase.taps[0])
            counts = rows, (channels[1] - channels[0]) * taps, self.emit.imax(taps, 1) * chain
            sums = Sums(phase.sums, row, channels[0].eq(0))
            self.multiply(share, channels, phase.steps, counts, sums)

        self._over_phases(multiply)

    def _finish(self, box: Box, strides: list[Lanes], columns: Span) -> None:
        """Run the epilogue on the box's outputs, in their order."""
        emit, windows = self.emit, self.own.windows
        phases = dense(tuple(window.period for window in windows), self.layout.phase_sums)

        def axes(axis: int, row: Lanes, sums: Pointer) -> None:
            if axis == len(windows):
                self.epilogue.position(row, columns, sums)
                return
            period, outputs = windows[axis].period, self.size(windows[axis].outputs)
            first, count = box.starts[axis] * period, box.counts[axis] * period

            def output(index: Lanes, _: list[Lanes]) -> None:
                offset = index * strides[axis]
                if period > 1:
                    position, phase = emit.udiv(index, period), emit.urem(index, period)
                    offset = position * strides[axis] + phase * phases[axis]
                axes(axis + 1, control.opaque(row * outputs + first + index), sums.at(offset))

            stop = count if period == 1 else emit.imin(count, outputs - first)
            control.loop(emit, I64, (0, stop, 1), output)

        axes(0, self.size(0), self.sums)
