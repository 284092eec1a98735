"""The pointwise work on one step's scores, where the tensor cores have left them."""

import math
from collections.abc import Mapping, Sequence

from ....dialects import sizes
from ....dialects.dtypes import BOOL, F32, I32
from ...emitter.casts import cast
from ...emitter.lanes import Lanes
from ...emitter.scope import Scope, exact
from ...nests.nest import Scalar, walk
from ..tensor_cores import PIECE
from .matrices import Plan

Grid = list[list[Lanes]]  # a thread's part of a fragment: a row of each piece, by two columns


def quick_exp(x: Lanes) -> Lanes:
    """Its error, of some |x| ULP, is far below that of rounding a weight to 16 bits."""
    emit, exponents = x.emit, x * math.log2(math.e)
    lanes = (emit.extract(exponents, lane) for lane in range(x.width))
    return emit.pack([emit.intrinsic("llvm.nvvm.ex2.approx.ftz.f", F32, each) for each in lanes])


class Points:
    """A scope for each score that a thread has, or for each two neighbours.

    A position past the end stands at the last one, so nothing that is read needs a guard.
    """

    def __init__(
        self, plan: Plan, top: Scope, rows: Sequence[Scope], start: Lanes, at_edge: bool
    ) -> None:
        """`start` is the thread's first position along the streamed axis."""
        self.emit, self.rows, axis = top.emit, rows, plan.streamed
        self.width = 2 if plan.uses_vectors and sizes.exact_div(axis.extent, 2) else 1
        self.columns: list[Scope] = []
        self.exist: list[Lanes | None] = []
        for offset in (n for n in range(0, plan.step, self.width) if n % PIECE < 2):
            position = exact("add", start, offset)
            self.exist.append(position < top.first(axis.extent) if at_edge else None)
            if at_edge:
                position = self.emit.imin(position, top.first(axis.extent - self.width))
            self.columns.append(top.lanes(axis.name, position, self.width))
        places = ({plan.held.name: row.indices[plan.held.name]} for row in rows)
        self.scopes = [[column.at(**place) for column in self.columns] for place in places]
        self.known: dict[Scalar, Lanes] = {}

    def assume(self, facts: Mapping[Scalar, bool]) -> None:
        self.known = {scalar: self.emit.constant(value, BOOL) for scalar, value in facts.items()}

    def give_scores(self, products: Sequence[Scalar], scores: Sequence[Grid]) -> None:
        for product in products:
            for scopes, values in zip(self.scopes, scores[product.data], strict=True):
                for number, scope in enumerate(scopes):
                    own = values[number * self.width : (number + 1) * self.width]
                    scope.values[product] = self.emit.pack(own)

    def compute(self, root: Scalar) -> None:
        """What is alike down a column, or along a row, is computed once."""
        for column in self.columns:
            column.values |= self.known
            column.hoist([root])
        for row, scopes in zip(self.rows, self.scopes, strict=True):
            for column, scope in zip(self.columns, scopes, strict=True):
                scope.values |= row.values | column.values
                for scalar in walk([root], scope.values):
                    scope.values[scalar] = self._value(scope, scalar)

    def _value(self, scope: Scope, scalar: Scalar) -> Lanes:
        if scalar.kind == "elementwise" and scalar.data == "exp" and scalar.dtype is F32:
            return quick_exp(scope.values[scalar.args[0]])
        if scalar.kind == "cast" and scalar.dtype.is_float and _is_distance(scope, scalar.args[0]):
            return cast(cast(scope.values[scalar.args[0]], I32), scalar.dtype)  # far quicker
        return scope.value(scalar)

    def grid(self, root: Scalar, beyond: float | None) -> Grid:
        """It has `beyond` at the positions that do not exist, unless that is None."""
        emit, found = self.emit, Grid()
        self.compute(root)
        for scopes in self.scopes:
            found.append([])
            for scope, exists in zip(scopes, self.exist, strict=True):
                value = scope.values[root]
                if exists is not None and beyond is not None:
                    value = emit.select(exists, value, beyond)
                found[-1] += (emit.extract(value, lane) for lane in range(self.width))
        return found


def _is_distance(scope: Scope, scalar: Scalar) -> bool:
    """Whether it is like `i - j`, and so fits where the positions do."""
    while scalar.kind == "elementwise" and scalar.data in ("abs", "neg"):
        (scalar,) = scalar.args
    if scope.nest.index is not I32 or scalar.kind != "elementwise" or scalar.data != "sub":
        return False
    return all(x.kind == "index" and sizes.as_symbol(x.exprs[0]) in x.axes for x in scalar.args)
