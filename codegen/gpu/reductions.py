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
from ..emitter.reductions import FOLDINGS, State, states_of
from ..emitter.scope import Scope, exact
from ..nests import sweeps
from ..nests.loops import PART, Axis, Fold, Scalar
from ..nests.sweeps import Sweep
from . import mapping, points
from .block import Block, Cells
from .memory import GpuMemory, fetch

MERGED_BYTES = 32 << 10  # of columns in shared memory at one time
Visit = Callable[[list[Scope], list[Lanes]], Sequence[Lanes] | None]


class Reduction:
    def __init__(self, scope: Scope, memory: GpuMemory, block: Block) -> None:
        self.top, self.memory, self.block, self.emit = scope, memory, block, scope.emit
        self.nest, self.how = nest, how = scope.nest, block.how
        self.axes = mapping.reduced_axes(nest)
        self.along_x = nest.axes[-1] in self.axes
        self.member, self.team = (block.x, how.x) if self.along_x else (block.y, how.y)
        self.length = sizes.product(mapping.counts(nest, self.axes, how.width))
        self.is_split = not nest.having("row")
        self.columns = [] if self.is_split else [fold for fold in nest.folds if fold.partials]
        self.sweeps = sweeps.plan_sweeps(nest, 1, how.kept)
        self.roots = [root for sweep in self.sweeps for root in sweep.roots(nest)]
        self.kept: dict[Scalar, Cells] = {}
        slots: dict[int, Cells] = {}
        for scalar, slot in sweeps.share_storage(self.sweeps).items():
            if slot not in slots:
                slots[slot] = block.allocate(scalar.dtype, self.length * how.width)
            self.kept[scalar] = Cells(slots[slot].base, scalar.dtype)

    def build(self) -> None:
        nest, block, how = self.nest, self.block, self.how
        self.top.hoist(self.roots)
        axes = [Axis(PART, nest.parts, "parallel"), *nest.having("parallel")]
        if self.columns:
            self._rows_and_columns(points.locate(self.top, axes, how.width, block.number))
            return
        teams, team = (how.y, block.y) if self.along_x else (how.x, block.x)
        item = exact("add", exact("mul", block.number, teams), team)
        scope = points.locate(self.top, axes, how.width, item)
        total = sizes.product(mapping.counts(nest, axes, how.width))
        if sizes.exact_div(total, teams) is None:
            scope = scope.only_if(item < scope.first(total))
        self._row(scope, [], None)

    def _points(self, scope: Scope, start: Lanes) -> list[Scope]:
        step = self.team * (self.nest.parts if self.is_split else 1)
        return points.strided(scope, self.axes, self.how, start, step, step * self.how.unroll)

    def _cover(self, scope: Scope, visit: Visit, carried: Sequence[Lanes] = ()) -> list[Lanes]:
        """Loop over this thread's share of a row."""
        start, parts = self.member, self.nest.parts if self.is_split else 1
        if self.is_split:
            start = exact("add", exact("mul", scope.indices[PART], self.team), start)
        start = points.skewed(scope, self.how, start)
        bounds = start, scope.first(self.length), scope.first(parts * self.team * self.how.unroll)

        def trip(position: Lanes, state: list[Lanes]) -> Sequence[Lanes] | None:
            return visit(self._points(scope, position), state)

        return control.loop(self.emit, self.nest.index, bounds, trip, carried)

    def _start(self, fold: Fold) -> State:
        width = 1 if self.along_x and fold not in self.columns else self.how.width
        state = FOLDINGS[fold.kind].start(self.emit, fold.input.dtype, width)
        if fold.kind == "welford":  # the lanes share a count, and so a division
            state[2] = self.emit.extract(state[2], 0)
        return state

    def _add(self, fold: Fold, state: State, *at: Scope) -> State:
        """Take in several points at once, which then share a division or a rescaling."""
        emit, width = self.emit, self.how.width
        found = [(emit.splat(point.value(fold.input), width), point.mask) for point in at]
        if state[0].width < width:
            found = [(emit.extract(x, lane), mask) for x, mask in found for lane in range(width)]
        return FOLDINGS[fold.kind].add_where(state, *zip(*found, strict=True))

    def _row(self, scope: Scope, totals: list[dict[Fold, State]], turn: Lanes | None) -> None:
        """`totals` are the columns of each resident point, and are updated."""
        folded = [scalar for scalar in self.nest.scalars() if scalar.op == "folded"]
        scope.hoist(self.roots)
        resident = []
        if self.how.is_resident:
            resident = self._points(scope, points.skewed(scope, self.how, self.member))
            # What is the same for every row is in a cache, and need not hold a register yet.
            row = {axis.name for axis in self.axes}
            fetch(resident, (s for s in self.nest.scalars() if _is_streamed(s, row)))
        for sweep in self.sweeps:
            scope.hoist(sweep.roots(self.nest), sweep.reloads)
            folds = [fold for fold in sweep.folds if fold not in self.columns]

            def visit(at: list[Scope], flat: list[Lanes], sweep: Sweep = sweep) -> list[Lanes]:
                return self._step(at, sweep, flat, totals)

            fresh = [x for fold in folds for x in self._start(fold)]
            for point in resident:
                point.values.update(scope.values)
            flat = visit(resident, fresh) if resident else self._cover(scope, visit, fresh)
            own = [(fold.kind, state) for fold, state in states_of(folds, flat).items()]
            states = dict(zip(folds, self.block.merge(own, self.along_x, turn), strict=True))
            scope.values.update(
                (s, states[s.data[0]][s.data[1]]) for s in folded if s.data[0] in states
            )
            for fold in folds:
                self._put_partial(self._leader(scope, self.member), fold, states[fold])
        stores = [store for store in self.nest.stores if store.per_row]
        for store in stores:
            scope.value(store.value)
        if self.team > 1 and any(store.buffer.is_in_place for store in stores):
            self.block.barrier()  # the whole team reads what its leader overwrites
        for store in stores:
            self.memory.store(self._leader(scope, self.member), store)

    def _leader(self, scope: Scope, member: Lanes) -> Scope:
        return scope if member.known == 0 else scope.only_if(member.eq(0))

    def _put_partial(self, scope: Scope, fold: Fold, state: State) -> None:
        for (buffer, offset), value in zip(fold.partials, state, strict=False):
            self.memory.put(scope, buffer, offset, value)

    def _step(
        self, at: list[Scope], sweep: Sweep, flat: list[Lanes], totals: list[dict[Fold, State]]
    ) -> list[Lanes]:
        states = states_of([fold for fold in sweep.folds if fold not in self.columns], flat)
        for point in at:
            point.values.update((s, self._reload(point, s)) for s in sweep.reloads)
        fetch(at, sweep.roots(self.nest))
        for number, point in enumerate(at):
            for scalar in sweep.keeps:
                value = self.emit.splat(point.value(scalar), self.how.width)
                with control.when(point.mask):
                    self.kept[scalar].write(self._cell(point), value)
            for fold in (fold for fold in sweep.folds if fold not in states):
                if totals:
                    totals[number][fold] = self._add(fold, totals[number][fold], point)
                else:
                    old = [self.memory.load(point, *cell, None) for cell in fold.partials]
                    self._put_partial(point, fold, self._add(fold, old, point))
            for store in sweep.stores:
                self.memory.store(point, store)
        return [x for fold, state in states.items() for x in self._add(fold, state, *at)]

    def _cell(self, point: Scope) -> Lanes:
        """Only the thread that keeps a value reloads it, so that takes no barrier."""
        names = [sizes.symbol(axis.name) for axis in self.axes]
        return point.first(sizes.dot(names, sizes.row_major(tuple(a.extent for a in self.axes))))

    def _reload(self, point: Scope, scalar: Scalar) -> Lanes:
        width = self.how.width if point.lane in scalar.axes else 1
        cell = self._cell(point)
        if point.mask is not None:  # a thread in the loop has its first vector
            cell = self.emit.select(point.mask, cell, exact("mul", self.member, self.how.width))
        return self.kept[scalar].read(cell, width)

    def _rows_and_columns(self, scope: Scope) -> None:
        nest, how, block, columns = self.nest, self.how, self.block, self.columns
        splits, count = nest.having("split"), nest.volume("split")

        def clear(at: list[Scope], _: list[Lanes]) -> None:
            for point in at:
                for fold in columns:
                    self._put_partial(point, fold, self._start(fold))

        def each_point(flat: Sequence[Lanes]) -> list[dict[Fold, State]]:
            size = len(flat) // how.unroll
            return [states_of(columns, flat[i : i + size]) for i in range(0, len(flat), size or 1)]

        def rows(first: Lanes, state: list[Lanes]) -> list[Lanes]:
            position, totals = exact("add", first, block.y), each_point(state[1:])
            inner = points.locate(scope, splits, how.width, position)
            if sizes.exact_div(count, how.y) is None:
                inner = inner.only_if(position < scope.first(count))
            self._row(inner, totals, state[0])
            return [state[0] ^ 1, *(x for each in totals for own in each.values() for x in own)]

        fresh = [x for fold in columns for x in self._start(fold)] * how.unroll * how.is_resident
        if not how.is_resident:
            self._cover(scope, clear)
        start = exact("mul", scope.indices[PART], how.y)
        bounds = start, scope.first(count), scope.first(nest.parts * how.y)
        turn = self.emit.constant(0, nest.index)
        _, *flat = control.loop(self.emit, nest.index, bounds, rows, [turn, *fresh])
        if how.is_resident:
            self._merge_columns(self._points(scope, self.member), each_point(flat))

    def _merge_columns(self, at: list[Scope], totals: list[dict[Fold, State]]) -> None:
        pending = [(p, *item) for p, own in zip(at, totals, strict=True) for item in own.items()]
        widest = max(sum(x.dtype.computed_in.bytes * x.width for x in s) for _, _, s in pending)
        together = max(MERGED_BYTES // (widest * self.how.threads), 1)
        for first in range(0, len(pending), together):
            batch = pending[first : first + together]
            self.block.reclaim()
            merged = self.block.merge([(fold.kind, state) for _, fold, state in batch], False)
            for (point, fold, _), state in zip(batch, merged, strict=True):
                self._put_partial(self._leader(point, self.block.y), fold, state)


def _is_streamed(scalar: Scalar, row: set[str]) -> bool:
    return scalar.op in ("load", "bit") and not scalar.stage and not scalar.axes <= row
