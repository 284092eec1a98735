"""Chooses how many threads share a piece of a nest, and how much each one holds at a time.

A LayerNorm over 4096x768 f32 has rows of 192 vectors of 4. So 64 threads take a row, each with 3
vectors in its registers, and a block of 256 threads takes 4 rows.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...dialects import machines, sizes
from ...dialects.sizes import Size
from ...dialects.target import Target
from ..emitter.scope import is_alike_in_lanes
from ..nests import sweeps
from ..nests.loops import PART, Axis, Buffer, Nest, Scalar, walk
from .warps import WARP

VECTOR_BYTES = 16
SECTOR_BYTES = 32
THREADS = 256  # in a block, unless its nest is alone and wants another number
ROW_THREADS = 512  # the most that hold one row in registers; more would leave each too few
RESIDENT = 32  # the most elements of a row that one thread holds
PREFERRED = 16  # and what it holds if there is a choice; half of that in a busy kernel
STREAMED_ELEMENTS = 8  # that a pointwise thread loads before it needs the first
LOOP_ELEMENTS = 16  # likewise in each trip of a loop over a long row
LARGE_TILE_BYTES = 8  # for each element of all the tiles, up to which they are 64 on a side
EXCHANGE_BYTES = 4096  # of shared memory, set aside for merging the results of warps


@dataclass
class Assumptions:
    """What a kernel takes for granted, for its launch to check."""

    is_allowed: bool
    zeros: dict[Size, None] = field(default_factory=dict)
    aligned: set[Buffer] = field(default_factory=set)
    much_shared_memory: bool = False

    def assume_zero(self, expr: Size) -> None:
        if expr != 0:
            self.zeros[expr] = None

    def operands(self, nest: Nest, positions: Sequence[int]) -> list[int]:
        return [i for b, i in zip(nest.buffers, positions, strict=True) if b in self.aligned]


def remainders(nest: Nest, offset: Size, width: int) -> list[Size] | None:
    """The sizes that must be 0 for every vector at `offset` to be aligned; None if one is not."""
    indices = {PART, *nest.lookups, *(axis.name for axis in nest.axes)}
    found = [
        sizes.mod(step, width)
        for part, step in sizes.coefficients(offset, indices).items()
        if step != 1 or sizes.as_symbol(part) not in _lanes(nest)
    ]
    return None if any(map(nest.estimate, found)) else found


def _lanes(nest: Nest) -> list[str]:
    transposed = nest.transposed()
    return [nest.axes[-1].name, *([transposed[0].name] if transposed else [])]


class Skew(NamedTuple):
    """Threads start a little before their row, so that a warp's accesses begin at a sector."""

    start: Size  # the offset of the row in the main operand
    period: int  # vectors in a sector


@dataclass(frozen=True)
class Mapping:
    """A block is `y` rows of `x` threads, and `x` runs along the nest's last axis."""

    blocks: Size
    x: int
    y: int
    width: int  # elements in a vector
    unroll: int  # vectors that a thread has at once
    is_resident: bool = False  # they are all that it has of a row, so they stay in registers
    kept: int = 0  # otherwise, how many rows of values may wait in shared memory
    tile: int = 0  # the side of a transposed tile
    chunks: Size | None = None  # how many blocks share each line of a pointwise nest
    skew: Skew | None = None

    @property
    def threads(self) -> int:
        return self.x * self.y


def choose(nest: Nest, target: Target, assumed: Assumptions, threads: int | None) -> Mapping:
    """`threads` is the size of the block, if other nests share the kernel."""
    width = _width(nest, assumed)
    if not nest.folds:
        return _tiled(nest, width) if nest.transposed() else _flat(nest, target, width)
    if nest.axes[-1].role == "parallel":
        return _down_columns(nest, target, assumed, width)
    return _along_rows(nest, target, assumed, width, threads)


def reduced_axes(nest: Nest) -> list[Axis]:
    return nest.having("row") or nest.having("split")


def counts(nest: Nest, axes: Iterable[Axis], width: int) -> list[Size]:
    """The extents of `axes`, with the nest's last one counted in whole vectors."""
    return [axis.extent // width if axis is nest.axes[-1] else axis.extent for axis in axes]


def _streams(nest: Nest) -> list[tuple[Buffer, Size, Scalar | None]]:
    """The accesses that move along the last axis of the larger operands, each with its guard."""
    found = [(s.data, s.exprs[0], s.guard) for s in nest.scalars() if s.op == "load"]
    stores = (store for store in nest.stores if not store.per_row and store.combine != "bit")
    found += [(store.buffer, store.offset, None) for store in stores]
    last = nest.axes[-1].name
    moving = [a for a in found if last in sizes.symbols(a[1]) or _is_looked_up(nest, a[1], last)]
    longest = max((nest.estimate(access[0].span) for access in moving), default=0)
    enough = min(longest, nest.estimate(nest.volume())) // 4
    return [access for access in moving if nest.estimate(access[0].span) >= enough]


def _is_looked_up(nest: Nest, offset: Size, axis: str) -> bool:
    return any(axis in lookup.axes for lookup in nest.lookups_in(offset))


def _width(nest: Nest, assumed: Assumptions) -> int:
    """Vectors pay only if every stream can use them: they spread a warp's other accesses out."""
    streams, last, transposed = _streams(nest), nest.axes[-1], nest.transposed()
    is_scattered = any(
        (store.combine == "add" and nest.having("split"))
        or _is_looked_up(nest, store.offset, last.name)
        for store in nest.stores
    )
    if not assumed.is_allowed or is_scattered:
        return 1
    tiled = {(load.data, load.exprs[0]) for load in transposed[1]} if transposed else set()
    for buffer, offset, _ in streams:
        is_contiguous = sizes.slope(offset, last.name) == 1 or (buffer, offset) in tiled
        if not is_contiguous or _is_looked_up(nest, offset, last.name):
            return 1
    guards = walk(guard for _, _, guard in streams if guard)
    bounds = [s for s in guards if s.op == "within" and last.name in s.axes]
    has_tail = len(nest.axes) == 1 and not nest.folds and not nest.packs_bits
    whole = [] if has_tail else [last, *([transposed[0]] if transposed else [])]
    width = min(VECTOR_BYTES // max((a[0].dtype.bytes for a in streams), default=4), 8)
    while width > 1:
        needed = [remainders(nest, offset, width) for _, offset, _ in streams]
        needed += [remainders(nest, axis.extent, width) for axis in whole]
        if None not in needed and all(is_alike_in_lanes(s, last.name, width) for s in bounds):
            for remainder in (n for found in needed for n in found or ()):
                assumed.assume_zero(remainder)
            return width
        width //= 2
    return 1


def _power_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _filling(target: Target) -> int:
    """Threads that keep the whole device busy."""
    return 1024 * machines.GPUS[target.arch].multiprocessors


def _skew(nest: Nest, width: int) -> Skew | None:
    last, streams = nest.axes[-1], _streams(nest)
    if not streams or nest.packs_bits:
        return None
    buffer, offset, _ = max(streams, key=lambda access: nest.estimate(access[0].span))
    elements = SECTOR_BYTES // buffer.dtype.bytes
    is_plain = sizes.slope(offset, last.name) == 1 and not nest.lookups_in(offset)
    if not is_plain or remainders(nest, offset, elements) is not None:
        return None
    return Skew(offset - sizes.symbol(last.name), elements // width)


def _flat(nest: Nest, target: Target, width: int) -> Mapping:
    *lines, length = counts(nest, nest.axes, width)
    vectors = sizes.product(lines) * length
    unroll = max(STREAMED_ELEMENTS // width // len(nest.stores), 1)
    while unroll > 1 and nest.estimate(vectors) < 2 * unroll * _filling(target):
        unroll //= 2
    each = THREADS * unroll
    is_even = sizes.exact_div(length, each) is not None
    if lines and (is_even or nest.estimate(length) >= 8 * each):  # a block stays on one line
        skew = _skew(nest, width)
        chunks = sizes.ceildiv(length + (skew.period - 1 if skew else 0), each)
        blocks = sizes.product(lines) * chunks
        return Mapping(blocks, THREADS, 1, width, unroll, chunks=chunks, skew=skew)
    blocks = sizes.ceildiv(vectors, each)
    if not lines and width > 1:  # there may be nothing but the tail
        blocks = sizes.maximum(blocks, 1)
    return Mapping(blocks, THREADS, 1, width, unroll)


def _tiled(nest: Nest, width: int) -> Mapping:
    transposed = nest.transposed()
    assert transposed is not None
    across, loads = transposed
    sides = (across, nest.axes[-1])
    held = sum(load.dtype.computed_in.bytes for load in loads)
    is_large = all(nest.estimate(axis.extent) > 32 for axis in sides) and width > 1
    tile = 64 if (is_large and held <= LARGE_TILE_BYTES) or width == 8 else 32
    tiles = (sizes.ceildiv(a.extent, tile) if a in sides else a.extent for a in nest.axes)
    x = tile // width
    y = THREADS // x
    return Mapping(sizes.product(tiles), x, y, width, tile // y, tile=tile)


def _stages(nest: Nest) -> int:
    return len(sweeps.plan_sweeps(nest, 1, 0))


def _items(nest: Nest, width: int) -> Size:
    return nest.parts * sizes.product(counts(nest, nest.having("parallel"), width))


def _holds_all(nest: Nest, assumed: Assumptions, length: Size, capacity: int) -> bool:
    """Whether `capacity` positions cover a row. A dynamic one is taken to stay short enough."""
    if nest.estimate(length) > capacity or not nest.having("row"):
        return False
    if isinstance(length, int):
        return True
    if not assumed.is_allowed or _stages(nest) == 1:
        return False
    assumed.assume_zero(length // (capacity + 1))
    return True


def _along_rows(
    nest: Nest, target: Target, assumed: Assumptions, width: int, threads: int | None
) -> Mapping:
    is_inner_outer = bool(nest.having("row") and nest.having("split"))
    length = sizes.product(counts(nest, reduced_axes(nest), width))
    share = max(nest.estimate(length // (1 if nest.having("row") else nest.parts)), 1)
    if not isinstance(length, int):
        share = _power_above(share + share // 2)  # room to grow
    items = _items(nest, width)
    rows = nest.estimate(
        nest.volume("parallel") * nest.volume("split") if is_inner_outer else items
    )
    load = len(_streams(nest)) + sum(len(fold.partials) for fold in nest.folds) * is_inner_outer
    most = max((RESIDENT if load <= 3 else RESIDENT // 2) // width // (1 + (width == 1)), 1)
    preferred = max(min((PREFERRED if load <= 3 else PREFERRED // 2) // width, most), 1)

    x = min(_power_above(share), WARP if share * width > 64 else 8)
    while x < min(threads or ROW_THREADS, share) and (
        share > x * (preferred + preferred // 2) or 2 * rows * x <= _filling(target) // 2
    ):
        x *= 2
    unroll = -(-share // x)
    skew = _skew(nest, width) if len(reduced_axes(nest)) == 1 and not is_inner_outer else None
    if unroll <= most and _holds_all(nest, assumed, length, x * unroll):
        y = (threads or max(ROW_THREADS if is_inner_outer else THREADS, x)) // x
        blocks = items if is_inner_outer else sizes.ceildiv(items, y)
        has_room = skew and sizes.is_nonnegative(x * unroll - length - skew.period + 1)
        return Mapping(blocks, x, y, width, unroll, True, skew=skew if has_room else None)

    unroll = min(unroll, max(min(LOOP_ELEMENTS // width, 8) // (1 + (load > 3)), 1))
    if is_inner_outer:  # the columns accumulate in memory, so a part cannot be shared out
        return Mapping(items, threads or max(x, THREADS), 1, width, unroll)
    y, kept = (threads or max(THREADS, x)) // x, 0
    if y == 1 and assumed.is_allowed and _stages(nest) > 1:
        room = machines.GPUS[target.arch].shared_bytes - EXCHANGE_BYTES
        held = max(s.dtype.computed_in.bytes for s in nest.scalars() if s.dtype.is_float or s.axes)
        row_bytes = max(nest.estimate(length), 1) * width * held
        kept = min(room // row_bytes, 2)
        assumed.much_shared_memory |= kept > 0
        if kept and 2 * row_bytes > room and not threads:  # one block must fill its processor
            x = 1024
    return Mapping(
        sizes.ceildiv(items, y), x, y, width, unroll, kept=kept, skew=None if kept else skew
    )


def _down_columns(nest: Nest, target: Target, assumed: Assumptions, width: int) -> Mapping:
    length = sizes.product(axis.extent for axis in reduced_axes(nest))
    share = max(nest.estimate(length // (1 if nest.having("row") else nest.parts)), 1)
    items, has_stages = _items(nest, width), _stages(nest) > 1
    columns = max(nest.estimate(items), 1)
    narrowest = min(_power_above(columns), 8 if width > 1 else WARP)
    most = max(min(LOOP_ELEMENTS // width, 8), 1)
    y = 1
    while 2 * y <= min(THREADS // narrowest, share) and (
        (columns * y < _filling(target) and 4 * y <= share) or (has_stages and share > y * most)
    ):
        y *= 2
    x, unroll = THREADS // y, -(-share // y)
    is_resident = unroll <= most and _holds_all(nest, assumed, length, y * unroll)
    busy = 1 + (len(_streams(nest)) > 3)
    unroll = unroll if is_resident else min(unroll, max(most // busy, 1))
    return Mapping(sizes.ceildiv(items, x), x, y, width, unroll, is_resident)
