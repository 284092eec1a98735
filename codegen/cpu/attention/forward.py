"""The forward: an online softmax, which rescales each query's sums whenever its peak rises."""

import math

from ....dialects.dtypes import BOOL, U8
from ....dialects.sizes import Size
from ...emitter import control, functions
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import Scope
from ...nests.nest import ROW
from ..products.register_tiles import Sums, across_lanes
from ..products.strips import in_pieces
from ..vector_loops import Span
from .blocks import Blocks, Spans


def _larger(a: Lanes, b: Lanes) -> Lanes:
    """It may lose a NaN, which then shows in the total."""
    return a.emit.select(b > a, b, a)


class Forward:
    """Each query of an item has its peak so far, a vector that adds up to its total, and sums."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks, self.emit = blocks, blocks.emit
        self.lanes, self.layout = blocks.lanes, blocks.layout
        (self.sum,), (self.sums,) = blocks.attention.sums, blocks.layout.sums
        self.features = self.sum.rows.axes[-2].extent
        assert blocks.attention.logits is not None
        self.logits = blocks.attention.logits

    def _array(self, start: Size) -> Pointer:
        return self.blocks.at(start).view(self.blocks.total)

    def _constant(self, number: float) -> Lanes:
        return self.emit.constant(number, self.blocks.total, self.lanes)

    def item(self, scope: Scope, held: Span) -> None:
        blocks, layout, schedule = self.blocks, self.layout, self.blocks.schedule
        count = held[1] - held[0]
        blocks.clear(self.sums, count, self.features)

        def start(number: Lanes) -> None:
            self._array(layout.peaks).at(number).write(self.emit.constant(-math.inf, blocks.total))
            self._array(layout.totals).at(number * self.lanes).write(self._constant(0))

        def with_keys(keys: Span) -> None:
            in_pieces(held, schedule.queries, lambda rows: self._block(scope, held, rows, keys))

        blocks.each_row((blocks.size(0), count), start)
        in_pieces(
            (blocks.size(0), blocks.size(blocks.nest.axes[-1].extent)), schedule.keys, with_keys
        )
        blocks.each_row(held, lambda row: self._finish(scope, row, row - held[0]))

    def _block(self, scope: Scope, held: Span, rows: Span, keys: Span) -> None:
        blocks = self.blocks
        with blocks.visible(scope, rows, keys) as spans:
            blocks.form_scores(scope, held, spans)
            blocks.each_row(rows, lambda row: self._form_logits(scope.at(**{ROW: row}), spans))
            self._raise_peaks(rows[1] - rows[0], rows[0] - held[0])
            blocks.each_row(rows, lambda row: self._weigh(scope.at(**{ROW: row}), held, spans))
            start = blocks.row(self.sums, rows[0] - held[0]).view(U8)
            stride = blocks.size(self.sums.stride)
            target = Sums(start, stride, self.emit.constant(False, BOOL))
            blocks.add_sum(scope, 0, 0, spans, target)

    def _form_logits(self, scope: Scope, spans: Spans) -> None:
        blocks = self.blocks

        def step(points: list[Scope], largest: list[Lanes]) -> list[Lanes]:
            (point,) = points
            blocks.give_scores(point, spans)
            x = blocks.vector(point, self.logits)
            x = x if point.mask is None else self.emit.select(point.mask, x, -math.inf)
            blocks.cell(0, point, spans).write(x)
            return [_larger(largest[0], x)]

        scope.hoist([self.logits])
        (largest,) = blocks.sweep(scope, spans.seen, step, [self._constant(-math.inf)])
        self._array(self.layout.largest).at(
            (scope.indices[ROW] - spans.rows[0]) * self.lanes
        ).write(largest)

    def _raise_peaks(self, count: Lanes, first: Lanes) -> None:
        """For a vector of rows at a time: what to take from their logits, and to scale sums by."""
        layout, lanes = self.layout, self.lanes

        def rows(number: Lanes, _: list[Lanes]) -> None:
            largest = self._array(layout.largest).at(number * lanes)
            (found,) = across_lanes(
                [largest.at(i * lanes).read(lanes) for i in range(lanes)], _larger
            )
            peaks = self._array(layout.peaks).at(first + number)
            old = peaks.read(lanes)
            new = _larger(old, found)
            peaks.write(new)
            shift = self.emit.select(new.eq(-math.inf), 0, new)
            self._array(layout.shifts).at(number).write(shift)
            self._array(layout.scales).at(number).write(functions.apply("exp", old - shift))

        control.loop(self.emit, count.dtype, (0, count, lanes), rows)

    def _weigh(self, scope: Scope, held: Span, spans: Spans) -> None:
        blocks, layout, lanes, row = self.blocks, self.layout, self.lanes, scope.indices[ROW]
        shift, scale = (
            self._array(x).at(row - spans.rows[0]).read() for x in (layout.shifts, layout.scales)
        )
        totals = self._array(layout.totals).at((row - held[0]) * lanes)
        sums = blocks.row(self.sums, row - held[0])
        factor = self.sum.weights

        def step(points: list[Scope], total: list[Lanes]) -> list[Lanes]:
            cell = blocks.cell(0, points[0], spans)
            power = functions.apply("exp", cell.read(lanes) - shift)
            is_one = factor.kind == "constant" and factor.data == 1
            cell.write(power if is_one else power * points[0].value(factor))
            return [total[0] + power]

        scope.hoist([factor])
        totals.write(blocks.sweep(scope, spans.seen, step, [totals.read(lanes) * scale])[0])
        blocks.each_vector(
            self.features, lambda at: sums.at(at).write(sums.at(at).read(lanes) * scale)
        )

    def _finish(self, scope: Scope, row: Lanes, number: Lanes) -> None:
        blocks, emit, lanes = self.blocks, self.emit, self.lanes
        totals = self._array(self.layout.totals).at(number * lanes).read(lanes)
        total = emit.extract(across_lanes([totals], lambda a, b: a + b)[0], 0)
        peak = self._array(self.layout.peaks).at(number).read()
        peak = emit.select(total.ne(total) & peak.ne(math.inf), total, peak)
        share, sums = 1 / total, blocks.row(self.sums, number)
        if blocks.attention.has_zeros:
            share = emit.select(peak.eq(-math.inf), 0, share)
        if self.sum.result is not None:
            blocks.write(scope, self.sum.result, row, lambda at: sums.at(at).read(lanes) * share)
        for result, value in zip(blocks.attention.statistics, (peak, total), strict=True):
            if result is not None:
                blocks.fill(scope, result, row, value)
