"""Factors that a tile computes in registers, such as quantised weights that are read only once."""

import math

from ....dialects import sizes
from ....dialects.dtypes import I64
from ....dialects.machines.cpus import LINE_BYTES
from ...emitter import casts, control
from ...emitter.lanes import Lanes
from ...emitter.scope import Scope
from ...nests.nest import INNER, Nest, Scalar
from ..vector_loops import Span, tail_mask
from .packing import Factor
from .register_tiles import Steps


class InlinedLines:
    """A `register_tiles.Source` that computes a factor's words for a dot tile."""

    def __init__(self, factor: Factor, scope: Scope, lines: Span, steps: Span, count: int) -> None:
        self.factor, self.steps, emit = factor, steps, factor.emit
        self.outer, self.first_line = scope, lines[0]
        numbers = [emit.imin(lines[0] + line, lines[1] - 1) for line in range(count)]
        self.scopes = [scope.at(**{factor.free.name: number}) for number in numbers]
        for each in self.scopes:
            each.hoist([factor.value])
        self.is_whole = sizes.exact_div(factor.inner.extent, factor.arithmetic.group) is not None

    def _first(self, step: Lanes) -> Lanes:
        return self.steps[0] + step * self.factor.arithmetic.group

    def read(self, line: int, step: Lanes, mask: Lanes | None) -> Lanes:
        stop = None if mask is None and self.is_whole else self.steps[1]
        return self.factor.words(self.scopes[line], self._first(step), stop)

    def prefetch(self, step: Lanes) -> None:
        """A cache line lasts for several steps, so the lines take turns."""
        factor, emit, arithmetic = self.factor, step.emit, self.factor.arithmetic
        if not (factor.ahead and factor.loads):
            return
        size = max(load.dtype.bytes for load in factor.loads) * arithmetic.lanes * arithmetic.group
        turns = max(LINE_BYTES // size, 1)
        turn = emit.urem(emit.udiv(step, arithmetic.lanes), turns)
        for line in range(0, len(self.scopes), turns):
            index = {INNER: self._first(step), factor.free.name: self.first_line + line + turn}
            factor.prefetch(self.outer.at(**index), factor.free.name, factor.ahead)


class InlinedVectors:
    """Likewise for a tile whose `count` vectors lie across the inner axis."""

    def __init__(self, factor: Factor, scope: Scope, lines: Span, steps: Span, count: int) -> None:
        self.factor, self.first, lanes = factor, steps[0], factor.arithmetic.lanes
        is_whole = sizes.exact_div(factor.free.extent, lanes) is not None
        self.scopes, self.width = [], factor.slot.panel_lines
        start = factor.emit.udiv(lines[0], self.width) * self.width  # LLVM then knows its low bits
        for vector in range(count):
            first = casts.cast(start + vector * lanes, factor.nest.index)
            stop = casts.cast(lines[1], factor.nest.index)
            mask = None if is_whole or vector < count - 1 else tail_mask(first, stop, lanes)
            self.scopes.append(scope.lanes(factor.free.name, first, lanes, mask))
            self.scopes[-1].hoist([factor.value])
        self.current = self.scopes

    def _at(self, scope: Scope, step: Lanes) -> Scope:
        return scope.at(**{INNER: casts.cast(self.first + step, self.factor.nest.index)})

    def read(self, line: int, step: Lanes, mask: Lanes | None) -> Lanes:
        point, arithmetic = self._at(self.current[line], step), self.factor.arithmetic
        elements = step.emit.splat(point.value(self.factor.value), arithmetic.lanes)
        return arithmetic.words(elements, None)

    def prefetch(self, step: Lanes) -> None:
        self.factor.prefetch(self._at(self.scopes[0], step), INNER, self.factor.ahead)

    def in_groups(self, span: Span, run: Steps, totals: list[Lanes]) -> list[Lanes]:
        """Run a chain's steps. What a group of them shares, such as a scale, is computed once."""
        length, shared = _groups(self.factor.nest)
        if length == 1:
            return run(span, totals)
        emit = self.first.emit

        def group(start: Lanes, totals: list[Lanes]) -> list[Lanes]:
            own = emit.imax(start, span[0]), emit.imin(start + length, span[1])
            self.current = [scope.at() for scope in self.scopes]
            for scope in self.current:
                point = self._at(scope, own[0])
                scope.values.update((scalar, point.value(scalar)) for scalar in shared)
                self._prefetch_shared(point, shared, length)
            return run(own, totals)

        start = span[0] - emit.urem(self.first + span[0], length)
        return control.loop(emit, I64, (start, span[1], length), group, totals)

    def _prefetch_shared(self, point: Scope, shared: list[Scalar], length: int) -> None:
        """For a later group, and for the next tile. The elements may lie two apart."""
        factor, name = self.factor, self.factor.free.name
        loads = {x.data: x for x in shared if x.kind == "load" and not x.needs and name in x.axes}
        for load in loads.values() if factor.ahead else ():
            pointer = factor.memory.pointers[load.data]
            for lane in (0, point.width // 2):
                for down, across in ((2 * length, lane), (0, self.width + lane)):
                    index = {INNER: point.indices[INNER] + down, name: point.indices[name] + across}
                    pointer.at(point.at(**index).first(load.exprs[0], I64)).prefetch(2)


def _groups(factor: Nest) -> tuple[int, list[Scalar]]:
    """A number of steps, and the scalars that change only at its multiples."""
    inner, lengths = sizes.symbol(INNER), dict[Scalar, int]()

    def length_of(expr: sizes.Size) -> int:
        """It is 0 for what never changes."""
        atoms = (a for monomial in sizes.terms(expr) for a in monomial if INNER in a.symbols)
        divisors = (a.args[1] if a.fn == "//" and a.args[0] == inner else 1 for a in atoms)
        return math.gcd(*(n if isinstance(n, int) else 1 for n in divisors))

    for scalar in factor.scalars():
        lengths[scalar] = math.gcd(
            *map(length_of, scalar.exprs), *map(lengths.__getitem__, scalar.needs)
        )
    shared = [scalar for scalar, length in lengths.items() if length > 1]
    return math.gcd(*(lengths[scalar] for scalar in shared)) or 1, shared
