"""`embedding_bag`: the sum, mean or maximum of each bag of a table's rows, and its gradients.

Bags of one length, as a matrix of indices gives, are a reduction of looked-up rows that are never
stored. Bags that offsets delimit are a scatter of each row into its bag. ATen sums those in
registers, three times as fast, unless it has to skip a padding index or the type is f64.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ....dialects import dtypes, ops, sizes
from ....dialects.sizes import Size
from ..memory.indexing import Lookup
from ..reductions import extreme
from ..rules import Context, rule
from ..tensor import INF, Decline, Tensor, dim, fn, positions, where

_SUM, _MEAN, _MAX = range(3)


@dataclass(frozen=True)
class _Even:
    """Methods take and give a matrix, with a row for each index or for each bag."""

    count: Size
    length: Size

    def owners(self, indices: Tensor) -> Tensor:
        return indices.wrap(indices.b.iota(dim(0) // self.length, indices.shape))

    def grouped(self, x: Tensor) -> Tensor:
        return x.reshape((self.count, self.length, x.shape[1]))

    def add_up(self, x: Tensor) -> Tensor:
        return self.grouped(x).sum([1]).reshape((self.count, x.shape[1]))

    def spread(self, x: Tensor) -> Tensor:
        repeated = x.view((self.count, self.length, x.shape[1]), (dim(0), dim(2)))
        return repeated.reshape((self.count * self.length, x.shape[1]))


@dataclass(frozen=True)
class _Ragged:
    """One more bag takes the indices after the last offset, if that ends the bags."""

    c: Context
    count: Size
    numbers: Tensor  # for each index, its bag

    def owners(self, indices: Tensor) -> Tensor:
        return self.numbers

    def add_up(self, x: Tensor) -> Tensor:
        zeros = self.c.lift(0, x.dtype).broadcast((self.count + 1, x.shape[1]))
        return Lookup(zeros, [self.numbers]).write(x, "add").slice(0, 0, self.count)

    def spread(self, x: Tensor) -> Tensor:
        return Lookup(x.pad((self.count + 1, x.shape[1]), x.index({})), [self.numbers]).read()


def _bags(c: Context, indices: Tensor, offsets: Tensor, count: Size) -> _Even | _Ragged:
    if indices.rank != 1 or offsets.rank != 1 or 0 in (*indices.shape, *offsets.shape, count):
        raise Decline
    (total,), iota = indices.shape, offsets.value.under(ops.Cast).made_by(ops.Iota)
    length = sizes.exact_div(total, count)
    if iota and length and iota.expr == dim(0) * length:
        return _Even(count, length)
    if c.is_gpu:
        raise Decline
    # Offsets must start at 0 and never fall. One that does is turned into an index that raises.
    offsets = offsets.to(dtypes.I64)
    before, is_first = (
        offsets.pad(offsets.shape, [dim(0) - 1]),
        positions(c.b, dim(0), offsets.shape).eq(0),
    )
    offsets = where(where(is_first, offsets.eq(0), offsets >= before), offsets, -1)
    zeros = c.lift(0, dtypes.I64).broadcast((total + 1,))
    starts = Lookup(zeros, [offsets]).write(c.lift(1, dtypes.I64), "add").slice(0, 0, total)
    return _Ragged(c, count, c.wrap(c.b.scan("sum", starts.value, 0)) - 1)


def _column(x: Tensor) -> Tensor:
    return x.reshape((*x.shape, 1))


def _without_padding(x: Tensor, indices: Tensor, padding: Size) -> Tensor:
    return x if padding == -1 else where(_column(indices).ne(padding), x, 0)


def _counts(c: Context, bags: _Even | _Ragged, indices: Tensor, padding: Size) -> Tensor:
    ones = c.lift(1, dtypes.I64).broadcast((*indices.shape, 1))
    return bags.add_up(_without_padding(ones, indices, padding))


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    c: Context,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    is_sparse: bool,
    factors: Tensor | None,
    has_end: bool,
    padding: Size,
) -> Sequence[Tensor | None]:
    """The result, and for a backward each index's bag, each bag's size, and the maxima's rows."""
    bags = _bags(c, indices, offsets, c.shape[0])
    if factors is not None and factors.dtype is not table.dtype:
        raise Decline
    if isinstance(bags, _Ragged) and padding == -1 and table.dtype is not dtypes.F64:
        raise Decline
    rows = Lookup(table, [indices]).read().widen()
    counts, sources = _counts(c, bags, indices, padding), None
    if mode == _MAX:
        if not isinstance(bags, _Even) or padding != -1:
            raise Decline
        result, sources = _greatest(bags.grouped(rows), bags.grouped(_column(indices)))
    else:
        rows = rows if factors is None else rows * _column(factors.widen())
        result = bags.add_up(_without_padding(rows, indices, padding))
        result = result / fn("maximum", counts, 1) if mode == _MEAN else result
    sizes_shape = c.op.results[2].shape if c.op.results[2] else (bags.count,)
    counts = counts.reshape((bags.count,)).pad(sizes_shape, [dim(0)])
    return result, bags.owners(indices), counts, sources


def _greatest(rows: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Eager keeps the first until it meets a greater one, so only a leading NaN stays."""
    is_late = positions(rows.b, dim(1), rows.shape) > 0
    peak, place = extreme(where(rows.ne(rows) & is_late, -INF, rows), "max", [1])
    with rows.b.unchecked():
        row = rows.b.gather(indices.value, [place.value], (dim(0), sizes.symbol("i0"), 0))
    return peak, rows.wrap(row)


@rule("_embedding_bag_backward")
def _backward(c: Context, grad: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    offsets, _, _, sources, _, by_frequency, mode, _, factors, padding = rest
    if by_frequency:
        raise Decline
    grad, bags = grad.widen(), _bags(c, indices, offsets, grad.shape[0])
    counts, zeros = _counts(c, bags, indices, padding), c.full(0).widen()
    if mode == _MAX:
        grad = where(counts > 0, grad, 0)
        return zeros.scatter(grad, [sources.value], (sizes.symbol("i0"), dim(1)), "add")
    grad = grad.over(fn("maximum", counts, 1)) if mode == _MEAN else grad
    rows = bags.spread(grad)
    rows = rows if factors is None else rows * _column(factors.widen())
    return Lookup(zeros, [indices]).write(_without_padding(rows, indices, padding), "add")


@rule("_embedding_bag_per_sample_weights_backward")
def _factors_backward(
    c: Context, grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, *rest: Any
) -> Tensor:
    spread = _bags(c, indices, offsets, grad.shape[0]).spread(grad.widen())
    products = (spread * Lookup(table, [indices]).read().widen()).sum([1])
    return _without_padding(products, indices, rest[-1])
