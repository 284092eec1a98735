"""Chooses prefetches and streaming stores, for operands that are too large for the caches.

The hardware's prefetcher stops at each page, and rests while a row is swept for the second time.
"""

from collections.abc import Collection

from ....dialects import sizes
from ....dialects.machines import Cpu
from ....dialects.machines.cpus import LINE_BYTES
from ....dialects.sizes import Size
from ...nests.nest import Buffer, Nest, Store, walk
from ...nests.sweeps import Sweep
from ..schedule import Prefetch, can_peel, can_stream, prefetchable


def streaming(
    nest: Nest, sweeps: list[Sweep], machine: Cpu, width: int, may_peel: bool
) -> dict[Store, bool]:
    """The stores that bypass the caches, and whether each needs its sweep to be peeled."""
    if machine.is_arm or touched_bytes(nest) < machine.streaming_bytes:
        return {}
    found = {}
    for sweep in sweeps:
        for store in sweep.stores:
            if not can_stream(nest, store) or _bytes(nest, store.buffer) < machine.streamed_bytes:
                continue
            row_bytes = nest.estimate(nest.axes[-1].extent) * store.buffer.dtype.bytes
            if _fills_lines(nest, store, machine, width):
                found[store] = False
            elif may_peel and can_peel(nest, sweep) and row_bytes >= machine.shortest_peeled:
                found[store] = True
    return found


def prefetches(
    nest: Nest,
    sweeps: list[Sweep],
    machine: Cpu,
    width: int,
    streamed: Collection[Buffer],
    is_in_order: bool,
) -> dict[Sweep, list[Prefetch]]:
    """A nest that `is_in_order` runs along its last axis first, though it may have a row."""
    accesses, last = prefetchable(nest), nest.axes[-1]
    by_columns = last.role == "parallel" and bool(nest.having("row")) and not is_in_order
    first: dict[str, Sweep] = {}
    for sweep in sweeps:
        names = [scalar.name for scalar in walk(sweep.roots(nest), sweep.reloads)]
        if len(nest.axes) > 1:  # the hardware follows only a few plain streams
            names += (store.name for store in sweep.stores if store.buffer not in streamed)
        for name in filter(accesses.__contains__, names):
            is_new = not any(_share_lines(*accesses[name], *accesses[other]) for other in first)
            if is_new and is_large(nest, accesses[name][0], machine):
                first[name] = sweep
    row_bytes = nest.estimate(nest.volume("row")) * sum(accesses[x][0].dtype.bytes for x in first)
    by_rows = len(sweeps) > 1 and last.role == "row" and row_bytes <= machine.next_row_bytes
    found: dict[Sweep, list[Prefetch]] = {}
    for turn, (name, sweep) in enumerate(first.items()):
        buffer, offset = accesses[name]
        if by_rows or by_columns:  # the later sweeps, which load nothing, take turns first
            sweep = sweeps[(turn + 1) % len(sweeps)]
        elements = machine.prefetch_distance // buffer.dtype.bytes
        ahead = _ahead(nest, offset, elements, by_rows)
        if by_columns:
            ahead = _ahead_of_columns(nest, offset, elements, width, machine)
        found.setdefault(sweep, []).append(Prefetch(load=name, ahead=ahead))
    return found


def _ahead_of_columns(nest: Nest, offset: Size, elements: int, width: int, machine: Cpu) -> Size:
    """Where each lane sweeps a column: the same place in a later matrix, row or column.

    Memory gives a dense matrix faster from its start to its end. So step k asks for its vector k.
    """
    length, extent = nest.estimate(nest.volume("row")), nest.estimate(nest.axes[-1].extent)
    outer = [axis for axis in nest.axes[:-1] if axis.role != "row"]
    step = sizes.slope(offset, outer[-1].name) if outer else None
    (row, *others), last = nest.having("row"), nest.axes[-1]
    slopes = sizes.slope(offset, row.name), sizes.slope(offset, last.name)
    is_dense = not others and slopes == (last.extent, 1)
    if step and is_dense and 4 * length * extent <= machine.cached_matrix_bytes:
        i, j = sizes.symbol(row.name), sizes.symbol(last.name)
        reordered = j * row.extent + i * width - (i * last.extent + j)
        return step * -(-elements // max(length * extent, 1)) + reordered
    if step and 4 * length * extent <= machine.next_row_bytes:
        is_apart = nest.estimate(slopes[0] or 0) > nest.estimate(step)  # each row is a stream
        return step * -(-elements // max(extent if is_apart else length * extent, 1))
    if 4 * length * width > machine.next_row_bytes:  # later columns would not stay in the cache
        return (sizes.slope(offset, nest.having("row")[-1].name) or 0) * (2 * elements // width)
    return max(-(-elements // max(length * width, 1)), 2) * width


def _share_lines(buffer: Buffer, offset: Size, other: Buffer, other_offset: Size) -> bool:
    gap = offset - other_offset
    return buffer is other and isinstance(gap, int) and abs(gap) * buffer.dtype.bytes < LINE_BYTES


def is_large(nest: Nest, buffer: Buffer, machine: Cpu) -> bool:
    return _bytes(nest, buffer) >= machine.prefetched_bytes


def touched_bytes(nest: Nest) -> int:
    return sum(_bytes(nest, buffer) for buffer in nest.buffers)


def _bytes(nest: Nest, buffer: Buffer) -> int:
    return nest.estimate(buffer.span) * buffer.dtype.bytes


def _fills_lines(nest: Nest, store: Store, machine: Cpu, width: int) -> bool:
    """A line is many times slower if streaming stores share it with a tail's, or leave it open."""
    last, size = nest.axes[-1], store.buffer.dtype.bytes
    extent = nest.estimate(last.extent)
    if last.role == "parallel" and nest.having("row"):
        return width * size >= LINE_BYTES and _is_aligned(nest, store, LINE_BYTES)
    has_tail = extent % width != 0 and extent < machine.block_elements and not nest.factors
    return _is_aligned(nest, store, LINE_BYTES if has_tail else machine.vector_bits // 8)


def _is_aligned(nest: Nest, store: Store, alignment: int) -> bool:
    """Whether each row starts at a multiple of so many bytes."""
    *outer, last = nest.axes
    steps = sizes.coefficients(store.offset, [axis.name for axis in nest.axes])
    steps[sizes.symbol(last.name)] = last.extent if outer else 0
    size = store.buffer.dtype.bytes
    return all(nest.estimate(step) * size % alignment == 0 for step in steps.values())


def _ahead(nest: Nest, offset: Size, elements: int, by_rows: bool) -> Size:
    """How far from its own offset lies what an access will need about so many `elements` later."""
    line = nest.volume("row") if by_rows else nest.axes[-1].extent
    outer = [axis for axis in nest.axes[:-1] if not (by_rows and axis.role == "row")]
    step = sizes.slope(offset, outer[-1].name) if outer else None
    if not step or (not by_rows and nest.estimate(line) >= elements):
        return elements * (sizes.slope(offset, nest.axes[-1].name) or 1)
    return step * -(-elements // max(nest.estimate(line), 1))
