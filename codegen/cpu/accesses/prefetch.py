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


def streaming(nest: Nest, sweeps: list[Sweep], machine: Cpu, may_peel: bool) -> dict[Store, bool]:
    """The stores that bypass the caches, and whether each needs its sweep to be peeled."""
    if machine.is_arm or touched_bytes(nest) < machine.streaming_bytes:
        return {}
    found = {}
    for sweep in sweeps:
        for store in sweep.stores:
            if not can_stream(nest, store) or _bytes(nest, store.buffer) < machine.streamed_bytes:
                continue
            row_bytes = nest.estimate(nest.axes[-1].extent) * store.buffer.dtype.bytes
            if _is_aligned(nest, store, machine.vector_bits // 8):
                found[store] = False
            elif may_peel and can_peel(nest, sweep) and row_bytes >= machine.shortest_peeled:
                found[store] = True
    return found


def prefetches(
    nest: Nest, sweeps: list[Sweep], machine: Cpu, width: int, streamed: Collection[Buffer]
) -> dict[Sweep, list[Prefetch]]:
    accesses, last = prefetchable(nest), nest.axes[-1]
    by_columns = last.role == "parallel" and bool(nest.having("row"))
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
    """Where each lane sweeps a column: the same place in a later matrix, row or column."""
    length, extent = nest.estimate(nest.volume("row")), nest.estimate(nest.axes[-1].extent)
    outer = [axis for axis in nest.axes[:-1] if axis.role != "row"]
    step = sizes.slope(offset, outer[-1].name) if outer else None
    if step and 4 * length * extent <= machine.next_row_bytes:
        return step * -(-elements // max(length * extent, 1))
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


def _is_aligned(nest: Nest, store: Store, vector_bytes: int) -> bool:
    """Whether each row starts at a whole vector."""
    *outer, last = nest.axes
    steps = sizes.coefficients(store.offset, [axis.name for axis in nest.axes])
    steps[sizes.symbol(last.name)] = last.extent if outer else 0
    size = store.buffer.dtype.bytes
    return all(nest.estimate(step) * size % vector_bytes == 0 for step in steps.values())


def _ahead(nest: Nest, offset: Size, elements: int, by_rows: bool) -> Size:
    """How far from its own offset lies what an access will need about so many `elements` later."""
    line = nest.volume("row") if by_rows else nest.axes[-1].extent
    outer = [axis for axis in nest.axes[:-1] if not (by_rows and axis.role == "row")]
    step = sizes.slope(offset, outer[-1].name) if outer else None
    if not step or (not by_rows and nest.estimate(line) >= elements):
        return elements * (sizes.slope(offset, nest.axes[-1].name) or 1)
    return step * -(-elements // max(nest.estimate(line), 1))
