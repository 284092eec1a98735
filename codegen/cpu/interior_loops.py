"""Runs each row of a pointwise nest as its interior, in whole vectors, and then its two ends."""

from dataclasses import replace

from ...dialects import sizes
from ..emitter import control
from ..emitter.lanes import Lanes
from ..emitter.scope import Scope, below, exact
from ..nests import interior
from .accesses.memory import CpuMemory
from .loops import NestLoops
from .schedule import Vectorised
from .vector_loops import Span, axis_mask


class InteriorLoops(NestLoops):
    def __init__(self, scope: Scope, memory: CpuMemory, schedule: Vectorised) -> None:
        super().__init__(scope, memory, schedule)
        self.narrow = min(self.width, max(memory.machine.lanes, 8))
        *outer, (low, high) = schedule.margin_pairs
        self.head = -(-low // self.narrow) * self.narrow
        self.margins = [*outer, (self.head, high)]
        inner = interior.of(self.nest, self.margins)
        if low or high:  # the ends take what is left of a vector
            vectors = sizes.maximum(inner.axes[-1].extent, 0) // self.width
            last = replace(inner.axes[-1], extent=vectors * self.width)
            inner = replace(inner, axes=[*inner.axes[:-1], last])
        plain = replace(schedule, margins=())
        self.inner = NestLoops(replace(scope, nest=inner), memory, plain)

    def _block(self, scope: Scope, span: Span) -> None:
        emit, nest, (sweep,) = self.emit, self.inner.nest, self.sweeps
        length = scope.first(nest.axes[-1].extent)
        is_inside, shifted = length > 0, {}
        for axis, (low, high) in zip(nest.axes[:-1], self.margins, strict=False):
            if low or high:
                shifted[axis.name] = index = exact("sub", scope.indices[axis.name], low)
                is_inside &= below(index, scope.first(sizes.maximum(axis.extent, 0)))
        with control.when(is_inside):
            self.inner._block(replace(scope.at(**shifted), nest=nest), (span[0], length))
        skipped = emit.select(is_inside, length, 0)

        def end(position: Lanes, _: list[Lanes]) -> None:
            first = emit.select(position < self.head, position, exact("add", position, skipped))
            mask = axis_mask(scope, self.last, first, span[1], self.narrow)
            self._step(scope.lanes(self.last.name, first, self.narrow, mask), sweep)

        self._hoist(scope, sweep)
        control.loop(emit, nest.index, (0, exact("sub", span[1], skipped), self.narrow), end)
