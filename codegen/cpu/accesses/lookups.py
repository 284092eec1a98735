"""Prefetches the rows that an index tensor picks, which the hardware cannot foresee."""

from dataclasses import replace

from ....dialects import sizes
from ....dialects.dtypes import I64
from ....dialects.machines.cpus import LINE_BYTES
from ....dialects.sizes import Size
from ...emitter import casts
from ...emitter.lanes import Lanes
from ...emitter.scope import Scope
from ...nests.nest import Buffer, Nest, Scalar, walk
from .memory import CpuMemory

_MOST_PREFETCHED = 256  # elements of a row, after which the hardware follows


def picked_rows(nest: Nest) -> list[tuple[Buffer, Size]]:
    """The accesses that run along the last axis, from a place that an outer step looks up."""
    if len(nest.axes) < 2 or (nest.having("row") and nest.having("row") != nest.axes[-1:]):
        return []
    *_, outer, last = nest.axes

    def is_plain(lookup: Scalar) -> bool:
        """It can be computed ahead of its time, and without a report of errors."""
        needed = list(walk(lookup.needs))
        is_safe = all(s.kind != "checked" and s.cost < 16 and not s.stage for s in needed)
        return is_safe and outer.name in lookup.axes and last.name not in lookup.axes

    loads = ((s.data, s.exprs[0]) for s in nest.scalars() if s.kind == "load")
    return [
        (buffer, offset)
        for buffer, offset in (*loads, *((store.buffer, store.offset) for store in nest.stores))
        if sizes.slope(offset, last.name) == 1 and (found := nest.lookups_in(offset))
        if all(map(is_plain, found))
    ]


def prefetch(scope: Scope, memory: CpuMemory, first: Lanes, steps: int) -> None:
    """Ask for the rows, from element `first` on, that are picked so many `steps` later."""
    nest, emit = scope.nest, scope.emit
    *_, outer, last = nest.axes
    later = emit.imin(scope.indices[outer.name] + steps, scope.first(outer.extent - 1))
    ahead = replace(scope.at(**{outer.name: later, last.name: first}), values={})
    count = min(max(nest.estimate(last.extent), 1), _MOST_PREFETCHED)
    rows = picked_rows(nest)
    for lookup in nest.lookups_in(*(offset for _, offset in rows)):
        ahead.values[lookup] = casts.cast(ahead.value(lookup.args[0]), I64)
    for buffer, offset in rows:
        start = memory.pointers[buffer].at(ahead.first(offset, I64))
        each = LINE_BYTES // buffer.dtype.bytes
        for element in dict.fromkeys([*range(0, count, each), count - 1]):
            start.at(element).prefetch(memory.machine.prefetch_level)
