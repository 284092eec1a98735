"""The backward, or any sums of weights that are known as soon as their scores are."""

import functools

from ....dialects.dtypes import BOOL, U8
from ...emitter.lanes import Lanes
from ...emitter.scope import Scope
from ...nests.nest import ROW, Sum
from ..products.register_tiles import Sums
from ..products.strips import in_pieces
from ..vector_loops import Span
from .blocks import Blocks, Spans
from .workspace import Area


class Backward:
    def __init__(self, blocks: Blocks) -> None:
        self.blocks, self.emit, self.sums = blocks, blocks.emit, blocks.attention.sums
        self.weights = list(dict.fromkeys(each.weights for each in self.sums))  # one in each block
        self.stores = [store for store in blocks.nest.stores if store.buffer in blocks.nest.buffers]

    def _over(self, axis: str) -> list[tuple[Sum, Area]]:
        pairs = zip(self.sums, self.blocks.layout.sums, strict=True)
        return [(each, area) for each, area in pairs if each.axis == axis]

    def item(self, scope: Scope, queries: Span) -> None:
        """The queries are all that there are."""
        blocks, zeros = self.blocks, self.emit.constant(0, self.blocks.total, self.blocks.lanes)

        def clear(row: Lanes) -> None:
            for each, _ in self._over("keys"):
                assert each.result is not None
                blocks.fill(scope, each.result, row, zeros)

        def with_keys(keys: Span) -> None:
            for each, area in self._over("queries"):
                blocks.clear(area, keys[1] - keys[0], each.rows.axes[-2].extent)
            in_pieces(queries, blocks.schedule.queries, lambda rows: self._block(scope, rows, keys))
            self._write(scope, "queries", keys, "set")

        blocks.each_row(queries, clear)
        every_key = blocks.size(0), blocks.size(blocks.nest.axes[-1].extent)
        in_pieces(every_key, blocks.schedule.keys, with_keys)

    def _block(self, scope: Scope, rows: Span, keys: Span) -> None:
        blocks = self.blocks
        with blocks.visible(scope, rows, keys) as spans:
            blocks.form_scores(scope, rows, spans)
            blocks.each_row(rows, lambda row: self._weigh(scope.at(**{ROW: row}), spans))
            for number, (each, area) in enumerate(zip(self.sums, blocks.layout.sums, strict=True)):
                is_over_keys = each.axis == "keys"
                start = blocks.row(
                    area, blocks.size(0) if is_over_keys else spans.seen[0] - keys[0]
                )
                target = Sums(
                    start.view(U8), blocks.size(area.stride), self.emit.constant(is_over_keys, BOOL)
                )
                blocks.add_sum(scope, number, self.weights.index(each.weights), spans, target)
            self._write(scope, "keys", rows, "add")

    def _weigh(self, scope: Scope, spans: Spans) -> None:
        blocks = self.blocks

        def step(points: list[Scope], _: list[Lanes]) -> None:
            (point,) = points
            blocks.give_scores(point, spans)
            for block, scalar in enumerate(self.weights):
                blocks.cell(block, point, spans).write(blocks.vector(point, scalar))
            for store in self.stores:
                point.memory.store(point, store)

        scope.hoist([*self.weights, *(store.value for store in self.stores)])
        blocks.sweep(scope, spans.seen, step)

    def _write(self, scope: Scope, axis: str, lines: Span, combine: str) -> None:
        """Bring the sums over an axis from the workspace into their results."""
        blocks = self.blocks

        def line(number: Lanes, each: Sum, area: Area) -> None:
            assert each.result is not None
            sums = blocks.row(area, number - lines[0])
            blocks.write(
                scope, each.result, number, lambda at: sums.at(at).read(blocks.lanes), combine
            )

        for each, area in self._over(axis):
            blocks.each_row(lines, functools.partial(line, each=each, area=area))
