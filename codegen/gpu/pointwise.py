"""Nests without reductions: pointwise work, scatters, and transposes through shared tiles."""

from collections.abc import Sequence

from ...dialects import sizes
from ..emitter import control
from ..emitter.lanes import Lanes
from ..emitter.scope import Scope, exact, unflatten
from ..nests.nest import Axis, Scalar
from .block import Block
from .memory import fetch
from .schedule import Flat, Tiled


def _hoisted_roots(scope: Scope) -> list[Scalar]:
    roots = [scalar for store in scope.nest.stores for scalar in scope.nest.needs(store)]
    scope.hoist(roots)
    return roots


def build_flat(scope: Scope, block: Block, schedule: Flat) -> None:
    nest, mapping, roots = scope.nest, block.mapping, _hoisted_roots(scope)
    (*lines, last), axes, number = nest.axes, nest.axes, block.number
    if schedule.by_lines:
        counts = [*(axis.extent for axis in lines), schedule.blocks_per_line(nest)]
        *index, number = unflatten(scope, number, counts)
        scope, axes = scope.at(**{a.name: i for a, i in zip(lines, index, strict=True)}), [last]
        scope.hoist(roots)
    each = mapping.threads * mapping.unroll
    start = block.skewed(scope, exact("add", exact("mul", number, each), block.x))
    _store(block.points(scope, axes, start, mapping.threads), roots)
    if not lines and not nest.packs_bits and (left := last.extent % mapping.width) != 0:
        with control.when(start < scope.first(left)):
            position = exact("add", start, scope.first(last.extent - left))
            _store([scope.at(**{last.name: position})], roots)


def _store(places: Sequence[Scope], roots: list[Scalar]) -> None:
    """Everything is read before anything is written, since a result may replace an operand."""
    fetch(places, roots)
    for place in places:
        for store in place.nest.stores:
            place.memory.store(place, store)


def build_tiled(scope: Scope, block: Block, schedule: Tiled) -> None:
    """The tiled loads go through shared memory, and the rest is as in a flat nest.

    A tile is read along `across` and used along the last axis. Its lines have one cell more than
    they need, which puts the cells of a column in different banks.
    """
    nest, mapping, emit, last = scope.nest, block.mapping, scope.emit, scope.nest.axes[-1]
    roots, (across, loads) = _hoisted_roots(scope), schedule.tiling(nest)
    sides, pitch = (across, last), schedule.tile + 1
    counts = schedule.tile_counts(nest)
    place = dict(zip(nest.axes, unflatten(scope, block.number, counts), strict=True))
    corner = {axis: exact("mul", place.pop(axis), schedule.tile) for axis in sides}
    scope = scope.at(**{axis.name: index for axis, index in place.items()})
    column = exact("mul", block.x, mapping.width)
    lines = [exact("add", block.y, k * mapping.y) for k in range(mapping.unroll)]

    def at(slow: Axis, fast: Axis, line: Lanes) -> Scope:
        index = {slow: exact("add", corner[slow], line), fast: exact("add", corner[fast], column)}
        inner = scope.at(**{slow.name: index[slow]}).lanes(fast.name, index[fast], mapping.width)
        for axis in sides:
            if sizes.exact_div(axis.extent, schedule.tile) is None:
                inner = inner.only_if(index[axis] < scope.first(axis.extent))
        return inner

    readers = [at(last, across, line) for line in lines]
    users = [at(across, last, line) for line in lines]
    fetch(readers, loads)
    fetch(users, roots, skip=loads)
    tiles = {s: block.allocate(s.dtype, schedule.tile * pitch) for s in loads}
    for load, tile in tiles.items():
        for reader, line in zip(readers, lines, strict=True):
            for lane in range(mapping.width):
                tile.write(line * pitch + column + lane, emit.extract(reader.value(load), lane))
    block.barrier()
    for load, tile in tiles.items():
        for user, line in zip(users, lines, strict=True):
            cells = [tile.read((column + lane) * pitch + line) for lane in range(mapping.width)]
            user.values[load] = emit.pack(cells)
    _store(users, roots)
