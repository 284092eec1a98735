"""Reading and writing at positions that a tensor gives."""

from collections.abc import Sequence
from typing import Any

from ....dialects import dtypes, ops, sizes
from ....dialects.sizes import Shape, Size
from .. import scalars
from ..rules import Context, rule
from ..tensor import Decline, Operand, Tensor, broadcast_shape, where


class _Lookup:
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


def _along(x: Tensor, axis: int, index: Tensor, wrap: bool = False) -> _Lookup:
    x, axis = x.reshape(x.shape or (1,)), x.axis(axis)
    return _Lookup(x, [*[None] * axis, index.reshape(index.shape or (1,))], wrap)


rule("index.Tensor index.Tensor_hacked_twin _unsafe_index")(
    lambda c, x, indices: _Lookup(x, indices, wrap=True).read()
)
rule("index_select")(lambda c, x, axis, index: _along(x, axis, index).read())
rule("take")(lambda c, x, index: _Lookup(x.reshape([x.value.numel]), [index], wrap=True).read())
rule("embedding")(lambda c, weight, tokens, *_: _Lookup(weight, [tokens]).read())


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    c: Context, x: Tensor, indices: Sequence[Any], values: Tensor, add: bool = False, *_: Any
) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype is dtypes.BOOL and values.value.numel == 1:
        axis, mask = given[0]
        mask = mask.reshape((*mask.shape, *[1] * (x.rank - axis - mask.rank)))
        x, value = x.widen(), values.reshape(()).to(x.dtype).widen()
        return where(mask, x + value if add else value, x)
    lookup = _Lookup(x, indices, wrap=True)
    extra = max(values.rank - len(lookup.shape), 0)
    return lookup.write(values.reshape(values.shape[extra:]), "add" if add else "set")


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
    lookup = _Lookup(x.reshape([x.value.numel]), [index], wrap=True)
    return lookup.write(source.reshape(index.shape), "add" if add else "set")


@rule("embedding_dense_backward")
def _embedding_backward(
    c: Context, grad: Tensor, tokens: Tensor, rows: Size, padding: Size, by_frequency: bool
) -> Tensor:
    grad, column = grad.widen(), tokens.reshape((*tokens.shape, 1))
    if by_frequency:
        counts = _Lookup(c.full(0, (rows,)), [column]).write(c.lift(1), "add")
        grad = grad / _Lookup(counts, [column]).read()
    if padding != -1:
        grad = where(column.ne(padding), grad, 0)
    return _Lookup(c.full(0), [tokens]).write(grad, "add")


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


@rule("scatter scatter_add")
def _scatter_along(
    c: Context, x: Tensor, axis: int, index: Tensor, source: Operand, reduce: str | None = None
) -> Tensor:
    if 0 in index.shape:
        return x
    if reduce not in (None, "add"):
        raise Decline
    x, index, entries = _pointwise_map(x, axis, index)
    source = c.lift(source, c.dtype)
    source = source.view(index.shape, sizes.dims(source.rank))
    combine = "add" if reduce or c.op.base_name == "scatter_add" else "set"
    return _scatter(x, source, [index.value], entries, combine)


@rule("scatter_reduce.two")
def _scatter_reduce(
    c: Context, x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, own: bool = True
) -> Tensor:
    if reduce != "sum":
        raise Decline
    x = x if own else _scatter_along(c, x, axis, index, 0)
    return _scatter_along(c, x, axis, index, source, "add")
