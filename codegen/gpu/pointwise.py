"""Nests without reductions: pointwise work, scatters, and transposes through shared tiles."""

from collections.abc import Sequence

from ...dialects import sizes
from ..emitter import control
from ..emitter.lanes import Lanes
from ..emitter.scope import Scope, exact, unflatten
from ..nests.loops import Axis, Scalar
from . import points
from .block import Block, Cells
from .memory import GpuMemory, fetch


def build_pointwise(scope: Scope, memory: GpuMemory, block: Block) -> None:
    nest, how = scope.nest, block.how
    roots = [scalar for store in nest.stores for scalar in nest.needs(store)]
    scope.hoist(roots)
    if transposed := nest.transposed():
        _store(memory, _through_tiles(scope, block, roots, *transposed), roots)
        return
    (*lines, last), axes, number = nest.axes, nest.axes, block.number
    if how.chunks is not None:
        *index, number = unflatten(scope, number, [*(axis.extent for axis in lines), how.chunks])
        scope, axes = scope.at(**{a.name: i for a, i in zip(lines, index, strict=True)}), [last]
        scope.hoist(roots)
    each = how.threads * how.unroll
    start = points.skewed(scope, how, exact("add", exact("mul", number, each), block.x))
    _store(memory, points.strided(scope, axes, how, start, how.threads, each), roots)
    if not lines and not nest.packs_bits and (left := last.extent % how.width) != 0:
        with control.when(start < scope.first(left)):
            position = exact("add", start, scope.first(last.extent - left))
            _store(memory, [scope.at(**{last.name: position})], roots)


def _store(memory: GpuMemory, places: Sequence[Scope], roots: list[Scalar]) -> None:
    """Everything is read before anything is written, since a result may replace an operand."""
    fetch(places, roots)
    for place in places:
        for store in place.nest.stores:
            memory.store(place, store)


def _through_tiles(
    scope: Scope, block: Block, roots: list[Scalar], across: Axis, loads: list[Scalar]
) -> list[Scope]:
    """The points of this thread, which know `loads` already.

    A tile is read along `across` and used along the last axis. Its lines have one cell more than
    they need, which puts the cells of a column in different banks.
    """
    nest, how, emit, last = scope.nest, block.how, scope.emit, scope.nest.axes[-1]
    sides, pitch = (across, last), how.tile + 1
    counts = [sizes.ceildiv(a.extent, how.tile) if a in sides else a.extent for a in nest.axes]
    place = dict(zip(nest.axes, unflatten(scope, block.number, counts), strict=True))
    corner = {axis: exact("mul", place.pop(axis), how.tile) for axis in sides}
    scope = scope.at(**{axis.name: index for axis, index in place.items()})
    column = exact("mul", block.x, how.width)
    lines = [exact("add", block.y, k * how.y) for k in range(how.unroll)]

    def at(slow: Axis, fast: Axis, line: Lanes) -> Scope:
        index = {slow: exact("add", corner[slow], line), fast: exact("add", corner[fast], column)}
        inner = scope.at(**{slow.name: index[slow]}).lanes(fast.name, index[fast], how.width)
        for axis in sides:
            if sizes.exact_div(axis.extent, how.tile) is None:
                inner = inner.only_if(index[axis] < scope.first(axis.extent))
        return inner

    readers = [at(last, across, line) for line in lines]
    users = [at(across, last, line) for line in lines]
    fetch(readers, loads)
    fetch(users, roots, skip=loads)
    tiles: dict[Scalar, Cells] = {s: block.allocate(s.dtype, how.tile * pitch) for s in loads}
    for load, tile in tiles.items():
        for reader, line in zip(readers, lines, strict=True):
            for lane in range(how.width):
                tile.write(line * pitch + column + lane, emit.extract(reader.value(load), lane))
    block.barrier()
    for load, tile in tiles.items():
        for user, line in zip(users, lines, strict=True):
            cells = [tile.read((column + lane) * pitch + line) for lane in range(how.width)]
            user.values[load] = emit.pack(cells)
    return users
