"""Reading and writing at positions that a tensor gives."""

from collections.abc import Callable, Sequence
from typing import Any

from ....dialects import dtypes, ops, sizes
from ....dialects.graph import Tagged, Value
from ....dialects.ops.indexing import COMBINATIONS
from ....dialects.sizes import Shape, Size
from .. import scalars
from ..rules import Context, rule
from ..tensor import Decline, Operand, Tensor, broadcast_shape, dim, fn, where


class Lookup:
    """`x[indices]` as an iteration space, index tensors of its shape, and a map into `x`."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None], wrap: bool = False) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if not given or any(i.dtype in (dtypes.BOOL, dtypes.U8) for i in given.values()):
            raise Decline
        block = broadcast_shape(given.values())
        others = [axis for axis in range(x.rank) if axis not in given]
        # Adjacent indices put their axes where they stand; others put them first.
        at = min(given) if max(given) - min(given) == len(given) - 1 else 0
        kept = [x.shape[axis] for axis in others]
        self.x, self.shape = x, (*kept[:at], *block, *kept[at:])
        if 0 not in self.shape and any(x.shape[axis] == 0 for axis in given):
            raise Decline
        names = sizes.dims(len(self.shape))
        entries = dict(zip(others, (*names[:at], *names[at + len(block) :]), strict=True))
        self.indices = []
        for k, (axis, index) in enumerate(given.items()):
            entries[axis] = sizes.symbol(f"i{k}")
            if wrap and not _is_nonnegative(index):
                index = index.to(dtypes.I64)
                index = where(index < 0, index + x.shape[axis], index)
            spread = index.broadcast(block).view(self.shape, names[at : at + len(block)])
            self.indices.append(spread.value)
        self.index = [entries[axis] for axis in range(x.rank)]

    def read(self) -> Tensor:
        return _gather(self.x, self.indices, self.index)

    def write(self, source: Tensor, combine: str) -> Tensor:
        return _scatter(self.x, source.broadcast(self.shape), self.indices, self.index, combine)


def _is_nonnegative(index: Tensor) -> bool:
    node = index.value.node
    if isinstance(node, ops.Iota):
        return sizes.is_nonnegative(node.expr, sizes.dim_ranges(index.shape))
    return index.known is not None and index.known >= 0


def _gather(x: Tensor, indices: Sequence[Any], index: Sequence[Size]) -> Tensor:
    shape = indices[0].shape
    if 0 in shape:
        return x.view(shape, index)
    return x.wrap(x.b.gather(x.value, indices, index))


def _scatter(
    x: Tensor, source: Tensor, indices: Sequence[Any], index: Sequence[Size], combine: str
) -> Tensor:
    if combine == "add" and x.dtype is dtypes.BOOL:
        raise Decline
    if combine == "add" and x.known is not None:
        x = x.widen()  # a fresh sum is rounded once; an update must not cost the whole tensor
    return x.scatter(source, indices, index, combine)


def _along(x: Tensor, axis: int, index: Tensor, wrap: bool = False) -> Lookup:
    x, axis = x.reshape(x.shape or (1,)), x.axis(axis)
    return Lookup(x, [*[None] * axis, index.reshape(index.shape or (1,))], wrap)


def _only_mask(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[int, Tensor] | None:
    """Its first axis and itself, if the one index is a mask of the right shape."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype is not dtypes.BOOL:
        return None
    axis, mask = given[0]
    return (axis, mask) if x.shape[axis : axis + mask.rank] == mask.shape else None


def _where_set(c: Context, x: Tensor, axis: int, mask: Tensor, count: Size) -> Lookup:
    """One call finds the `count` positions, for all that the mask reads and writes."""
    if not (mask.rank and sizes.as_symbol(count)):
        raise Decline
    operand, found = (
        c.b.place(mask.value, sizes.row_major(mask.shape)),
        Value((count, mask.rank), dtypes.I64),
    )
    call = ops.Call([operand], [found], target="aten.nonzero.default", args=(Tagged("operand", 0),))
    places = c.wrap(c.b.add(call)[0])
    c.facts["count", mask.value] = count
    columns = (places.view((count,), (dim(0), k)) for k in range(mask.rank))
    return Lookup(x, [*[None] * axis, *columns])


@rule("index.Tensor index.Tensor_hacked_twin _unsafe_index")
def _index(c: Context, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if (found := _only_mask(x, indices)) is None:
        return Lookup(x, indices, wrap=True).read()
    lookup = _where_set(c, x, *found, c.shape[found[0]])
    with c.b.unchecked():
        return lookup.read()


rule("index_select")(lambda c, x, axis, index: _along(x, axis, index).read())
rule("take")(lambda c, x, index: Lookup(x.reshape([x.value.numel]), [index], wrap=True).read())
rule("embedding")(lambda c, weight, tokens, *_: Lookup(weight, [tokens]).read())


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    c: Context, x: Tensor, indices: Sequence[Any], values: Tensor, add: bool = False, *_: Any
) -> Tensor:
    if found := _only_mask(x, indices):
        return _masked_put(c, x, *found, values, add)
    lookup = Lookup(x, indices, wrap=True)
    extra = max(values.rank - len(lookup.shape), 0)
    return lookup.write(values.reshape(values.shape[extra:]), "add" if add else "set")


def _masked_put(
    c: Context, x: Tensor, axis: int, mask: Tensor, values: Tensor, add: bool
) -> Tensor:
    inner = x.rank - axis - mask.rank
    outer = max(values.rank - inner, 0)
    if all(n == 1 for n in values.shape[:outer]):  # each place takes the same
        mask = mask.reshape((*mask.shape, *[1] * inner))
        x, value = x.widen(), values.reshape(values.shape[outer:]).to(x.dtype).widen()
        return where(mask, x + value if add else value, x)
    count = values.shape[outer - 1]
    if c.facts.get(("count", mask.value)) != count or values.rank > axis + 1 + inner:
        raise Decline  # only ATen can tell whether there are as many values as places
    lookup = _where_set(c, x, axis, mask, count)
    with c.b.unchecked():
        return lookup.write(values, "add" if add else "set")


@rule("histc")
def _histogram(c: Context, x: Tensor, bins: Any, low: Any, high: Any) -> Tensor:
    """A last bin takes what is out of range. Without a range, eager takes the elements' own."""
    is_known = type(bins) is int and all(type(end) in (int, float) for end in (low, high))
    if c.is_gpu or not is_known or x.dtype not in (dtypes.F32, dtypes.F64):
        raise Decline
    if not (bins > 0 and -x.dtype.largest < low < high < x.dtype.largest):
        raise Decline
    place = (x - low) * bins / (c.lift(high) - low)
    place = where((x >= low) & (x <= high), fn("minimum", place, bins - 1), bins).to(dtypes.I64)
    zeros = c.lift(0, dtypes.I64).broadcast((bins + 1,))
    with c.b.unchecked():
        return Lookup(zeros, [place]).write(c.lift(1, dtypes.I64), "add").slice(0, 0, bins)


@rule("index_copy")
def _index_copy(c: Context, x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    lookup = _along(x, axis, index)
    return lookup.write(source.reshape(lookup.shape), "set")


@rule("index_add")
def _index_add(
    c: Context, x: Tensor, axis: int, index: Tensor, source: Tensor, alpha: Operand = 1
) -> Tensor:
    lookup = _along(x, axis, index)
    return lookup.write(source.reshape(lookup.shape).widen() * scalars.rounded(c, alpha), "add")


@rule("index_fill")
def _index_fill(c: Context, x: Tensor, axis: int, index: Tensor, value: Operand) -> Tensor:
    return _along(x, axis, index, wrap=True).write(c.lift(value, c.dtype), "set")


@rule("put")
def _put(c: Context, x: Tensor, index: Tensor, source: Tensor, add: bool = False) -> Tensor:
    lookup = Lookup(x.reshape([x.value.numel]), [index], wrap=True)
    return lookup.write(source.reshape(index.shape), "add" if add else "set")


@rule("embedding_dense_backward")
def _embedding_backward(
    c: Context, grad: Tensor, tokens: Tensor, rows: Size, padding: Size, by_frequency: bool
) -> Tensor:
    grad, column = grad.widen(), tokens.reshape((*tokens.shape, 1))
    if by_frequency:
        counts = Lookup(c.full(0, (rows,)), [column]).write(c.lift(1), "add")
        grad = grad / Lookup(counts, [column]).read()
    if padding != -1:
        grad = where(column.ne(padding), grad, 0)
    return Lookup(c.full(0), [tokens]).write(grad, "add")


def _pointwise_map(x: Tensor, axis: int, index: Tensor) -> tuple[Tensor, Tensor, Shape]:
    x, index = x.reshape(x.shape or (1,)), index.reshape(index.shape or (1,))
    if x.shape[x.axis(axis)] == 0:
        raise Decline
    return x, index, x.index({x.axis(axis): sizes.symbol("i0")})


@rule("gather")
def _gather_along(c: Context, x: Tensor, axis: int, index: Tensor, sparse: bool = False) -> Tensor:
    if 0 in index.shape:
        return c.full(0)
    x, index, entries = _pointwise_map(x, axis, index)
    return _gather(x, [index.value], entries)


def _write_along(x: Tensor, axis: int, index: Tensor, source: Tensor, combine: str) -> Tensor:
    x, index, entries = _pointwise_map(x, axis, index)
    source = source.view(index.shape, sizes.dims(source.rank))
    return _scatter(x, source, [index.value], entries, combine)


@rule("scatter scatter_add")
def _scatter_along(
    c: Context, x: Tensor, axis: int, index: Tensor, source: Operand, reduce: str | None = None
) -> Tensor:
    if 0 in index.shape:
        return x
    if reduce not in (None, "add"):
        raise Decline
    combine = "add" if reduce or c.op.base_name == "scatter_add" else "set"
    return _write_along(x, axis, index, c.lift(source, c.dtype), combine)


_Write = Callable[[Tensor, Tensor, str], Tensor]  # of a base, a source and how they combine
_COMBINES = {reduce: combine for combine, reduce in COMBINATIONS.items()} | {"mean": "add"}


def _reduce_into(
    c: Context, x: Tensor, source: Tensor, reduce: str, own: bool, write: _Write
) -> Tensor:
    """Unless its `own` elements count, those of `x` that receive anything start from nothing."""
    combine, dtype = _COMBINES.get(reduce), x.dtype
    if combine is None or (combine != "add" and (c.is_gpu or dtype is dtypes.BOOL)):
        raise Decline
    if not own:
        neutral = {"add": 0, "mul": 1, "maximum": dtype.lowest, "minimum": dtype.highest}[combine]
        x = x if x.known == neutral else write(x, c.lift(neutral, dtype), "set")
    total = write(x, source, combine)
    if reduce != "mean":
        return total
    counts = write(c.full(int(own), x.shape), c.lift(1, dtype), "add").to(dtype).widen()
    counts = where(counts.eq(0), 1, counts)
    return total.widen() / counts if dtype.is_float else fn("floordiv", total, counts)


@rule("scatter_reduce.two")
def _scatter_reduce(
    c: Context, x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, own: bool = True
) -> Tensor:
    def write(base: Tensor, items: Tensor, combine: str) -> Tensor:
        return _write_along(base, axis, index, items, combine)

    return x if 0 in index.shape else _reduce_into(c, x, source, reduce, own, write)


@rule("index_reduce")
def _index_reduce(
    c: Context, x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, own: bool = True
) -> Tensor:
    def write(base: Tensor, items: Tensor, combine: str) -> Tensor:
        return _along(base, axis, index).write(items, combine)

    if reduce == "sum":  # which eager refuses
        raise Decline
    return _reduce_into(c, x, source.reshape(_along(x, axis, index).shape), reduce, own, write)
