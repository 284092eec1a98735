"""Builds the code that one thread runs for a nest.

Blocks of the parallel axes and the parts are flattened into *items*, of which a thread takes one
contiguous share at a time. Vectors always lie along the last axis, whose role decides what an item
does at each step of its outer blocks:

    parallel, and no row    a block of that axis; for each step of the split axes, if any
    parallel                one vector of it, each lane sweeping a row of its own
    row                     sweeps over one row; for each step of the split axes, if any
    split                   one sweep over a part, as if that were a row

No result depends on the number of threads.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...dialects import sizes
from ...dialects.machines.cpus import LINE_BYTES
from ...dialects.sizes import Size
from ..emitter import casts, control
from ..emitter.lanes import Lanes
from ..emitter.reductions import REDUCERS, WELFORD, State, states_of
from ..emitter.scope import Scope, unflatten
from ..nests import sweeps
from ..nests.nest import PART, Axis, Reduction, Scalar, walk
from ..nests.sweeps import Sweep
from . import scans, vector_loops
from .accesses import lookups
from .accesses.memory import CpuMemory
from .guests import Guests
from .schedule import Vectorised, outer_axes, prefetchable
from .scratch import Scratch
from .vector_loops import Span, Spans, axis_mask, block_of, cover, share_of


class _Groups(NamedTuple):
    """So many units in a row are reduced on their own, and then merged into the totals."""

    size: int
    reductions: list[Reduction]


class NestLoops:
    def __init__(self, scope: Scope, memory: CpuMemory, schedule: Vectorised) -> None:
        self.top, self.memory, self.emit, self.schedule = scope, memory, scope.emit, schedule
        self.nest = nest = scope.nest
        self.last, self.width = nest.axes[-1], schedule.width
        self.rows, self.splits = nest.having("row"), nest.having("split")
        self.sweeps = sweeps.plan_sweeps(nest, schedule.keep)
        self.sweep_schedules = dict(zip(self.sweeps, schedule.sweeps, strict=True))
        memory.streaming = {buffer for buffer in nest.buffers if buffer.name in schedule.streaming}
        memory.is_peeled = any(own.peel for own in schedule.sweeps)
        self.scratch = Scratch(nest, self.sweeps, self.width, schedule.tile_bytes(nest))
        self.prefetchable = prefetchable(nest)
        self.guests = Guests(scope, memory.pointers, self.width)
        # The partial reductions that accumulate in memory, where each lane has a column.
        partial = [r for r in nest.reductions if r.partials and r not in nest.guests]
        self.columns = partial if self.last.role != "split" else []
        # The parallel axes of which an item takes several indices, and how many; 0 is all.
        sizes_ = zip(outer_axes(nest), schedule.outer_blocks, strict=False)
        self.blocks = {axis: size for axis, size in sizes_ if size != 1}
        if self.last.role == "parallel":
            self.blocks[self.last] = self.width if self.rows else schedule.block

    def build(self, thread: Lanes, threads: Lanes) -> None:
        nest, scope = self.nest, self.top
        counts: dict[Axis | None, Size] = {}  # None stands for the parts
        for axis in nest.axes:
            if axis.role == "split":
                counts[None] = nest.parts
            elif axis.role == "parallel":
                size = self.blocks.get(axis, 1)
                counts[axis] = sizes.ceildiv(axis.extent, size) if size else 1

        def item(scope: Scope, number: Lanes) -> None:
            place = dict(zip(counts, unflatten(scope, number, list(counts.values())), strict=True))
            plain = {a.name if a else PART: i for a, i in place.items() if a not in self.blocks}
            spans = {a: block_of(scope, a, place[a], size) for a, size in self.blocks.items()}
            self._item(scope.at(**plain), spans)

        total, is_on_stack = sizes.product(counts.values()), self.schedule.scratch == "stack"
        with self.scratch.allocated(scope, is_on_stack):
            if nest.guests:
                self.guests.run(scope, total, (thread, threads), item)
            else:
                items = share_of(scope, total, thread, threads)
                with control.when(items[0] < items[1]):
                    self._hoist(scope, self.sweeps[0])
                    control.loop(self.emit, nest.index, (*items, 1), lambda i, _: item(scope, i))
        self.memory.fence()

    def _hoist(self, scope: Scope, sweep: Sweep) -> None:
        scope.hoist(sweep.roots(self.nest), sweep.reloads)

    def _item(self, scope: Scope, spans: Spans) -> None:
        last = self.last

        def part(at: Scope) -> None:
            for reduction, state in self._sweep(at, self.splits, self.sweeps[0], True).items():
                at.put_partials(reduction, state)

        def columns(at: Scope) -> None:
            start, stop = spans[last]
            mask = axis_mask(at, last, start, stop, self.width)
            self._row(at.lanes(last.name, start, self.width, mask))

        def row(at: Scope) -> None:
            self._look_ahead(at, self.emit.constant(0, self.nest.index))
            self._row(at)

        def block(at: Scope) -> None:
            self._look_ahead(at, spans[last][0])
            self._block(at, spans[last])

        if last.role == "split":
            self._over_blocks(scope, spans, part)
        elif last.role == "row":
            self._over_part(scope, spans, row)
        elif self.rows:
            self._over_blocks(scope, spans, columns)
        else:
            self._over_part(scope, spans, block)

    def _look_ahead(self, scope: Scope, first: Lanes) -> None:
        if self.schedule.lookups_ahead:
            lookups.prefetch(scope, self.memory, first, self.schedule.lookups_ahead)

    def _over_blocks(self, scope: Scope, spans: Spans, body: Callable[[Scope], object]) -> None:
        """Run `body` at each step of the outer parallel axes that belongs to this item."""
        left = [axis for axis in spans if axis is not self.last and axis.name not in scope.indices]
        if not left:
            body(scope)
            return
        self._hoist(scope, self.sweeps[0])
        cover(
            scope,
            left[0],
            spans[left[0]],
            1,
            0,
            lambda at, _: self._over_blocks(at[0], spans, body),
        )

    def _over_part(self, scope: Scope, spans: Spans, body: Callable[[Scope], None]) -> None:
        """Run `body` at each step of the split axes and of the blocks that belongs to this item."""
        if not self.splits:
            self._over_blocks(scope, spans, body)
            return
        nest = self.nest
        total, parts = nest.volume("split"), scope.first(nest.parts)
        start, stop = share_of(scope, total, scope.indices[PART], parts)

        def clear(points: list[Scope], _: list[Lanes]) -> None:
            for reduction in self.columns:
                state = REDUCERS[reduction.kind].start(self.emit, reduction.input.dtype, 1)
                if reduction.kind == "welford":
                    state[2] = casts.cast(stop - start, reduction.input.dtype)
                points[0].put_partials(reduction, state)

        def clear_all(at: Scope, span: Span, _: Sequence[Lanes] = ()) -> None:
            cover(at, self.last, span, self.width, 0, clear)

        if self.columns and self.rows:
            self._over_blocks(scope, spans, lambda at: self._units(at, self.rows, 0, clear_all))
        elif self.columns:
            self._over_blocks(scope, spans, lambda at: clear_all(at, spans[self.last]))

        def step(position: Lanes, _: list[Lanes]) -> None:
            index = unflatten(scope, position, [axis.extent for axis in self.splits])
            inner = scope.at(**{axis.name: i for axis, i in zip(self.splits, index, strict=True)})
            for dtype in dict.fromkeys(r.input.dtype for r in self.columns if r.kind == "welford"):
                # All columns have seen as many rows, so one division serves them all.
                inner.indices[f"1/count.{dtype}"] = 1 / casts.cast(position - start + 1, dtype)
            self._over_blocks(inner, spans, body)

        control.loop(self.emit, nest.index, (start, stop, 1), step)

    def _block(self, scope: Scope, span: Span) -> None:
        sweep = self.sweeps[0]
        self._hoist(scope, sweep)
        self._cover(scope, self.last, span, sweep)

    def _cover(self, scope: Scope, axis: Axis, span: Span, sweep: Sweep) -> None:
        """Run a sweep that completes no reduction over a part of the innermost loop."""

        def step(points: list[Scope], _: list[Lanes]) -> None:
            self._prepare(points[0], sweep)
            self._step(points[0], sweep)

        own = self.sweep_schedules[sweep]
        if not own.peel:
            self._reduce(scope, axis, span, sweep, {})
            return
        store = next(store for store in sweep.stores if store.name == own.peel)
        narrow = min(self.width, LINE_BYTES // store.buffer.dtype.bytes)
        first = scope.at(**{self.last.name: span[0]})
        if own.peel_ahead:
            # The line that two rows share is read first, and all later stores would wait.
            offset = store.offset + own.peel_ahead * self.last.extent
            self.memory.prefetch(first, store.buffer, offset, self.schedule.prefetch_level)
        head = self.memory.until_aligned(first, store, narrow)
        vector_loops.cover_peeled(scope, self.last, span, self.width, head, step, narrow)

    def _row(self, scope: Scope) -> None:
        for sweep in self.sweeps:
            scope.finish(self._sweep(scope, self.rows, sweep))
        stores = [store for store in self.nest.stores if store.per_row]
        for store in stores:
            scope.value(store.value)  # before any of them overwrites an operand
        for store in stores:
            self.memory.store(scope, store)

    def _units(
        self,
        scope: Scope,
        axes: list[Axis],
        block: int,
        body: Callable[[Scope, Span, list[Lanes]], Sequence[Lanes] | None],
        carried: Sequence[Lanes] = (),
        is_part: bool = False,
        groups: _Groups | None = None,
    ) -> list[Lanes]:
        """Loop over the *units*: the blocks of the last of `axes`, at each step of the others."""
        *outer, inner = axes
        blocks = sizes.ceildiv(inner.extent, block) if block else 1
        counts = [*(axis.extent for axis in outer), blocks]
        number = count = self.emit.constant(1, self.nest.index)
        if is_part:
            number, count = scope.indices[PART], scope.first(self.nest.parts)

        def unit(position: Lanes, state: list[Lanes]) -> Sequence[Lanes] | None:
            *index, which = unflatten(scope, position, counts)
            at = scope.at(**{axis.name: i for axis, i in zip(outer, index, strict=True)})
            return body(at, block_of(at, inner, which, block), state)

        emit, index = self.emit, self.nest.index
        start, stop = share_of(scope, sizes.product(counts), number, count)
        if groups is None:
            return control.loop(emit, index, (start, stop, 1), unit, carried)

        def group(first: Lanes, totals: list[Lanes]) -> list[Lanes]:
            last = first + 1 if groups.size == 1 else emit.imin(first + groups.size, stop)
            found = control.loop(
                emit, index, (first, last, 1), unit, self._fresh(groups.reductions)
            )
            old, new = (states_of(groups.reductions, flat) for flat in (totals, found))
            return [x for r in groups.reductions for x in REDUCERS[r.kind].merge(old[r], new[r])]

        return control.loop(emit, index, (start, stop, groups.size), group, carried)

    def _sweep(
        self, scope: Scope, axes: list[Axis], sweep: Sweep, is_part: bool = False
    ) -> dict[Reduction, State]:
        """Each block is reduced on its own and then merged, which keeps long sums accurate."""
        self._hoist(scope, sweep)
        carried = [r for r in sweep.reductions if r not in (*self.columns, *self.nest.guests)]
        width = self.width if axes[-1] is self.last else 1
        longest = self.schedule.block if width > 1 else self._longest_column()
        extent = axes[-1].extent
        is_short = isinstance(extent, int) and extent <= longest
        block = 0 if is_short or self.nest.scans or not (carried or is_part) else longest
        groups = None
        if carried and (block > 0 or len(axes) > 1 or is_part):
            groups = _Groups(self._group_size(axes, carried, is_part) if is_short else 1, carried)

        def unit(at: Scope, span: Span, flat: list[Lanes]) -> list[Lanes]:
            self._hoist(at, sweep)
            if self.sweep_schedules[sweep].peel:
                self._cover(at, self.last, span, sweep)
                return []
            return self._reduce(at, axes[-1], span, sweep, states_of(carried, flat))

        fresh = self._fresh(carried)
        states = states_of(carried, self._units(scope, axes, block, unit, fresh, is_part, groups))
        if width == 1:
            return states
        return {r: REDUCERS[r.kind].across_lanes(state) for r, state in states.items()}

    def _group_size(self, axes: list[Axis], reductions: list[Reduction], is_part: bool) -> int:
        """For short units: so many that the additions in a group are as few as the groups."""
        nest, length = self.nest, max(self.nest.estimate(axes[-1].extent), 1)
        units = nest.estimate(sizes.product(axis.extent for axis in axes[:-1]))
        units //= max(nest.estimate(nest.parts), 1) if is_part else 1
        size = math.isqrt(units // -(-length // (self.width if axes[-1] is self.last else 1)))
        if any(r.kind == "softmax" for r in reductions):  # each group must find its max again
            size = max(size, self.schedule.block // length)
        return max(size, 1)

    def _longest_column(self) -> int:
        """The additions in a row, where each lane has a sum of its own."""
        return self.schedule.block // self.width

    def _fresh(self, reductions: list[Reduction]) -> list[Lanes]:
        starts = (REDUCERS[r.kind].start(self.emit, r.input.dtype, self.width) for r in reductions)
        return [x for state in starts for x in state]

    def _reduce(
        self, scope: Scope, axis: Axis, span: Span, sweep: Sweep, own: dict[Reduction, State]
    ) -> list[Lanes]:
        """The innermost loop, and the states to which it takes the reductions `own`.

        A guest whose cell stays the same meanwhile waits in registers too.
        """
        width = self.width if axis is self.last else 1
        guests = [r for r in sweep.reductions if r in self.nest.guests]
        waiting = [r for r in guests if axis.name not in sizes.symbols(r.partials[0][1])]
        carried = [*own, *waiting]
        running = self._running(sweep)

        def add(points: list[Scope], flat: list[Lanes]) -> list[Lanes]:
            result = flat[: len(running)]
            for point in points:
                self._prepare(point, sweep)
                result = [scans.advance(point, *pair) for pair in zip(running, result, strict=True)]
                self._step(point, sweep, waiting)
            for reduction, state in states_of(carried, flat[len(running) :]).items():
                xs = [self.emit.splat(point.value(reduction.input), self.width) for point in points]
                mask = points[0].mask if width > 1 else None
                reducer = REDUCERS[reduction.kind]
                if mask is not None:
                    result += reducer.add_along_where(state, xs, mask)
                else:
                    result += (reducer.add_along if width > 1 else reducer.add)(state, xs)
            return result

        unroll = self.sweep_schedules[sweep].unroll
        fresh = [scans.start(self.emit, x, self.width) for x in running]
        fresh += [*(x for state in own.values() for x in state), *self._fresh(waiting)]
        is_free = not (fresh or sweep.keeps or self.nest.factors)  # of the vectors' width
        narrow = min(width, max(self.memory.machine.lanes, 8)) if is_free else None
        found = cover(scope, axis, span, width, unroll, add, fresh, narrow)
        states = states_of(carried, found[len(running) :])
        for reduction in waiting:
            self.guests.add(scope, reduction, *states[reduction])
        return [x for reduction in own for x in states[reduction]]

    def _running(self, sweep: Sweep) -> list[Scalar]:
        """The scans whose totals its innermost loop carries."""
        needed = walk([*sweep.roots(self.nest), *sweep.keeps], sweep.reloads)
        return [scalar for scalar in needed if scalar.kind == "scan"]

    def _prepare(self, point: Scope, sweep: Sweep) -> None:
        """Prefetch, and give a point the values that wait for it."""
        for prefetch in self.sweep_schedules[sweep].prefetch:
            buffer, offset = self.prefetchable[prefetch.load]
            count = abs(self.nest.estimate(sizes.slope(offset, self.last.name) or 1)) * point.width
            level = self.schedule.prefetch_level
            self.memory.prefetch(point, buffer, offset + prefetch.ahead, level, count)
        point.values.update((s, self.scratch.reload(point, s)) for s in sweep.reloads)

    def _step(self, point: Scope, sweep: Sweep, waiting: Sequence[Reduction] = ()) -> None:
        """Everything is read before anything is written, since a result may replace an operand."""
        for scalar in (*sweep.roots(self.nest), *sweep.keeps):
            point.value(scalar)
        for scalar in sweep.keeps:
            self.scratch.keep(point, scalar, self.width)
        self.memory.store_all(point, sweep.stores)
        for reduction in sweep.reductions:
            if reduction in self.columns:
                self._accumulate(point, reduction)
            elif reduction in self.nest.guests and reduction not in waiting:
                self.guests.add(point, reduction, point.value(reduction.input))

    def _accumulate(self, point: Scope, reduction: Reduction) -> None:
        x, cells = point.value(reduction.input), reduction.partials[:2]
        state = [self.memory.load(point, buffer, offset, None) for buffer, offset in cells]
        if reduction.kind == "welford":
            state = WELFORD.step(state, x, point.indices[f"1/count.{x.dtype}"])
        else:
            state = REDUCERS[reduction.kind].add(state, [x])
        point.put_partials(reduction, state)
