"""Plans how a nest treats operands that are too large for the caches.

The hardware's prefetcher stops at each page, and rests while a row is swept for the second time.
An ordinary store first reads the line that it is about to replace. One that bypasses the
caches must be aligned, so rows of an odd length are *peeled*: their whole vectors start where the
result's do.
"""

from dataclasses import dataclass, field

from ...dialects import sizes
from ...dialects.sizes import Size
from ..nests.loops import Buffer, Nest, Scalar, Store, walk
from ..nests.sweeps import Sweep

PREFETCHED_BYTES = 1 << 20  # an operand this large is taken to come from beyond the core
DISTANCE = 2048  # bytes ahead
SHORTEST_PEELED = 512  # bytes of a row; both its ends are ordinary stores
NEXT_ROW_BYTES = 1 << 16  # of all streams; a row this short is fetched during the one before
UNCACHED_BYTES = 24 << 20  # a kernel that touches more would push its own results out anyway


@dataclass
class Streams:
    """For each sweep, by its number, the offsets to prefetch at every step."""

    prefetches: dict[int, list[tuple[Buffer, Size]]] = field(default_factory=dict)
    uncached: set[Buffer] = field(default_factory=set)  # results that bypass the caches
    peeled: dict[int, Store] = field(default_factory=dict)  # the store that a sweep aligns to


def plan(nest: Nest, sweeps: list[Sweep], vector_bytes: int) -> Streams:
    streams, last = Streams(), nest.axes[-1]
    first: dict[Scalar, int] = {}
    for number, sweep in enumerate(sweeps):
        for scalar in walk(sweep.roots(nest), sweep.reloads):
            is_plain = scalar.op == "load" and not nest.lookups_in(scalar.exprs[0])
            is_contiguous = is_plain and sizes.slope(scalar.exprs[0], last.name) == 1
            if is_contiguous and is_prefetched(nest, scalar.data):
                first.setdefault(scalar, number)
    row_bytes = nest.estimate(nest.volume("row")) * sum(load.dtype.bytes for load in first)
    by_rows = len(sweeps) > 1 and last.role == "row" and row_bytes <= NEXT_ROW_BYTES
    for turn, (load, number) in enumerate(first.items()):
        if by_rows:  # the later sweeps, which load nothing, take turns first
            number = (turn + 1) % len(sweeps)
        offset = load.exprs[0] + _ahead(nest, load, by_rows)
        streams.prefetches.setdefault(number, []).append((load.data, offset))

    if touched_bytes(nest) >= UNCACHED_BYTES:
        for number, sweep in enumerate(sweeps):
            for store in filter(lambda store: _may_bypass(nest, store), sweep.stores):
                if _is_aligned(nest, store, vector_bytes):
                    streams.uncached.add(store.buffer)
                elif _may_peel(nest, sweep, store):
                    streams.uncached.add(store.buffer)
                    streams.peeled.setdefault(number, store)
    return streams


def is_prefetched(nest: Nest, buffer: Buffer) -> bool:
    return _bytes(nest, buffer) >= PREFETCHED_BYTES


def touched_bytes(nest: Nest) -> int:
    return sum(_bytes(nest, buffer) for buffer in nest.buffers)


def _bytes(nest: Nest, buffer: Buffer) -> int:
    return nest.estimate(buffer.span) * buffer.dtype.bytes


def _may_bypass(nest: Nest, store: Store) -> bool:
    is_fresh = store.combine == "set" and not store.buffer.is_in_place
    is_large = 8 * _bytes(nest, store.buffer) >= UNCACHED_BYTES
    is_contiguous = sizes.slope(store.offset, nest.axes[-1].name) == 1
    return is_fresh and is_large and is_contiguous and not nest.lookups_in(store.offset)


def _is_aligned(nest: Nest, store: Store, vector_bytes: int) -> bool:
    """Whether each row starts at a whole vector."""
    *outer, last = nest.axes
    steps = sizes.coefficients(store.offset, [axis.name for axis in nest.axes])
    steps[sizes.symbol(last.name)] = last.extent if outer else 0
    return not any(
        nest.estimate(n) * store.buffer.dtype.bytes % vector_bytes for n in steps.values()
    )


def _may_peel(nest: Nest, sweep: Sweep, store: Store) -> bool:
    """Whether the vectors may start anywhere in a row.

    That would change the bits of a fold. Kept values, tiles, packed masks and some scalars rely on
    vectors that start at multiples of their width.
    """
    last = nest.axes[-1]
    if sweep.keeps or sweep.folds or nest.packs_bits or nest.transposed():
        return False
    if last.role == "split" or (last.role == "parallel" and nest.having("row")):
        return False
    scalars = walk(sweep.roots(nest), sweep.reloads)
    counts_lanes = any(scalar.op in ("within", "bit", "random") for scalar in scalars)
    is_long = nest.estimate(last.extent) * store.buffer.dtype.bytes >= SHORTEST_PEELED
    return is_long and not counts_lanes


def _ahead(nest: Nest, load: Scalar, by_rows: bool) -> Size:
    """How far from its own offset lies what `load` will need a little later."""
    elements = DISTANCE // load.dtype.bytes
    line = nest.volume("row") if by_rows else nest.axes[-1].extent
    outer = [axis for axis in nest.axes[:-1] if not (by_rows and axis.role == "row")]
    step = sizes.slope(load.exprs[0], outer[-1].name) if outer else None
    if not step or (not by_rows and nest.estimate(line) >= elements):
        return elements
    return step * -(-elements // max(nest.estimate(line), 1))
