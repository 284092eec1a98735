"""What the forward and the backward both do with one block of queries by keys."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ....dialects.dtypes import BOOL, I64, U8
from ....dialects.machines import Cpu
from ....dialects.machines.cpus import LINE_BYTES
from ....dialects.sizes import Size
from ...emitter import casts, control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer, pointer_type
from ...emitter.scope import NO_MEMORY, Scope
from ...nests.nest import COLUMN, INNER, ROW, Nest, Scalar
from ..functions import Functions
from ..products import strided
from ..products.factors import is_lhs
from ..products.packing import Factor, Slot
from ..products.register_tiles import Sums, Tile, edge_widths
from ..products.strided import Strided
from ..products.strips import in_pieces
from ..vector_loops import Span, Step, cover
from .schedule import Attending
from .workspace import Area, Workspace

_CHAIN = 512  # steps, which no block exceeds by default


class Spans(NamedTuple):
    rows: Span  # the block's queries
    keys: Span
    seen: Span  # the keys that the mask lets some of those queries see, and all between them


class Blocks:
    def __init__(
        self,
        scope: Scope,
        schedule: Attending,
        functions: Functions,
        layout: Workspace,
        memory: Pointer,
    ) -> None:
        machine = scope.emit.target.machine
        assert scope.nest.attention is not None and isinstance(machine, Cpu)
        self.top, self.emit, self.machine = scope, scope.emit, machine
        self.nest, self.attention = scope.nest, scope.nest.attention
        self.schedule, self.functions = schedule, functions
        self.layout, self.memory = layout, memory
        self.total = self.attention.total
        self.lanes = layout.arithmetic.lanes
        self.word = layout.word
        self.unroll = 0 if machine.has_free_masks else 1
        count, factors = 2 * len(self.attention.scores), []
        for number, nest in enumerate(self.attention.factors):
            (packed, staging) = layout.packed[number]
            tile = schedule.score_tile if number < count else schedule.sum_tile
            slot = Slot(
                packing=schedule.packing[number],
                is_left=is_lhs(nest),
                is_dot=number < count and schedule.packing[number | 1].placement == "direct",
                packed=self.at(packed.start),
                staging=self.at(staging.start),
                row_bytes=staging.stride,
                panel_lines=tile[1],
                panel_bytes=packed.stride,
                prefetch_level=schedule.prefetch_level,
            )
            factors.append(Factor(scope, nest, layout.arithmetic, slot))
        self.pairs = list(zip(factors[:count:2], factors[1:count:2], strict=True))
        self.summed = factors[count:]

    def size(self, size: Size) -> Lanes:
        return self.top.first(size, I64)

    def at(self, offset: Size) -> Pointer:
        return self.memory.at(self.size(offset))

    def row(self, area: Area, number: Lanes) -> Pointer:
        return self.at(area.start).at(number * self.size(area.stride)).view(self.total)

    def each_row(self, rows: Span, body: Callable[[Lanes], None]) -> None:
        control.loop(self.emit, I64, (*rows, 1), lambda number, _: body(number))

    def sweep(
        self, scope: Scope, seen: Span, step: Step, carried: Sequence[Lanes] = ()
    ) -> list[Lanes]:
        """Over one row's keys, a vector at a time."""
        span = casts.cast(seen[0], self.nest.index), casts.cast(seen[1], self.nest.index)
        return cover(scope, self.nest.axes[-1], span, self.lanes, self.unroll, step, carried)

    def cell(self, block: int, point: Scope, spans: Spans) -> Pointer:
        """Where the vector of a score or of weights lies."""
        row, key = (casts.cast(point.indices[name], I64) for name in (ROW, COLUMN))
        return self.row(self.layout.blocks[block], row - spans.rows[0]).at(key - spans.keys[0])

    def give_scores(self, point: Scope, spans: Spans) -> None:
        for scalar in self.nest.named_scalars.values():
            if scalar.kind == "product":
                point.values[scalar] = self.cell(scalar.data, point, spans).read(self.lanes)

    def vector(self, point: Scope, scalar: Scalar) -> Lanes:
        return self.emit.splat(point.value(scalar), self.lanes)

    @contextlib.contextmanager
    def visible(self, scope: Scope, rows: Span, keys: Span) -> Iterator[Spans]:
        """Builds what runs only if some keys are seen. Those start where a tile does."""
        emit, mask, width = self.emit, self.attention.mask, self.schedule.score_tile[1]
        if mask.kind == "constant" and mask.data:
            yield Spans(rows, keys, keys)
            return

        def look(start: Lanes, found: list[Lanes]) -> list[Lanes]:
            own = control.opaque(start), emit.imin(start + width, keys[1])
            is_seen = self._is_seen(scope, rows, own)
            return [
                emit.select(is_seen, emit.imin(found[0], start), found[0]),
                emit.select(is_seen, own[1], found[1]),
            ]

        first, last = control.loop(emit, I64, (*keys, width), look, [keys[1], keys[0]])
        with control.when(first < last):
            yield Spans(rows, keys, (first, last))

    def _is_seen(self, scope: Scope, rows: Span, keys: Span) -> Lanes:
        """The first row usually shows that it is, and only then are the others looked at."""
        emit, mask = self.emit, self.attention.mask

        def step(points: list[Scope], found: list[Lanes]) -> list[Lanes]:
            (point,) = points
            own = self.vector(point, mask)
            return [found[0] | (own if point.mask is None else own & point.mask)]

        def row(number: Lanes, found: list[Lanes]) -> list[Lanes]:
            at = scope.at(**{ROW: number})
            at.hoist([mask])
            return self.sweep(at, keys, step, found)

        def among(start: Lanes, stop: Lanes) -> Lanes:
            none = emit.constant(False, BOOL, self.lanes)
            return emit.any(control.loop(emit, I64, (start, stop, 1), row, [none])[0])

        if ROW not in mask.axes:
            return among(rows[0], rows[0] + 1)

        def turn(number: Lanes, found: list[Lanes]) -> list[Lanes]:
            start = emit.select(number.eq(0), rows[0], emit.select(found[0], rows[1], rows[0] + 1))
            return [found[0] | among(start, emit.select(number.eq(0), rows[0] + 1, rows[1]))]

        return control.loop(emit, I64, (0, 2, 1), turn, [emit.constant(False, BOOL)])[0]

    def form_scores(self, scope: Scope, held: Span, spans: Spans) -> None:
        """`held` are the queries that are packed, among them the block's rows."""
        for pair, area in zip(self.pairs, self.layout.blocks, strict=False):
            self._form_score(scope, pair, held, spans, area)

    def _form_score(
        self, scope: Scope, pair: tuple[Factor, Factor], held: Span, spans: Spans, area: Area
    ) -> None:
        (lhs, rhs), (rows, keys, seen), tile = pair, spans, self.schedule.score_tile
        steps = self.size(0), self.size(lhs.inner.extent)
        lhs.pack(lhs.scope(scope), held, steps, self.functions)
        rhs.pack(rhs.scope(scope), keys, steps, self.functions)

        def left(row: Lanes) -> Strided:
            return lhs.strided(lhs.scope(scope), held, row, steps, tile[0])

        def right(key: Lanes, count: int) -> Strided:
            return rhs.strided(rhs.scope(scope), keys, key, steps, count)

        start = self.row(area, self.size(0)).at(seen[0] - keys[0]).view(U8)
        target = Sums(start, self.size(area.stride), self.emit.constant(True, BOOL))
        if rhs.slot.is_dot:
            self._dots((rows, seen), left, right, steps[1], target)
        else:
            self._multiply(tile, (rows, seen), rhs.free.extent, left, right, steps[1], target)

    def _dots(
        self,
        spans: tuple[Span, Span],
        left: Callable[[Lanes], Strided],
        right: Callable[[Lanes, int], Strided],
        steps: Lanes,
        target: Sums,
    ) -> None:
        """Scores from keys that are read where they lie, a few at a time."""
        (rows, keys), (height, width) = spans, self.schedule.score_tile
        most = self.machine.vector_registers // 4 // max(height // 2, 1)
        variant = Tile(self.layout.arithmetic, height, math.gcd(width, most), is_dot=True)

        def tile(strip: Span, own: Span) -> None:
            offset = (strip[0] - rows[0]) * target.row_bytes + (own[0] - keys[0]) * self.word
            sums = target._replace(start=target.start.at(offset))
            operands = [left(strip[0]), right(own[0], variant.columns)]
            strided.multiply(self.functions, variant, operands, [steps, self.size(_CHAIN)], sums)

        def strips(own: Span) -> None:
            in_pieces(rows, height, lambda strip: tile(strip, own))

        in_pieces(keys, variant.columns, strips)

    def add_sum(self, scope: Scope, number: int, block: int, spans: Spans, target: Sums) -> None:
        """Add one weighted sum to `target`, which starts at the first row or the first seen key."""
        (rows, keys, seen), factor, area = spans, self.summed[number], self.layout.blocks[block]
        features, own = (self.size(0), self.size(factor.free.extent)), factor.scope(scope)
        is_over_keys = self.attention.sums[number].axis == "keys"
        packed, steps, lines = (keys, seen, rows) if is_over_keys else (rows, rows, seen)
        factor.pack(own, features, packed, self.functions)
        weights = self.row(area, self.size(0)).at(seen[0] - keys[0]).view(U8)
        height = self.schedule.sum_tile[0]
        assert isinstance(area.stride, int)
        across, step = (area.stride, self.word) if is_over_keys else (self.word, area.stride)

        def left(line: Lanes) -> Strided:
            return Strided(weights.at((line - lines[0]) * across), across, step, height, self.total)

        def right(feature: Lanes, count: int) -> Strided:
            found = factor.strided(own, features, feature, packed, count)
            return found._replace(start=found.start.at((steps[0] - packed[0]) * found.step))

        count = steps[1] - steps[0]
        self._multiply(
            self.schedule.sum_tile,
            (lines, features),
            factor.free.extent,
            left,
            right,
            count,
            target,
        )

    def _multiply(
        self,
        shape: tuple[int, ...],
        spans: tuple[Span, Span],
        extent: Size,
        left: Callable[[Lanes], Strided],
        right: Callable[[Lanes, int], Strided],
        steps: Lanes,
        target: Sums,
    ) -> None:
        """Tiles over rows and columns. Those of the columns end at `extent`, or at a whole tile."""
        (rows, columns), widths = spans, edge_widths(shape[1] // self.lanes, extent, self.lanes)

        def tile(strip: Span, own: Span) -> None:
            offset = (strip[0] - rows[0]) * target.row_bytes + (own[0] - columns[0]) * self.word
            sums = target._replace(start=target.start.at(offset))
            vectors = self.emit.ceildiv(own[1] - own[0], self.lanes)
            for width in widths:
                with control.when(vectors.eq(width) if len(widths) > 1 else None):
                    variant = Tile(self.layout.arithmetic, shape[0], width)
                    operands = [left(strip[0]), right(own[0], width)]
                    strided.multiply(
                        self.functions, variant, operands, [steps, self.size(_CHAIN)], sums
                    )

        # A panel of the columns stays in the first cache while the few rows go by.
        in_pieces(
            columns, shape[1], lambda own: in_pieces(rows, shape[0], lambda strip: tile(strip, own))
        )

    def each_vector(self, size: Size, body: Callable[[Lanes], None]) -> None:
        """Of a row of sums in the workspace, which is padded to whole ones."""
        control.loop(self.emit, I64, (0, self.size(size), self.lanes), lambda first, _: body(first))

    def clear(self, area: Area, rows: Lanes, size: Size) -> None:
        zeros = self.emit.constant(0, self.total, self.lanes)

        def row(number: Lanes) -> None:
            self.each_vector(size, lambda first: self.row(area, number).at(first).write(zeros))

        self.each_row((self.size(0), rows), row)

    def fill(self, scope: Scope, result: Nest, line: Lanes, value: Lanes) -> None:
        self.write(scope, result, line, lambda _: value)

    def write(
        self,
        scope: Scope,
        result: Nest,
        line: Lanes,
        value: Callable[[Lanes], Lanes],
        combine: str = "set",
    ) -> None:
        """One row of a result. `value` gives the vector that starts at an element."""
        nest, (store,) = replace(result, index=self.nest.index), result.stores
        known = {name: index for name, index in scope.indices.items() if name not in (ROW, COLUMN)}
        at = Scope(self.emit, nest, scope.memory, known | {ROW: line})
        width = 1 if nest.axes[-1].extent == 1 else self.lanes

        def step(points: list[Scope], _: list[Lanes]) -> None:
            found = value(casts.cast(points[0].indices[INNER], I64))
            found = self.emit.extract(found, 0) if width == 1 else found
            points[0].write(replace(store, combine=combine), casts.cast(found, store.buffer.dtype))

        span = self.emit.constant(0, nest.index), at.first(nest.axes[-1].extent)
        cover(at, nest.axes[-1], span, width, self.unroll, step)


@contextlib.contextmanager
def own_memory(scope: Scope, layout: Workspace, lent: Pointer) -> Iterator[Pointer]:
    """The thread's part of what the launch has lent, unless the blocks have a dynamic size."""
    if isinstance(layout.end, int):
        yield lent
        return
    emit = scope.emit
    arguments = [emit.constant(LINE_BYTES, I64), scope.first(layout.end, I64)]
    memory = Pointer(emit, control.call("aligned_alloc", arguments, pointer_type()).result)
    scope.error_if(memory.address().eq(0), NO_MEMORY)
    with control.when(memory.address().ne(0)):
        yield memory
    control.call("free", [memory])
