"""Nests with reductions. A *team* of threads shares each row, or each part of a split one.

If the last axis is reduced, a team is a row of the block, and otherwise a column, so neighbouring
threads always touch neighbouring memory. The parts of a split reduction interleave, as if their
teams were one. In a nest with both rows and parts, a block takes a part, and its teams take that
part's rows in turn while each thread accumulates its own columns.

Threads with nothing to do are masked and never leave early, since the others wait for them.
"""

from collections.abc import Callable, Sequence

from ...dialects import sizes
from ..emitter import control
from ..emitter.lanes import Lanes
from ..emitter.pointers import Cells
from ..emitter.reductions import REDUCERS, State, states_of
from ..emitter.scope import Scope, exact
from ..nests import sweeps
from ..nests.nest import PART, Axis, Reduction, Scalar
from ..nests.sweeps import Sweep
from . import accesses
from .block import Block
from .memory import fetch
from .schedule import Teams, row_vectors

Visit = Callable[[list[Scope], list[Lanes]], Sequence[Lanes] | None]

_FEW_LOADS = 8


class TeamLoops:
    def __init__(self, scope: Scope, block: Block, schedule: Teams) -> None:
        self.top, self.memory, self.block, self.emit = scope, scope.memory, block, scope.emit
        self.nest, self.mapping = nest, mapping = scope.nest, block.mapping
        self.schedule, self.team = schedule, schedule.team
        self.axes, self.along_x = nest.reduced_axes, nest.is_along_rows
        self.member = block.x if self.along_x else block.y
        self.length = row_vectors(nest, schedule.width)
        self.is_split = not nest.having("row")
        self.step = self.team * (nest.parts if self.is_split else 1)  # the threads along a row
        self.columns = [] if self.is_split else [r for r in nest.reductions if r.partials]
        self.sweeps = sweeps.plan_sweeps(nest, schedule.keep)
        self.roots = [root for sweep in self.sweeps for root in sweep.roots(nest)]
        # What is the same for every row is in a cache. Many such loads had better wait their turn.
        row = {axis.name for axis in self.axes}
        cached = [s for s in nest.scalars() if s.kind == "load" and s.axes and s.axes <= row]
        self.cached = cached if len(cached) > _FEW_LOADS else []
        self.kept: dict[Scalar, Cells] = {}
        for slot in sweeps.share_storage(self.sweeps):
            base = block.allocate(slot[0].dtype, self.length * mapping.width).base
            self.kept |= {scalar: Cells(base, scalar.dtype) for scalar in slot}

    def build(self) -> None:
        nest, block, mapping = self.nest, self.block, self.mapping
        self.top.hoist(self.roots)
        axes = [Axis(PART, nest.parts, "parallel"), *nest.having("parallel")]
        if self.columns:
            self._rows_and_columns(block.locate(self.top, axes, block.number))
            return
        teams, team = (mapping.y, block.y) if self.along_x else (mapping.x, block.x)
        item = exact("add", exact("mul", block.number, teams), team)
        scope = block.locate(self.top, axes, item)
        total = sizes.product(accesses.counts(nest, axes, mapping.width))
        if sizes.exact_div(total, teams) is None:
            scope = scope.only_if(item < scope.first(total))
        self._row(scope, [], None)

    def _points(self, scope: Scope, start: Lanes) -> list[Scope]:
        return self.block.points(scope, self.axes, start, self.step)

    def _cover(self, scope: Scope, visit: Visit, carried: Sequence[Lanes] = ()) -> list[Lanes]:
        """Loop over this thread's share of a row."""
        start = self.member
        if self.is_split:
            start = exact("add", exact("mul", scope.indices[PART], self.team), start)
        start = self.block.skewed(scope, start)
        bounds = start, scope.first(self.length), scope.first(self.step * self.schedule.unroll)

        def trip(position: Lanes, state: list[Lanes]) -> Sequence[Lanes] | None:
            return visit(self._points(scope, position), state)

        return control.loop(self.emit, self.nest.index, bounds, trip, carried)

    def _start(self, reduction: Reduction) -> State:
        width = 1 if self.along_x and reduction not in self.columns else self.mapping.width
        state = REDUCERS[reduction.kind].start(self.emit, reduction.input.dtype, width)
        if reduction.kind == "welford":  # the lanes share a count, and so a division
            state[2] = self.emit.extract(state[2], 0)
        return state

    def _add(self, reduction: Reduction, state: State, *at: Scope) -> State:
        """Take in several points at once, which then share a division or a rescaling."""
        emit, width = self.emit, self.mapping.width
        found = [(emit.splat(point.value(reduction.input), width), point.mask) for point in at]
        if state[0].width < width:
            found = [(emit.extract(x, lane), mask) for x, mask in found for lane in range(width)]
        return REDUCERS[reduction.kind].add_where(state, *zip(*found, strict=True))

    def _row(self, scope: Scope, totals: list[dict[Reduction, State]], turn: Lanes | None) -> None:
        """`totals` are the columns of each resident point, and are updated."""
        scope.hoist(self.roots)
        resident = []
        if self.mapping.is_resident:
            resident = self._points(scope, self.block.skewed(scope, self.member))
            # What is the same for every row is in a cache, and need not hold a register yet.
            row = {axis.name for axis in self.axes}
            fetch(resident, (s for s in self.nest.scalars() if _differs_between_rows(s, row)))
        for sweep in self.sweeps:
            scope.hoist(sweep.roots(self.nest), sweep.reloads)
            reductions = [r for r in sweep.reductions if r not in self.columns]

            def visit(at: list[Scope], flat: list[Lanes], sweep: Sweep = sweep) -> list[Lanes]:
                return self._step(at, sweep, flat, totals)

            fresh = [x for reduction in reductions for x in self._start(reduction)]
            for point in resident:
                point.values.update(scope.values)
            flat = visit(resident, fresh) if resident else self._cover(scope, visit, fresh)
            own = [(r.kind, state) for r, state in states_of(reductions, flat).items()]
            states = dict(zip(reductions, self.block.merge(own, self.along_x, turn), strict=True))
            scope.finish(states)
            for reduction in reductions:
                self._leader(scope, self.member).put_partials(reduction, states[reduction])
        stores = [store for store in self.nest.stores if store.per_row]
        for store in stores:
            scope.value(store.value)
        if self.team > 1 and any(store.buffer.is_in_place for store in stores):
            self.block.barrier()  # the whole team reads what its leader overwrites
        for store in stores:
            self.memory.store(self._leader(scope, self.member), store)

    def _leader(self, scope: Scope, member: Lanes) -> Scope:
        return scope if member.known == 0 else scope.only_if(member.eq(0))

    def _step(
        self, at: list[Scope], sweep: Sweep, flat: list[Lanes], totals: list[dict[Reduction, State]]
    ) -> list[Lanes]:
        states = states_of([r for r in sweep.reductions if r not in self.columns], flat)
        for point in at:
            point.values.update((s, self._reload(point, s)) for s in sweep.reloads)
        fetch(at, sweep.roots(self.nest), skip=self.cached)
        for number, point in enumerate(at):
            for scalar in sweep.keeps:
                value = self.emit.splat(point.value(scalar), self.mapping.width)
                with control.when(point.mask):
                    self.kept[scalar].write(self._cell(point), value)
            for reduction in (r for r in sweep.reductions if r not in states):
                if totals:
                    own = totals[number]
                    own[reduction] = self._add(reduction, own[reduction], point)
                else:
                    old = [self.memory.load(point, *cell, None) for cell in reduction.partials]
                    point.put_partials(reduction, self._add(reduction, old, point))
            for store in sweep.stores:
                self.memory.store(point, store)
        return [x for reduction, state in states.items() for x in self._add(reduction, state, *at)]

    def _cell(self, point: Scope) -> Lanes:
        """Only the thread that keeps a value reloads it, so that takes no barrier."""
        names = [sizes.symbol(axis.name) for axis in self.axes]
        return point.first(sizes.dot(names, sizes.row_major(tuple(a.extent for a in self.axes))))

    def _reload(self, point: Scope, scalar: Scalar) -> Lanes:
        width = self.mapping.width if point.lane in scalar.axes else 1
        cell = self._cell(point)
        if point.mask is not None:  # a thread in the loop has its first vector
            cell = self.emit.select(point.mask, cell, exact("mul", self.member, self.mapping.width))
        return self.kept[scalar].read(cell, width)

    def _rows_and_columns(self, scope: Scope) -> None:
        nest, mapping, block, columns = self.nest, self.mapping, self.block, self.columns
        splits, count = nest.having("split"), nest.volume("split")

        def clear(at: list[Scope], _: list[Lanes]) -> None:
            for point in at:
                for reduction in columns:
                    point.put_partials(reduction, self._start(reduction))

        def each_point(flat: Sequence[Lanes]) -> list[dict[Reduction, State]]:
            size = len(flat) // mapping.unroll
            return [states_of(columns, flat[i : i + size]) for i in range(0, len(flat), size or 1)]

        def rows(first: Lanes, state: list[Lanes]) -> list[Lanes]:
            position, totals = exact("add", first, block.y), each_point(state[1:])
            inner = block.locate(scope, splits, position)
            if sizes.exact_div(count, mapping.y) is None:
                inner = inner.only_if(position < scope.first(count))
            self._row(inner, totals, state[0])
            return [state[0] ^ 1, *(x for each in totals for own in each.values() for x in own)]

        fresh = []
        if mapping.is_resident:
            fresh = [x for reduction in columns for x in self._start(reduction)] * mapping.unroll
        else:
            self._cover(scope, clear)
        start = exact("mul", scope.indices[PART], mapping.y)
        bounds = start, scope.first(count), scope.first(nest.parts * mapping.y)
        turn = self.emit.constant(0, nest.index)
        _, *flat = control.loop(self.emit, nest.index, bounds, rows, [turn, *fresh])
        if mapping.is_resident:
            self._merge_columns(self._points(scope, self.member), each_point(flat))

    def _merge_columns(self, at: list[Scope], totals: list[dict[Reduction, State]]) -> None:
        pending = [(p, *item) for p, own in zip(at, totals, strict=True) for item in own.items()]
        widest = max(sum(x.dtype.computed_in.bytes * x.width for x in s) for _, _, s in pending)
        together = max(self.schedule.merged_bytes // (widest * self.mapping.threads), 1)
        for first in range(0, len(pending), together):
            batch = pending[first : first + together]
            self.block.reclaim()
            merged = self.block.merge([(r.kind, state) for _, r, state in batch], along_x=False)
            for (point, reduction, _), state in zip(batch, merged, strict=True):
                self._leader(point, self.block.y).put_partials(reduction, state)


def _differs_between_rows(scalar: Scalar, row: set[str]) -> bool:
    return scalar.kind in ("load", "bit") and not scalar.stage and not scalar.axes <= row
