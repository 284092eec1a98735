"""Chooses prefetches and streaming stores, for operands that are too large for the caches.

The hardware's prefetcher stops at each page, and rests while a row is swept for the second time.
"""

from ...dialects import sizes
from ...dialects.machines import Cpu
from ...dialects.sizes import Size
from ..nests.nest import Buffer, Nest, Scalar, Store, walk
from ..nests.sweeps import Sweep
from .schedule import Prefetch, can_peel, can_prefetch, can_stream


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


def prefetches(nest: Nest, sweeps: list[Sweep], machine: Cpu) -> dict[Sweep, list[Prefetch]]:
    first: dict[Scalar, Sweep] = {}
    for sweep in sweeps:
        for scalar in walk(sweep.roots(nest), sweep.reloads):
            if can_prefetch(nest, scalar) and is_large(nest, scalar.data, machine):
                first.setdefault(scalar, sweep)
    row_bytes = nest.estimate(nest.volume("row")) * sum(load.dtype.bytes for load in first)
    by_rows = len(sweeps) > 1 and nest.axes[-1].role == "row"
    by_rows = by_rows and row_bytes <= machine.next_row_bytes
    found: dict[Sweep, list[Prefetch]] = {}
    for turn, (load, sweep) in enumerate(first.items()):
        if by_rows:  # the later sweeps, which load nothing, take turns first
            sweep = sweeps[(turn + 1) % len(sweeps)]
        ahead = _ahead(nest, load, machine.prefetch_distance // load.dtype.bytes, by_rows)
        found.setdefault(sweep, []).append(Prefetch(load=load.name, ahead=ahead))
    return found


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


def _ahead(nest: Nest, load: Scalar, elements: int, by_rows: bool) -> Size:
    """How far from its own offset lies what `load` will need about so many `elements` later."""
    line = nest.volume("row") if by_rows else nest.axes[-1].extent
    outer = [axis for axis in nest.axes[:-1] if not (by_rows and axis.role == "row")]
    step = sizes.slope(load.exprs[0], outer[-1].name) if outer else None
    if not step or (not by_rows and nest.estimate(line) >= elements):
        return elements
    return step * -(-elements // max(nest.estimate(line), 1))
