"""Brings a block of a factor into the form that tiles read, and runs its prologue on the way.

A *panel* holds the words of a few lines step by step, so that a tile reads it straight through.
"""

from dataclasses import dataclass, replace

from ....dialects import sizes
from ....dialects.dtypes import I64, U8
from ....dialects.sizes import Size
from ...emitter import casts, control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer, on_stack
from ...emitter.scope import Scope, exact
from ...nests.nest import INNER, Nest
from ..accesses import transposes
from ..accesses.memory import CpuMemory
from ..functions import Functions
from ..vector_loops import Span, cover, tail_mask
from .arithmetic import Arithmetic
from .factors import element_of, has_whole_words, large_loads, panel_width, strides_of
from .schedule import Packing
from .strided import Strided


@dataclass(frozen=True, kw_only=True)
class Slot:
    """Where a factor is packed in a thread's workspace, and what reads it there."""

    packing: Packing
    is_left: bool
    is_dot: bool = False
    packed: Pointer
    staging: Pointer  # a few rows, where they wait to be transposed
    row_bytes: Size
    panel_lines: int
    panel_bytes: Size
    prefetch_level: int
    steps_ahead: int = 0  # by which tiles prefetch its panels


class Factor:
    """Spans count elements, in 64 bits. `scope` knows the batch; `lines` are the packed ones."""

    def __init__(self, top: Scope, nest: Nest, arithmetic: Arithmetic, slot: Slot) -> None:
        assert isinstance(top.memory, CpuMemory)
        self.nest, self.slot = replace(nest, index=top.nest.index), slot
        self.emit, self.memory = top.emit, top.memory
        self.arithmetic, self.word = arithmetic, arithmetic.word.bytes
        self.value, self.loads = element_of(nest), large_loads(nest)
        self.free, self.inner = nest.axes[-2:]
        self.is_left, self.is_packed = slot.is_left, slot.packing.is_packed
        self.placement, self.ahead = slot.packing.placement, slot.packing.ahead
        self.row_bytes, self.panel_bytes = (
            top.first(n, I64) for n in (slot.row_bytes, slot.panel_bytes)
        )
        self.batch = [axis.name for axis in self.nest.axes[:-2] if axis.name in self.value.axes]
        if self.is_packed:  # which block is there: its first line, its first step and its batch
            self.held = on_stack(self.emit, I64, 2 + len(self.batch))
            self.held.write(self.emit.constant(-1, I64))

    def scope(self, outer: Scope) -> Scope:
        names = {*self.nest.symbols, *(axis.name for axis in self.nest.axes[:-2])}
        known = {name: index for name, index in outer.indices.items() if name in names}
        return Scope(self.emit, self.nest, self.memory, known)

    def pack(self, scope: Scope, lines: Span, steps: Span, functions: Functions) -> None:
        """Unless that block is there already, as a small or a broadcast operand's often is."""
        if not self.is_packed:
            return
        wanted = [lines[0], steps[0], *(casts.cast(scope.indices[b], I64) for b in self.batch)]
        is_stale = self.held.read().ne(wanted[0])
        for place, number in enumerate(wanted[1:], 1):
            is_stale = self.emit.select(is_stale, is_stale, self.held.at(place).read().ne(number))
        with control.when(is_stale):
            for place, number in enumerate(wanted):
                self.held.at(place).write(number)
            if self.placement == "rows":
                self._pack_rows(scope, lines, steps, self.slot.packed)
            elif self.placement == "panels":
                self._pack_panels(scope, lines, steps)
            else:
                self._pack_transposed(scope, lines, steps, functions)

    def strided(self, scope: Scope, lines: Span, line: Lanes, steps: Span, count: int) -> Strided:
        """Where a tile finds its `count` lines, from `line` on."""
        word, lanes = self.arithmetic.word, self.arithmetic.lanes
        is_vectors = not (self.is_left or self.slot.is_dot)
        # Even if it is always `count`: LLVM would derive each line's address from the last one's.
        left: Lanes | int = lines[1] - line
        if is_vectors and sizes.exact_div(self.free.extent, lanes) is not None:
            left = count * lanes
        if self.placement == "direct":
            stored = self.value.dtype if self.arithmetic.group == 1 else word
            start = self.address(scope, line, steps[0])
            if is_vectors and (width := panel_width(self.nest, self.arithmetic)):
                vector, row = lanes * stored.bytes, width * stored.bytes
                return Strided(start, vector, row, left, stored, self.ahead)
            found = strides_of(self.nest)
            assert found is not None
            across = lanes * stored.bytes if is_vectors else self._bytes(scope, found.across)
            step = stored.bytes if found.along == 1 else self._bytes(scope, found.along)
            ahead = self.ahead if is_vectors or found.along == 1 else 0
            return Strided(start, across, step, left, stored, ahead)
        offset = line - lines[0]
        if self.placement == "rows":
            across = self.row_bytes
            return Strided(self.slot.packed.at(offset * across), across, self.word, left, word)
        across, ahead = self.word * (lanes if is_vectors else 1), self.slot.steps_ahead
        step = self.slot.panel_lines * self.word
        return Strided(self._in_panel(offset), across, step, self.slot.panel_lines, word, ahead)

    def words(self, scope: Scope, first: Lanes, stop: Lanes | None) -> Lanes:
        """A vector along the inner axis. Its elements from `stop` on, if any, are zeros."""
        width = self.arithmetic.lanes * self.arithmetic.group
        first = casts.cast(first, self.nest.index)
        mask = None if stop is None else tail_mask(first, casts.cast(stop, self.nest.index), width)
        return self._words(scope.lanes(INNER, first, width, mask))

    def _words(self, point: Scope) -> Lanes:
        elements = self.emit.splat(point.value(self.value), point.width)
        return self.arithmetic.words(elements, point.mask)

    def _bytes(self, scope: Scope, elements: Size) -> Lanes:
        return scope.first(elements * self.value.dtype.bytes, I64)

    def address(self, scope: Scope, line: Lanes, step: Lanes) -> Pointer:
        offset = scope.at(**{self.free.name: line, INNER: step}).first(self.value.exprs[0], I64)
        return self.memory.pointers[self.value.data].at(offset).view(U8)

    def _in_panel(self, line: Lanes) -> Pointer:
        panel = self.emit.udiv(line, self.slot.panel_lines)
        place = self.emit.urem(line, self.slot.panel_lines)
        return self.slot.packed.at(panel * self.panel_bytes + place * self.word)

    def _narrow(self, span: Span) -> Span:
        return casts.cast(span[0], self.nest.index), casts.cast(span[1], self.nest.index)

    def prefetch(self, point: Scope, axis: str, distance: int) -> None:
        """Ask for what the large loads will read so much further along an axis."""
        if self.ahead:
            later = point.at(**{axis: point.indices[axis] + distance})
            for load in self.loads:
                self.memory.prefetch(later, load.data, load.exprs[0], self.slot.prefetch_level)

    def _pack_rows(self, scope: Scope, lines: Span, steps: Span, target: Pointer) -> None:
        group = self.arithmetic.group

        def row(line: Lanes, _: list[Lanes]) -> None:
            at = scope.at(**{self.free.name: line})
            start = target.at((line - lines[0]) * self.row_bytes)

            def vector(points: list[Scope], _: list[Lanes]) -> None:
                (point,) = points
                self.prefetch(point, self.free.name, self.ahead)
                offset = (casts.cast(point.indices[INNER], I64) - steps[0]) * (self.word // group)
                start.at(offset).view(self.arithmetic.word).write(self._words(point))

            at.hoist([self.value])
            cover(at, self.inner, self._narrow(steps), self.arithmetic.lanes * group, 1, vector)

        control.loop(self.emit, I64, (*lines, 1), row)

    def _pack_panels(self, scope: Scope, lines: Span, steps: Span) -> None:
        emit, group = self.emit, self.arithmetic.group
        is_whole = sizes.exact_div(self.inner.extent, group) is not None

        def step(first: Lanes, _: list[Lanes]) -> None:
            offset = (first - steps[0]) * (self.slot.panel_lines * self.word // group)

            def element(point: Scope, place: int) -> Lanes:
                k = exact("add", first, place)
                may_be_outside = place > 0 and not is_whole
                at = point.at(**{INNER: emit.imin(k, steps[1] - 1) if may_be_outside else k})
                self.prefetch(at, INNER, self.ahead)
                value = emit.splat(at.value(self.value), point.width)
                return emit.select(k < steps[1], value, 0) if may_be_outside else value

            def vector(points: list[Scope], _: list[Lanes]) -> None:
                (point,) = points
                words = self.arithmetic.interleave([element(point, k) for k in range(group)])
                line = casts.cast(point.indices[self.free.name], I64) - lines[0]
                self._in_panel(line).at(offset).view(words.dtype).write(words)

            cover(scope, self.free, self._narrow(lines), self.arithmetic.lanes, 1, vector)

        control.loop(emit, I64, (*steps, group), step)

    def _pack_transposed(
        self, scope: Scope, lines: Span, steps: Span, functions: Functions
    ) -> None:
        emit, arithmetic, found = self.emit, self.arithmetic, strides_of(self.nest)
        count = emit.udiv(steps[1] - steps[0] + (arithmetic.group - 1), arithmetic.group)

        def strip(line: Lanes, _: list[Lanes]) -> None:
            stop = emit.imin(line + arithmetic.lanes, lines[1])
            if found is not None and has_whole_words(self.nest, arithmetic):
                start = self.address(scope, line, steps[0])
                across = self._bytes(scope, found.across)
                source = transposes.Rows(start, across, stop - line, count, self.ahead > 0)
            else:
                self._pack_rows(scope, (line, stop), steps, self.slot.staging)
                across = self.row_bytes
                source = transposes.Rows(self.slot.staging, across, stop - line, count)
            stride = emit.constant(self.slot.panel_lines * self.word, I64)
            target = self._in_panel(line - lines[0])
            transposes.transpose_rows(functions, source, target, stride, self.word)

        control.loop(emit, I64, (*lines, arithmetic.lanes), strip)
