"""Runs a convolution's nest on finished sums, and deals their positions out to its reductions."""

import contextlib
from collections.abc import Callable, Iterator

from ....dialects.dtypes import I64
from ...emitter import casts, control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer, on_stack
from ...emitter.scope import Scope
from ...nests.nest import PART, ROW
from ..epilogue import RowEpilogue
from ..vector_loops import Span, cover


class Epilogue(RowEpilogue):
    """An item has some parts of the reductions to itself, and they take its positions in turn."""

    @contextlib.contextmanager
    def reducing(self, parts: Span, columns: Span) -> Iterator[None]:
        """Around the positions of one item."""
        emit = self.emit
        self.parts, self.part, self.rounds = parts, on_stack(emit, I64, 1), on_stack(emit, I64, 1)
        self.part.write(parts[0])
        self.rounds.write(emit.constant(0, I64))

        def clear(point: Scope) -> None:
            for reduction in self.columns:
                point.put_partials(reduction, [emit.constant(0, reduction.input.dtype)] * 2)

        def count(point: Scope) -> None:
            seen = self.rounds.read() + casts.cast(point.indices[PART] < self.part.read(), I64)
            for reduction in self.columns:
                for buffer, offset in reduction.partials[2:]:
                    self.memory.put(point, buffer, offset, casts.cast(seen, buffer.dtype))

        self._over_parts(columns, clear)
        yield
        if any(reduction.kind == "welford" for reduction in self.columns):
            self._over_parts(columns, count)

    def _over_parts(self, columns: Span, body: Callable[[Scope], None]) -> None:
        def part(number: Lanes, _: list[Lanes]) -> None:
            scope, span = self.top.at(**{PART: number}), self._narrow(columns)
            cover(scope, self.last, span, self.width, 0, lambda points, _: body(points[0]))

        control.loop(self.emit, I64, (*self.parts, 1), part)

    def position(self, row: Lanes, columns: Span, sums: Pointer) -> None:
        scope = self.top.at(**{ROW: row})
        if self.splits:
            part, rounds = self.part.read(), self.rounds.read()
            scope.indices[PART] = part
            for dtype in dict.fromkeys(r.input.dtype for r in self.columns if r.kind == "welford"):
                scope.indices[f"1/count.{dtype}"] = 1 / casts.cast(rounds + 1, dtype)
            is_last = (part + 1).eq(self.parts[1])
            self.part.write(self.emit.select(is_last, self.parts[0], part + 1))
            self.rounds.write(rounds + casts.cast(is_last, I64))
        self.row(scope, columns, [sums])
