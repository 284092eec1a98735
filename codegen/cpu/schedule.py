"""Builds the code that one thread runs for a nest.

The parallel axes and the parts are flattened into *items*, of which a thread takes one contiguous
share at a time. Vectors always lie along the last axis, whose role decides what an item does:

    parallel, and no row    a block of that axis; for each step of the split axes, if any
    parallel                one vector of it, each lane sweeping a row of its own
    row                     sweeps over one row; for each step of the split axes, if any
    split                   one sweep over a part, as if that were a row

No result depends on the number of threads.
"""

from collections.abc import Callable, Sequence

from ...dialects import sizes
from ...dialects.dtypes import F64
from ...dialects.sizes import Size
from ..emitter import casts, control
from ..emitter.lanes import Lanes
from ..emitter.reductions import FOLDINGS, WELFORD, State, states_of
from ..emitter.scope import Scope, unflatten
from ..nests import sweeps
from ..nests.loops import PART, Axis, Fold, Scalar, Store, walk
from ..nests.sweeps import Sweep
from . import prefetch, tiles, vector_loops
from .memory import LINE_BYTES, CpuMemory
from .scratch import Scratch

BLOCK = 4096  # elements of the last axis in an item, and in one level of a cascaded sum
ENOUGH_ITEMS = 64
ROWS_AHEAD = 3  # short rows; they take about as long as a read from memory
KEPT_BYTES = 1 << 19  # what a thread may keep between sweeps and still find in its cache
HEAVY = 16  # instructions for each element
LIGHT_REGISTERS, HEAVY_REGISTERS, MOST_LANES = 2, 4, 32
SMALL_NEST = 1 << 14  # elements, below which more code costs more than it gains
WORTH_KEEPING = 4  # instructions; keeping takes a store and a load


class Schedule:
    def __init__(self, scope: Scope, memory: CpuMemory) -> None:
        self.top, self.memory, self.emit = scope, memory, scope.emit
        self.nest = nest = scope.nest
        self.last = nest.axes[-1]
        self.rows, self.splits = nest.having("row"), nest.having("split")
        self.native = self.emit.target.vector_bits // 32
        self.width = self._width()
        lanes = 1 if self.last.role == "row" else self.width
        row_bytes = 4 * nest.estimate(nest.volume("row")) * lanes
        self.sweeps = sweeps.plan_sweeps(nest, WORTH_KEEPING, KEPT_BYTES // max(row_bytes, 1))
        self.streams = prefetch.plan(nest, self.sweeps, 4 * self.native)
        memory.uncached = self.streams.uncached if self.emit.is_x86 else set()
        self.scratch = Scratch(scope, memory, self.sweeps, self.width)
        self.columns = [f for f in nest.folds if f.partials and self.last.role != "split"]
        self.tiles = None
        if found := nest.transposed():
            self.tiles = tiles.Tiles(memory, found[0], self.last, found[1], self.native)
        self.blocks = self._blocks()

    def _width(self) -> int:
        """Lanes for several registers at once, whose chains of instructions then overlap."""
        nest, last = self.nest, self.last
        may_collide = last.role == "split" and any(s.combine == "add" for s in nest.stores)
        if (may_collide or last.extent == 1) and not nest.packs_bits:
            return 1
        scalars = [scalar for scalar in nest.scalars() if last.name in scalar.axes]
        cost = sum(scalar.cost for scalar in scalars) + 20 * any(
            f.kind == "softmax" for f in nest.folds
        )
        width = min(
            self.native * (HEAVY_REGISTERS if cost >= HEAVY else LIGHT_REGISTERS), MOST_LANES
        )
        is_short = isinstance(last.extent, int) and 2 * last.extent < self.native
        if is_short and cost * nest.estimate(last.extent) < HEAVY and not nest.packs_bits:
            return 1  # masks and gathers would cost more than the few lanes save
        if any(scalar.dtype is F64 for scalar in scalars):
            width //= 2
        extent, is_small = nest.estimate(last.extent), nest.estimate(nest.volume()) < SMALL_NEST
        while width > self.native and (
            is_small or cost > 8 * HEAVY or -extent % width > extent / 8
        ):
            width //= 2
        return max(width, self.native, 8 if nest.packs_bits else 1)

    def _blocks(self) -> dict[Axis, int]:
        """The parallel axes of which an item takes several indices, and how many."""
        nest, last = self.nest, self.last
        if last.role != "parallel":
            return {}
        if self.tiles:
            return {self.tiles.across: tiles.ROWS, last: tiles.COLUMNS}
        if self.rows:
            return {last: self.width}
        extent = max(nest.estimate(last.extent), 1)
        others = nest.estimate(nest.volume("parallel") * nest.parts) // extent
        if others >= ENOUGH_ITEMS and extent <= 4 * BLOCK:
            return {last: 0}
        wanted = extent * max(others, 1) // ENOUGH_ITEMS if self.splits else BLOCK
        return {last: min(max(1 << wanted.bit_length(), 256), BLOCK)}

    def build(self, thread: Lanes, threads: Lanes) -> None:
        nest, scope = self.nest, self.top
        counts: dict[Axis | None, Size] = {}  # None stands for the parts
        for axis in nest.axes:
            if axis.role == "split":
                counts[None] = nest.parts
            elif axis.role == "parallel":
                size = self.blocks.get(axis, 1)
                counts[axis] = sizes.ceildiv(axis.extent, size) if size else 1

        def item(number: Lanes, _: list[Lanes]) -> None:
            place = dict(zip(counts, unflatten(scope, number, list(counts.values())), strict=True))
            plain = {a.name if a else PART: i for a, i in place.items() if a not in self.blocks}
            spans = {
                axis: vector_loops.block_of(scope, axis, place[axis], size or None)
                for axis, size in self.blocks.items()
            }
            self._item(scope.at(**plain), spans)

        items = vector_loops.share_of(scope, sizes.product(counts.values()), thread, threads)
        with self.scratch.allocated(), control.when(items[0] < items[1]):
            self._hoist(scope, self.sweeps[0])
            control.loop(self.emit, nest.index, (*items, 1), item)
        self.memory.fence()

    def _hoist(self, scope: Scope, sweep: Sweep) -> None:
        scope.hoist(sweep.roots(self.nest), sweep.reloads)

    def _item(self, scope: Scope, spans: dict[Axis, vector_loops.Span]) -> None:
        last = self.last
        if last.role == "split":
            states = self._sweep(scope, self.splits, self.sweeps[0], is_part=True)
            for fold, state in states.items():
                for (buffer, offset), value in zip(fold.partials, state, strict=True):
                    self.memory.put(scope, buffer, offset, value)
        elif last.role == "row":
            self._over_part(scope, spans, self._row)
        elif self.rows:
            start, stop = spans[last]
            is_whole = sizes.exact_div(last.extent, self.width) is not None
            mask = None if is_whole else vector_loops.tail_mask(start, stop, self.width)
            self._row(scope.lanes(last.name, start, self.width, mask))
        elif self.tiles:
            across = self.tiles.across
            self.tiles.fill(scope, spans[across], spans[last])
            vector_loops.cover(
                scope, across, spans[across], 1, 0, lambda at, _: self._block(at[0], spans[last])
            )
        else:
            self._over_part(scope, spans, lambda inner: self._block(inner, spans[last]))

    def _over_part(
        self, scope: Scope, spans: dict[Axis, vector_loops.Span], body: Callable[[Scope], None]
    ) -> None:
        """Run `body` at each step of the split axes that belongs to this item."""
        if not self.splits:
            body(scope)
            return
        nest = self.nest
        total, parts = nest.volume("split"), scope.first(nest.parts)
        start, stop = vector_loops.share_of(scope, total, scope.indices[PART], parts)

        def clear(points: list[Scope], _: list[Lanes]) -> None:
            for fold in self.columns:
                state = FOLDINGS[fold.kind].start(self.emit, fold.input.dtype, 1)
                if fold.kind == "welford":
                    state[2] = casts.cast(stop - start, fold.input.dtype)
                for (buffer, offset), value in zip(fold.partials, state, strict=True):
                    self.memory.put(points[0], buffer, offset, value)

        if self.columns and self.rows:
            self._units(
                scope,
                self.rows,
                None,
                lambda at, span, _: vector_loops.cover(at, self.last, span, self.width, 0, clear),
            )
        elif self.columns:
            vector_loops.cover(scope, self.last, spans[self.last], self.width, 0, clear)

        def step(position: Lanes, _: list[Lanes]) -> None:
            index = unflatten(scope, position, [axis.extent for axis in self.splits])
            inner = scope.at(**{axis.name: i for axis, i in zip(self.splits, index, strict=True)})
            for dtype in dict.fromkeys(f.input.dtype for f in self.columns if f.kind == "welford"):
                # All columns have seen as many rows, so one division serves them all.
                inner.indices[f"1/count.{dtype}"] = 1 / casts.cast(position - start + 1, dtype)
            body(inner)

        control.loop(self.emit, nest.index, (start, stop, 1), step)

    def _block(self, scope: Scope, span: vector_loops.Span) -> None:
        sweep = self.sweeps[0]
        self._hoist(scope, sweep)
        self._cover(scope, span, sweep)

    def _cover(self, scope: Scope, span: vector_loops.Span, sweep: Sweep) -> None:
        """Run a sweep that carries nothing along over a part of the last axis."""

        def step(points: list[Scope], _: list[Lanes]) -> None:
            self._step(points, sweep)

        if store := self._peeled(sweep):
            narrow = min(self.width, LINE_BYTES // store.buffer.dtype.bytes)
            first = scope.at(**{self.last.name: span[0]})
            if self.nest.estimate(self.last.extent) <= BLOCK:
                # The line that two rows share is read first, and all later stores would wait.
                self.memory.prefetch(
                    first, store.buffer, store.offset + ROWS_AHEAD * self.last.extent
                )
            head = self.memory.until_aligned(first, store, narrow)
            vector_loops.cover_peeled(scope, self.last, span, self.width, head, step, narrow)
        else:
            vector_loops.cover(scope, self.last, span, self.width, self._unroll(sweep, []), step)

    def _peeled(self, sweep: Sweep) -> Store | None:
        is_streaming = self.memory.uncached and self.width > 1
        return self.streams.peeled.get(self.sweeps.index(sweep)) if is_streaming else None

    def _row(self, scope: Scope) -> None:
        folded = [scalar for scalar in self.nest.scalars() if scalar.op == "folded"]
        for sweep in self.sweeps:
            states = self._sweep(scope, self.rows, sweep)
            scope.values.update(
                (s, states[s.data[0]][s.data[1]]) for s in folded if s.data[0] in states
            )
        stores = [store for store in self.nest.stores if store.per_row]
        for store in stores:
            scope.value(store.value)  # before any of them overwrites an operand
        for store in stores:
            self.memory.store(scope, store)

    def _units(
        self,
        scope: Scope,
        axes: list[Axis],
        block: int | None,
        body: Callable[[Scope, vector_loops.Span, list[Lanes]], Sequence[Lanes] | None],
        carried: Sequence[Lanes] = (),
        is_part: bool = False,
    ) -> list[Lanes]:
        """Loop over all but the last of `axes`, and over the blocks of the last."""
        *outer, inner = axes
        counts = [
            *(axis.extent for axis in outer),
            sizes.ceildiv(inner.extent, block) if block else 1,
        ]
        one = self.emit.constant(1, self.nest.index)
        number, count = (
            (scope.indices[PART], scope.first(self.nest.parts)) if is_part else (one, one)
        )

        def unit(position: Lanes, state: list[Lanes]) -> Sequence[Lanes] | None:
            *index, which = unflatten(scope, position, counts)
            at = scope.at(**{axis.name: i for axis, i in zip(outer, index, strict=True)})
            return body(at, vector_loops.block_of(at, inner, which, block), state)

        bounds = vector_loops.share_of(scope, sizes.product(counts), number, count)
        return control.loop(self.emit, self.nest.index, (*bounds, 1), unit, carried)

    def _sweep(
        self, scope: Scope, axes: list[Axis], sweep: Sweep, is_part: bool = False
    ) -> dict[Fold, State]:
        """Each block is folded on its own and then merged, which keeps long sums accurate."""
        self._hoist(scope, sweep)
        folds = [fold for fold in sweep.folds if fold not in self.columns]
        width = self.width if axes[-1] is self.last else 1
        longest = BLOCK * width // self.width
        extent = axes[-1].extent
        is_short = isinstance(extent, int) and extent <= longest
        block = None if is_short or not (folds or is_part) else longest
        is_cascade = block is not None or len(axes) > 1 or is_part
        unroll = self._unroll(sweep, folds) if width > 1 else 0
        fresh = [
            x for f in folds for x in FOLDINGS[f.kind].start(self.emit, f.input.dtype, self.width)
        ]

        def add(points: list[Scope], flat: list[Lanes]) -> list[Lanes]:
            self._step(points, sweep)
            result: list[Lanes] = []
            for fold, state in states_of(folds, flat).items():
                xs = [self.emit.splat(point.value(fold.input), self.width) for point in points]
                mask, folding = points[0].mask if width > 1 else None, FOLDINGS[fold.kind]
                if mask is None and width > 1:
                    result += folding.add_along(state, xs)
                else:
                    result += folding.add_where(state, xs, [mask] * len(xs))
            return result

        def unit(at: Scope, span: vector_loops.Span, totals: list[Lanes]) -> list[Lanes]:
            self._hoist(at, sweep)
            if self._peeled(sweep):
                self._cover(at, span, sweep)
                return []
            found = vector_loops.cover(at, axes[-1], span, width, unroll, add, fresh)
            if not is_cascade:
                return found
            pairs = zip(
                states_of(folds, totals).items(), states_of(folds, found).values(), strict=True
            )
            return [x for (fold, a), b in pairs for x in FOLDINGS[fold.kind].merge(a, b)]

        states = states_of(folds, self._units(scope, axes, block, unit, fresh, is_part))
        if width == 1:
            return states
        return {fold: FOLDINGS[fold.kind].across_lanes(state) for fold, state in states.items()}

    def _unroll(self, sweep: Sweep, folds: list[Fold]) -> int:
        """Enough vectors at once to hide the latency of a fold, and no more code than that."""
        cost = sum(scalar.cost for scalar in walk(sweep.roots(self.nest), sweep.reloads))
        if folds and cost <= 12:
            return max(4 * self.native // self.width, 1)
        has_free_masks = self.emit.has_avx512 and not self.memory.uncached
        return 0 if has_free_masks and not any(fold.kind == "softmax" for fold in folds) else 1

    def _step(self, points: list[Scope], sweep: Sweep) -> None:
        """Everything is read before anything is written, since a result may replace an operand."""
        roots: list[Scalar] = [*sweep.roots(self.nest), *sweep.keeps]
        ahead = self.streams.prefetches.get(self.sweeps.index(sweep), ())
        for point in points:
            for buffer, offset in ahead if point.width > 1 else ():
                self.memory.prefetch(point, buffer, offset)
            if self.tiles:
                self.tiles.supply(point)
            point.values.update((s, self.scratch.reload(point, s)) for s in sweep.reloads)
            for scalar in roots:
                point.value(scalar)
            for scalar in sweep.keeps:
                self.scratch.keep(point, scalar)
            for store in sweep.stores:
                self.memory.store(point, store)
            for fold in sweep.folds:
                if fold in self.columns:
                    self._accumulate(point, fold)

    def _accumulate(self, point: Scope, fold: Fold) -> None:
        x, cells = point.value(fold.input), fold.partials[:2]
        state = [self.memory.load(point, buffer, offset, None) for buffer, offset in cells]
        if fold.kind == "welford":
            state = WELFORD.step(state, x, point.indices[f"1/count.{x.dtype}"])
        else:
            state = FOLDINGS[fold.kind].add(state, [x])
        for (buffer, offset), value in zip(cells, state, strict=True):
            self.memory.put(point, buffer, offset, value)
