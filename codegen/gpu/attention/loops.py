"""The code of one pass. It has one barrier in each step:

start copying the held tiles, and the streamed ones of the first visible step
for each visible step:
    wait for the copies; barrier
    start copying the next visible step into the other stage
    scores = held @ streamed.T;  weights = the pointwise work;  sums += weights @ streamed
store the sums
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

from ....dialects import sizes
from ....dialects.dtypes import BOOL, F32, I32
from ...emitter import control
from ...emitter.casts import cast
from ...emitter.lanes import Lanes
from ...emitter.scope import Scope, exact, unflatten
from ...nests.nest import Nest, Scalar
from .. import tensor_cores
from ..block import Block
from ..tensor_cores import PIECE, SIDE
from . import masks, softmax
from .matrices import STAGES, Plan
from .points import Grid, Points
from .tiles import Tile


class PassLoops:
    def __init__(self, scope: Scope, block: Block, plan: Plan) -> None:
        self.top, self.emit, self.block, self.plan = scope, scope.emit, block, plan
        self.attention, self.nest = plan.attention, plan.nest
        self.dtype = plan.pairs[0][0].element.dtype
        self.terms = list(masks.terms_of(self.attention.mask))
        self.products = [scalar for scalar in self.nest.scalars() if scalar.kind == "product"]
        self.stores = [x for x in self.nest.stores if x.buffer.is_result and plan.is_first]
        self.has_edge = sizes.exact_div(plan.streamed.extent, plan.step) is None
        self.end = scope.first(plan.streamed.extent)
        self.warp_start = exact("mul", block.thread >> 5, plan.warp_rows)
        self.column = cast((block.thread & 3) * 2, self.nest.index)  # its first in a piece

    def build(self, number: Lanes) -> None:
        emit, plan = self.emit, self.plan
        self._locate(number)
        tile = functools.partial(Tile, self.top, self.block)
        self.held = {x.identity: tile(x, plan.block_rows, 1) for x in plan.held_matrices}
        self.streamed = {x.identity: tile(x, plan.step, STAGES) for x in plan.streamed_matrices}
        stage = emit.constant(0, I32)  # as the row at which it starts
        for held in self.held.values():
            held.fill(stage, self.first)
        position = self._next_visible(emit.constant(0, self.nest.index))
        self._fetch(position, stage)

        grids = [self._zeros(x.padded) for x in plan.summed]
        if self.attention.logits:
            grids.append(softmax.start(emit, len(self.rows)))

        def step(position: Lanes, stage: Lanes, *flat: Lanes) -> list[Lanes]:
            following = self._next_visible(exact("add", position, plan.step))
            tensor_cores.wait_for_copies(emit)
            self.block.barrier()
            self._fetch(following, stage ^ plan.step)
            own = _shaped_like(flat, grids)
            self._step(position, stage, own)
            return [following, stage ^ plan.step, *_flat(own)]

        carried = [position, stage, *_flat(grids)]
        _, _, *flat = control.while_(carried, lambda position, *_: position < self.end, step)
        tensor_cores.wait_for_copies(emit)  # for the held tiles, if no step was visible
        self._finish(_shaped_like(flat, grids))

    def _locate(self, number: Lanes) -> None:
        """Under a causal mask the last queries have the most work, so their blocks start first."""
        plan, index = self.plan, self.nest.index
        *batch, place = unflatten(self.top, number, plan.counts)
        if plan.holds_queries:
            place = exact("sub", self.top.first(plan.counts[-1] - 1), place)
        names = [axis.name for axis in self.nest.axes[:-2]]
        self.top = top = self.top.at(**dict(zip(names, batch, strict=True)))
        self.first = exact("mul", place, plan.block_rows)

        roots = [*self.terms, *self._roots(), *(store.value for store in self.stores)]
        roots += [each.weights for each in plan.sums]
        top.hoist(roots)
        own = exact("add", self.first, cast(self.warp_start + (self.block.thread >> 2 & 7), index))
        has_edge = sizes.exact_div(plan.held.extent, plan.block_rows) is None
        self.rows: list[Scope] = []
        self.exist: list[Lanes | None] = []
        for offset in range(0, plan.warp_rows, PIECE):
            position = exact("add", own, offset)
            self.exist.append(position < top.first(plan.held.extent) if has_edge else None)
            if has_edge:
                position = self.emit.imin(position, top.first(plan.held.extent - 1))
            self.rows.append(top.at(**{plan.held.name: position}))
            self.rows[-1].hoist(roots)

    def _roots(self) -> list[Scalar]:
        """What is computed from the scores."""
        logits = self.attention.logits
        return [logits] if logits else [each.weights for each in self.plan.sums]

    def _zeros(self, columns: int) -> Grid:
        return [[self.emit.constant(0, F32)] * (columns // 4) for _ in self.rows]

    def _points(self, position: Lanes, at_edge: bool) -> Points:
        return Points(self.plan, self.top, self.rows, exact("add", position, self.column), at_edge)

    def _corners(self, position: Lanes) -> masks.Corners:
        plan = self.plan
        sides = (plan.held, self.first, plan.block_rows), (plan.streamed, position, plan.step)
        ranges = {axis.name: (first, exact("add", first, n - 1), n) for axis, first, n in sides}
        return masks.Corners(self.top, ranges)

    def _next_visible(self, position: Lanes) -> Lanes:
        """The first step from `position` on that the mask does not hide, or one past the end."""
        if not self.terms:
            return position

        def is_hidden(position: Lanes) -> Lanes:
            return self._if(position < self.end, lambda: ~self._is_visible(position), False)

        return control.while_([position], is_hidden, lambda x: [exact("add", x, self.plan.step)])[0]

    def _is_visible(self, position: Lanes) -> Lanes:
        """Where the corners leave that open, each thread looks at the mask of its own scores."""
        corners = self._corners(position)
        may = corners.of_all(self.terms).may
        if not (vague := [term for term in self.terms if corners.truth(term).is_vague]):
            return may

        def look() -> Lanes:
            points = self._points(position, self.has_edge)
            found = zip(*(_flat([points.grid(term, None)]) for term in vague), strict=True)
            each = (functools.reduce(operator.and_, own) for own in found)
            return self.block.any(functools.reduce(operator.or_, each))

        return may & self._if(may & ~corners.of_all(vague).must, look, True)

    def _if(self, condition: Lanes, test: Callable[[], Lanes], otherwise: bool) -> Lanes:
        other = [self.emit.constant(otherwise, BOOL)]
        return control.choose(condition, other, lambda: [test()], lambda: other)[0]

    def _fetch(self, position: Lanes, stage: Lanes) -> None:
        with control.when(position < self.end):
            for tile in self.streamed.values():
                tile.fill(stage, position)
        tensor_cores.commit_copies(self.emit)

    def _step(self, position: Lanes, stage: Lanes, grids: list[Grid]) -> None:
        scores = [self._scores(number, stage) for number in range(len(self.plan.pairs))]
        weights = self._pointwise(position, scores)
        if self.attention.logits:
            (sums, statistics), factor = grids, self.plan.sums[0].weights
            powers = softmax.advance(statistics, sums, weights[0])
            if not (factor.kind == "constant" and factor.data == 1):
                factors = self._points(position, self.has_edge).grid(factor, 0)
                powers = [
                    list(map(operator.mul, *rows)) for rows in zip(powers, factors, strict=True)
                ]
            weights = [self._rounded(powers)]
        for matrix, own, sums in zip(self.plan.summed, weights, grids, strict=False):
            tile = self.streamed[matrix.identity]
            for inner in range(0, self.plan.step, SIDE):
                left, right = inner // PIECE, inner // PIECE + 1
                pairs = zip(own[::2], own[1::2], strict=True)
                lhs = [[top[left], low[left], top[right], low[right]] for top, low in pairs]
                for feature in range(0, matrix.padded, SIDE):
                    self._add(sums, feature, lhs, tile.rhs(stage, inner, feature, sums_rows=True))

    def _scores(self, number: int, stage: Lanes) -> Grid:
        plan, (first, second) = self.plan, self.plan.pairs[number]
        held, streamed = self.held[first.identity], self.streamed[second.identity]
        scores = self._zeros(plan.step)
        for inner in range(0, first.padded, SIDE):
            lhs = [held.lhs(self.warp_start, row, inner) for row in range(0, plan.warp_rows, SIDE)]
            for column in range(0, plan.step, SIDE):
                self._add(scores, column, lhs, streamed.rhs(stage, column, inner, sums_rows=False))
        return scores

    def _add(self, sums: Grid, column: int, lhs: Grid, rhs: Grid) -> None:
        """Add the products of these fragments to 16 columns of `sums`."""
        for (i, left), (j, right) in itertools.product(enumerate(lhs), enumerate(rhs)):
            top, low, first = sums[2 * i], sums[2 * i + 1], column // 4 + 2 * j
            at = slice(first, first + 2)
            found = tensor_cores.multiply(self.dtype, left, right, top[at] + low[at])
            top[at], low[at] = found[:2], found[2:]

    def _rounded(self, weights: Grid) -> Grid:
        pair = functools.partial(tensor_cores.rounded_pair, self.dtype)
        return [list(map(pair, row[::2], row[1::2])) for row in weights]

    def _pointwise(self, position: Lanes, scores: list[Grid]) -> list[Grid]:
        """The logits, or else the rounded weights. Most steps need neither mask nor edge."""
        shapes = scores[:1]
        if not self.attention.logits:
            pairs = [[self.emit.constant(0, I32)] * (self.plan.step // PIECE) for _ in self.rows]
            shapes = [pairs for _ in self.plan.sums]

        def compute(known: dict[Scalar, bool], at_edge: bool) -> list[Lanes]:
            points = self._points(position, at_edge)
            points.assume(known)
            points.give_scores(self.products, scores)
            self._store(points)
            if self.attention.logits:
                return _flat([points.grid(self.attention.logits, -math.inf)])
            return _flat([self._rounded(points.grid(root, 0)) for root in self._roots()])

        corners = self._corners(position)
        shown = [term for term in self.terms if corners.can_show(term)]
        if not (self.plan.uses_vectors and (shown or self.has_edge)):
            return _shaped_like(compute({}, self.has_edge), shapes)
        is_whole = corners.of_all(shown).must
        if self.has_edge:
            is_whole &= exact("add", position, self.plan.step) <= self.end
        known = {k: v for term in shown for k, v in corners.implied(term).items()}
        sides = lambda: compute(known, False), lambda: compute({}, self.has_edge)
        return _shaped_like(control.choose(is_whole, _flat(shapes), *sides), shapes)

    def _store(self, points: Points) -> None:
        for store in self.stores:
            points.compute(store.value)
            for scopes, row_exists in zip(points.scopes, self.exist, strict=True):
                for scope, exists in zip(scopes, points.exist, strict=True):
                    scope.memory.store(_only_if(scope, row_exists, exists), store)

    def _finish(self, grids: list[Grid]) -> None:
        if self.attention.logits:
            softmax.finish(grids[1], grids[0], self.attention.has_zeros)
            for number, result in enumerate(self.attention.statistics):
                self._write(result, [row[number : number + 1] for row in grids[1]])
        for each, sums in zip(self.plan.sums, grids, strict=False):
            self._write(each.result, sums)

    def _write(self, result: Nest | None, grid: Grid) -> None:
        if result is None:
            return
        matrix, (store,) = self.plan.matrix(result), result.stores
        width = 2 if self.plan.uses_vectors and matrix.depth % 2 == 0 else 1
        top = Scope(self.emit, matrix.nest, self.top.memory, self.top.indices)
        for row, exists, values in zip(self.rows, self.exist, grid, strict=True):
            line = top.at(**{matrix.rows.name: row.indices[self.plan.held.name]})
            for number in range(0, len(values), width):
                offset = number // 2 * PIECE + number % 2
                feature = exact("add", self.column, offset)
                is_inside = feature < matrix.depth if offset + PIECE - 2 >= matrix.depth else None
                at = _only_if(line.lanes(matrix.features.name, feature, width), exists, is_inside)
                value = cast(self.emit.pack(values[number : number + width]), store.buffer.dtype)
                at.memory.put(at, store.buffer, store.offset, value)


def _only_if(scope: Scope, *conditions: Lanes | None) -> Scope:
    for condition in conditions:
        scope = scope if condition is None else scope.only_if(condition)
    return scope


def _flat(grids: Sequence[Grid]) -> list[Lanes]:
    return [x for grid in grids for row in grid for x in row]


def _shaped_like(flat: Sequence[Lanes], grids: Sequence[Grid]) -> list[Grid]:
    values = iter(flat)
    return [[[next(values) for _ in row] for row in grid] for grid in grids]
