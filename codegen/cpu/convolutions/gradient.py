"""Builds the code that one thread runs for `melt.correlate`, the gradient of a filter."""

import math

from ....dialects.dtypes import I64
from ...emitter import control
from ...emitter.lanes import Lanes
from ...nests.nest import INNER_PART, ROW
from ..accesses import transposes
from ..products.register_tiles import Sums
from ..products.strips import in_pieces
from ..vector_loops import Span
from .blocks import CHAIN_STEPS, Blocks, Box, Share
from .tables import LEFT, RIGHT


class FilterGradient(Blocks):
    """An item has one part of the boxes, a block of the channels and a block of the columns.

    Its sums have a row for each channel and tap. They are transposed for the epilogue.
    """

    def build(self) -> None:
        emit, own, depth = self.emit, self.own, self.schedule.depth
        channel, places = self.tap_strides()
        counts = [depth, *(window.taps for window in own.windows[1:])]
        steps = (w.dilation * place for w, place in zip(own.windows[1:], places, strict=True))
        self.rows.fill(self.functions, LEFT, counts, [channel, *steps])
        blocks = -(-own.channels // depth)

        def item(share: Share, number: Lanes) -> None:
            part = emit.udiv(number, blocks)
            start = control.opaque(emit.urem(number, blocks) * depth)
            channels = start, emit.imin(start + depth, own.channels)
            self.attempts(lambda is_fast: self._sum(part, share, channels, is_fast))
            self._finish(part, share, channels)

        self.share_out(self.size(own.parts * blocks), item)

    def _sum(self, part: Lanes, share: Share, channels: Span, is_fast: Lanes | None) -> None:
        emit, (first, last) = self.emit, self.piece(self.boxes, part, self.own.parts)

        def add(number: Lanes, _: list[Lanes]) -> None:
            box, is_first = self.box(number), number.eq(first)
            # A part that has no box takes an empty one, which clears its sums.
            box.counts[0] = box.computed[0] = emit.select(first < last, box.counts[0], 0)
            self.pack_patch(box, share, channels)
            spans = [(a, a + count) for a, count in zip(box.starts, box.computed, strict=True)]
            self.right.pack([*spans, self.in_group(share, share.columns, self.own.columns)])
            with control.when(None if is_fast is None else ~is_fast):
                self._directly(box, share, channels, is_first)
            if is_fast is not None:
                with control.when(is_fast):
                    self._transformed(box, share, channels, is_first)

        control.loop(emit, I64, (first, emit.imax(last, first + 1), 1), add)
        if is_fast is not None:
            with control.when(is_fast):
                grids = self.filters(self.sums, channels, share.columns, is_flipped=False)
                self.transforms.from_planes(
                    "filter", self.layout.sum_planes, grids, self.needs_attempt
                )

    def _directly(self, box: Box, share: Share, channels: Span, is_first: Lanes) -> None:
        emit, layout = self.emit, self.layout
        self.steps.fill(self.functions, LEFT, box.counts, self.position_strides())
        self.steps.fill(self.functions, RIGHT, box.counts, layout.right.strides[:-1])
        rows = (channels[1] - channels[0]) * self.own.taps
        total = math.prod(box.counts[1:], start=box.counts[0])
        some = emit.imax(total, 1)
        length = emit.ceildiv(some, emit.ceildiv(some, CHAIN_STEPS))

        def chain(span: Span) -> None:
            counts = rows, emit.imin(span[1], total) - span[0], length
            sums = Sums(self.sums, self.size(layout.row), is_first & span[0].eq(0))
            self.multiply(share, channels, self.steps.from_entry(span[0]), counts, sums)

        in_pieces((self.size(0), some), length, chain)

    def _transformed(self, box: Box, share: Share, channels: Span, is_first: Lanes) -> None:
        count, strides = self.transform_patch(box, channels), self.layout.right.strides[:3]
        grids = self.tiles(box, self.right.start, RIGHT, strides, share.columns)
        self.transforms.to_planes("result", grids, self.layout.right_planes)
        self.multiply_planes(share, count, channels, is_first)

    def _finish(self, part: Lanes, share: Share, channels: Span) -> None:
        emit, layout, taps = self.emit, self.layout, self.own.taps
        span = channels[0] * taps, channels[1] * taps
        staging, stride = self.memory.at(layout.staging), self.size(layout.staged_row)
        first = self.in_group(share, share.columns, self.own.columns)[0]

        def band(columns: Span) -> None:
            sums = self.sums.at(columns[0] * layout.word)

            def square(rows: Span) -> None:
                sides = rows[1] - rows[0], self.size(layout.lanes)
                source = transposes.Rows(
                    sums.at(rows[0] * layout.row), self.size(layout.row), *sides
                )
                target = staging.at(rows[0] * layout.word)
                transposes.transpose_rows(self.functions, source, target, stride, layout.word)

            def row(column: Lanes, _: list[Lanes]) -> None:
                scope = self.top.at(**{INNER_PART: part, ROW: first + column})
                self.epilogue.row(scope, span, [staging.at((column - columns[0]) * stride)])

            in_pieces((self.size(0), span[1] - span[0]), layout.lanes, square)
            control.loop(emit, I64, (*columns, 1), row)

        in_pieces((self.size(0), share.columns[1] - share.columns[0]), layout.lanes, band)
