"""Runs a nest on finished sums, as `NestLoops` runs any other on loaded elements."""

from ...dialects.dtypes import I64
from ..emitter import casts
from ..emitter.pointers import Pointer
from ..emitter.scope import Scope
from ..nests.nest import COLUMN
from ..nests.sweeps import Sweep
from .loops import NestLoops
from .vector_loops import Span


class RowEpilogue(NestLoops):
    """What follows a matrix product or a convolution, one row of its result at a time."""

    def row(self, scope: Scope, columns: Span, sums: list[Pointer]) -> None:
        """`scope` knows the row. For each product, `sums` has the address of the first column."""
        self.sums, self.first_column = sums, columns[0]
        if self.rows:
            self._row(scope)
        else:
            self._block(scope, self._narrow(columns))

    def _narrow(self, span: Span) -> Span:
        return casts.cast(span[0], self.nest.index), casts.cast(span[1], self.nest.index)

    def _prepare(self, point: Scope, sweep: Sweep) -> None:
        column = casts.cast(point.indices[COLUMN], I64) - self.first_column
        for scalar in self.nest.named_scalars.values():
            if scalar.kind == "product":
                sums = self.sums[scalar.data].view(scalar.dtype)
                point.values[scalar] = sums.at(column).read(point.width)
        super()._prepare(point, sweep)
