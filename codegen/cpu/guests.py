"""Partial reductions that adapt to the loops of any nest, as its *guests*.

The gradient of a gain along one axis and that of a bias along another reduce different axes, so no
loops suit both. But their results are small. So each part has a *slab*, a whole copy of the result,
and every element is added to its cell in the slab of the item that it belongs to.

The items are cut into *tasks*, each of which has slabs of its own and runs on one thread.
"""

from collections.abc import Callable

from ...dialects import sizes
from ...dialects.sizes import Size
from ..emitter import control
from ..emitter.lanes import Lanes
from ..emitter.pointers import Pointer
from ..emitter.reductions import REDUCERS
from ..emitter.scope import Scope
from ..nests.nest import PART, Buffer, Reduction
from .vector_loops import share_of, tail_mask

_MOST_TASKS = 256  # more would leave few items to each

_Item = Callable[[Scope, Lanes], None]


class Guests:
    def __init__(self, scope: Scope, pointers: dict[Buffer, Pointer], width: int) -> None:
        self.emit, self.parts, self.pointers = scope.emit, scope.nest.guests, pointers
        self.width = max(width, 2)
        self.slabs: dict[Buffer, Lanes] = {}  # those of the item that is being built

    def run(self, scope: Scope, items: Size, team: tuple[Lanes, Lanes], item: _Item) -> None:
        """Run a thread's share of the tasks. The items of each take turns at its slabs."""
        emit, index = self.emit, scope.nest.index
        tasks: Size = _MOST_TASKS
        for parts in self.parts.values():
            tasks = sizes.minimum(tasks, parts)

        def task(number: Lanes, _: list[Lanes]) -> None:
            count = scope.first(tasks)
            slabs = {r: share_of(scope, parts, number, count) for r, parts in self.parts.items()}
            for reduction, span in slabs.items():
                self._clear(scope, reduction, *span)

            def step(position: Lanes, _: list[Lanes]) -> None:
                for reduction, (first, stop) in slabs.items():
                    self.slabs[reduction.partials[0][0]] = first + emit.urem(position, stop - first)
                item(scope, position)

            control.loop(emit, index, (*share_of(scope, items, number, count), 1), step)

        control.loop(emit, index, (*share_of(scope, tasks, *team), 1), task)

    def _clear(self, scope: Scope, reduction: Reduction, first: Lanes, stop: Lanes) -> None:
        ((buffer, offset),) = reduction.partials
        cells = scope.first(sizes.slope(offset, PART) or 0)
        (neutral,) = REDUCERS[reduction.kind].start(self.emit, buffer.dtype, self.width)
        end = stop * cells

        def vector(place: Lanes, _: list[Lanes]) -> None:
            self.pointers[buffer].at(place).write(neutral, tail_mask(place, end, self.width))

        control.loop(self.emit, scope.nest.index, (first * cells, end, self.width), vector)

    def in_slab(self, scope: Scope, buffer: Buffer) -> Scope:
        return scope.at(**{PART: self.slabs[buffer]}) if buffer in self.slabs else scope

    def add(self, scope: Scope, reduction: Reduction, x: Lanes) -> None:
        """Take in an element in each lane, or what several of them have been reduced to."""
        ((buffer, offset),) = reduction.partials
        scope, reducer = self.in_slab(scope, buffer), REDUCERS[reduction.kind]
        if scope.stride(offset) == 0:
            x = self.emit.splat(x, max(x.width, scope.width))
            if scope.mask is not None:
                x = self.emit.select(scope.mask, x, reducer.identity(x.dtype))
            (x,) = reducer.across_lanes([x])
            scope.lane, scope.width, scope.mask = None, 1, None
        (total,) = reducer.merge([scope.memory.load(scope, buffer, offset, None)], [x])
        scope.memory.put(scope, buffer, offset, total)
