"""Copies a block of an operand into the workspace, and runs its prologue on the way.

Whole vectors and squares are written, with zeros past the end of a run. The runs are written in
the order of their addresses, so such zeros land on padding, or on what is yet to be written.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from ....dialects import sizes
from ....dialects.dtypes import I64, U8
from ....dialects.machines.cpus import LINE_BYTES
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import Scope
from ...nests.nest import POSITIONS, Axis, Nest
from ..accesses import transposes
from ..accesses.memory import CpuMemory
from ..functions import Functions, varying
from ..products.factors import element_of
from ..vector_loops import Span, tail_mask
from .schedule import Loading
from .workspace import Block, Workspace


class Packer:
    """Vectors are loaded `along` one axis. If the block has them along another, they are turned."""

    def __init__(
        self,
        top: Scope,
        factor: Nest,
        block: Block,
        loading: Loading,
        layout: Workspace,
        memory: Pointer,
        functions: Functions,
    ) -> None:
        assert isinstance(top.memory, CpuMemory)
        nest = replace(factor, index=top.nest.index)
        self.emit, self.pointers, self.functions = top.emit, top.memory.pointers, functions
        self.scope = Scope(top.emit, nest, top.memory, {n: top.indices[n] for n in nest.symbols})
        self.layout, self.memory, self.start = layout, top.memory, memory.at(block.start)
        self.staging = memory.at(layout.staging)
        self.value, self.axes = element_of(nest), nest.axes
        self.sides = dict(zip(nest.axes, block.sides, strict=True))
        self.strides = dict(zip(nest.axes, block.strides, strict=True))
        self.padded = [
            axis for axis, is_so in zip(nest.axes, block.is_padded, strict=False) if is_so
        ]
        # Clearing counts the runs outside an axis. One with a single place has the stride of the
        # axis around it, and must come after that.
        self.order = sorted(nest.axes, key=lambda axis: (-self.strides[axis], -self.sides[axis]))
        self.along = next(axis for axis in nest.axes if axis.name == loading.along)
        is_turned = self.strides[self.along] != layout.word
        contiguous = (axis for axis in reversed(nest.axes) if self.strides[axis] == layout.word)
        self.across = next(contiguous) if is_turned else None
        self.merged = self._merged_axis()
        self.outer = [x for x in self.order if x not in (self.along, self.across, self.merged)]
        self.stepped = next((x for x in reversed(self.outer) if self.sides[x] > 1), None)
        moving = {self.along.name, self.stepped.name} if self.stepped and loading.ahead else None
        self.ahead = loading.ahead
        self.prefetched = [
            x
            for x in nest.scalars()
            if x.kind == "load" and not x.needs and moving and moving <= x.axes
        ]

    def pack(self, spans: list[Span]) -> None:
        """There is a span for each axis. Those of positions may reach beyond the tensor."""
        given = dict(zip(self.axes, spans, strict=True))
        inside = {axis: self._clipped(axis, span) for axis, span in given.items()}

        def loops(rest: list[Axis], scope: Scope, target: Pointer) -> None:
            if rest:
                axis, *inner = rest

                def step(index: Lanes, _: list[Lanes]) -> None:
                    place = target.at((index - inside[axis][0]) * self.strides[axis])
                    loops(inner, scope.at(**{axis.name: index}), place)

                control.loop(self.emit, I64, (*inside[axis], 1), step)
            elif self.across is None:
                self._run(scope, inside[self.along], target)
            else:
                self._turn(scope, inside, target)

        start = self.start
        for axis in self.axes:
            start = start.at((inside[axis][0] - given[axis][0]) * self.strides[axis])
        loops(self.outer, self.scope, start)

    def in_memory(self, index: list[Lanes]) -> Pointer:
        """The address of an element, if the operand is one load."""
        point = self.scope.at(**{axis.name: i for axis, i in zip(self.axes, index, strict=True)})
        return self.pointers[self.value.data].at(point.first(self.value.exprs[0], I64)).view(U8)

    def _clipped(self, axis: Axis, span: Span) -> Span:
        """The part that the tensor has. The rest of the block is cleared."""
        if axis not in self.padded:
            return span
        emit, (start, stop) = self.emit, span
        low = emit.imin(emit.imax(start, 0), stop)
        high = emit.imax(emit.imin(stop, self.scope.first(axis.extent, I64)), low)
        runs = math.prod(self.sides[each] for each in self.order[: self.order.index(axis)])
        integers = varying(
            emit, [runs, self.sides[axis], self.strides[axis], start, low, high, stop]
        )
        self.functions.call_routine("clear", (), _clear_ends, [self.start], integers)
        return control.opaque(low), control.opaque(high)

    def _run(self, scope: Scope, span: Span, target: Pointer) -> None:
        emit, axis, arithmetic = self.emit, self.along, self.layout.arithmetic
        (start, stop), lanes = span, arithmetic.lanes

        def vector(is_masked: bool) -> Callable[[Lanes, list[Lanes]], None]:
            def body(first: Lanes, _: list[Lanes]) -> None:
                mask = tail_mask(first, stop, lanes) if is_masked else None
                point = scope.lanes(axis.name, first, lanes, mask)
                self._prefetch(point)
                words = arithmetic.words(emit.splat(point.value(self.value), lanes), mask)
                target.view(arithmetic.word).at(first - start).write(words)

            return body

        scope.hoist([self.value])
        if axis.name not in POSITIONS and sizes.exact_div(axis.extent, lanes) is not None:
            control.loop(emit, I64, (start, stop, lanes), vector(False))
            return
        middle = start
        if not self.layout.machine.has_free_masks:
            middle = start + (stop - start & -lanes)
            control.loop(emit, I64, (start, middle, lanes), vector(False))
        control.loop(emit, I64, (middle, stop, lanes), vector(True))

    def _prefetch(self, point: Scope) -> None:
        """Ask for what the innermost of the loops around the runs will come to."""
        for load in self.prefetched:
            self.memory.prefetch(self._later(point), load.data, load.exprs[0], 1)

    def _later(self, scope: Scope) -> Scope:
        assert self.stepped is not None
        return scope.at(**{self.stepped.name: scope.indices[self.stepped.name] + self.ahead})

    def _slope(self, axis: Axis) -> sizes.Size | None:
        """In elements, if the operand is one load of words that moves evenly along the axis."""
        value, names = self.value, {each.name for each in self.axes}
        if value.kind != "load" or value.needs or value.dtype is not self.layout.arithmetic.word:
            return None
        slope = sizes.slope(value.exprs[0], axis.name)
        return None if slope is None or sizes.symbols(slope) & names else slope

    def _is_read_in_place(self) -> bool:
        assert self.across is not None
        return self._slope(self.along) == 1 and self._slope(self.across) is not None

    def _merged_axis(self) -> Axis | None:
        """A filter's channels and taps are usually one run of memory."""
        if self.across is None or self.along.name != "tap" or not self._is_read_in_place():
            return None
        channels = self.axes[-2]
        return channels if self._slope(channels) == self.along.extent else None

    def _in_place(self, corner: Scope, height: Lanes, length: Lanes) -> transposes.Rows:
        """If the rows are one run of memory, the next ones lie further along another axis."""
        assert self.across is not None
        slope, pointer = self._slope(self.across) or 0, self.pointers[self.value.data]
        stride, offset = corner.first(slope * self.layout.word, I64), self.value.exprs[0]
        is_dense = bool(self.prefetched) and slope == self.along.extent
        if is_dense:
            later = pointer.at(self._later(corner).first(offset, I64)).view(U8)
            bounds = 0, stride * self.layout.lanes, LINE_BYTES
            control.loop(self.emit, I64, bounds, lambda i, _: later.at(i).prefetch(1))
        start = pointer.at(corner.first(offset, I64)).view(U8)
        return transposes.Rows(start, stride, height, length, self.ahead > 0 and not is_dense)

    def _turn(self, scope: Scope, spans: dict[Axis, Span], target: Pointer) -> None:
        emit, layout, across, merged = self.emit, self.layout, self.across, self.merged
        assert across is not None
        (start, stop), (first, last) = spans[self.along], spans[across]
        length = stop - start
        if merged:
            scope = scope.at(**{merged.name: spans[merged][0]})
            length *= spans[merged][1] - spans[merged][0]

        def strip(line: Lanes, _: list[Lanes]) -> None:
            end = emit.imin(line + layout.lanes, last)
            if self._is_read_in_place():
                corner = scope.at(**{across.name: line, self.along.name: start})
                rows = self._in_place(corner, end - line, length)
            else:
                staging, stride = self.staging, layout.staged_row

                def stage(row: Lanes, _: list[Lanes]) -> None:
                    place = staging.at((row - line) * stride)
                    self._run(scope.at(**{across.name: row}), (start, stop), place)

                control.loop(emit, I64, (line, end, 1), stage)
                rows = transposes.Rows(staging, emit.constant(stride, I64), end - line, length)
            place = target.at((line - first) * layout.word)
            step = emit.constant(self.strides[self.along], I64)
            transposes.transpose_rows(self.functions, rows, place, step, layout.word)

        control.loop(emit, I64, (first, last, layout.lanes), strip)


def _clear_ends(pointers: list[Pointer], integers: list[Lanes]) -> None:
    """In each run along an axis, clear what is not from `low` to `high`, in whole vectors."""
    (block,), (runs, side, stride, start, low, high, stop) = pointers, integers
    emit = block.emit
    width = emit.target.vector_bits // 8
    zeros = emit.constant(0, I64, width // I64.bytes)

    def clear(first: Lanes, last: Lanes) -> None:
        def run(number: Lanes, _: list[Lanes]) -> None:
            place = block.at((number * side + first - start) * stride)
            bounds = 0, (last - first) * stride, width
            control.loop(emit, I64, bounds, lambda i, _: place.at(i).write(zeros))

        with control.when(first < last):
            control.loop(emit, I64, (0, runs, 1), run)

    clear(start, low)
    clear(high, stop)
