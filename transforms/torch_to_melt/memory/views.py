"""Views, their inverses and their gradients."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from ....dialects import dtypes, ops, sizes
from ....dialects.graph import Value
from ....dialects.sizes import Shape, Size
from ..rules import Context, Results, rule, short_rules
from ..tensor import Tensor, dim, fn, positions

_INTEGERS = {1: dtypes.U8, 2: dtypes.I16, 4: dtypes.I32, 8: dtypes.I64}  # by their bytes
_RESHAPES = """
    view _unsafe_view reshape _reshape_alias squeeze unsqueeze flatten unflatten
    alias detach lift_fresh prims.view_of _conj
"""


def reshape_written(x: Tensor, shape: Shape) -> Tensor:
    """A reshape. If it undoes one that was written through, the write moves to the original."""
    node = x.value.node
    inner = node.base.node if isinstance(node, ops.Scatter) else None
    if inner and inner.role == "view" and inner.inputs[0].shape == shape:
        base, position = inner.inputs[0], sizes.dot(x.index({}), sizes.row_major(x.shape))
        if base.numel == x.value.numel and x.b.reshape(base, x.shape) is inner.output:
            index = sizes.unflatten(position, shape, sizes.dim_ranges(x.shape))
            if (moved := _rebased(x.wrap(base), x, index)) is not None:
                return moved
    return x.reshape(shape)


@rule("view.dtype")
def _bitcast(c: Context, x: Tensor, dtype: Any) -> Tensor:
    """A wide element is the narrow ones along the last axis, the lowest bits first."""
    old, new, last = x.dtype.bytes, c.dtype.bytes, x.rank - 1
    if x.dtype.bits == c.dtype.bits:
        return x.bitcast(c.dtype)
    bits = x if x.dtype is dtypes.BOOL else x.bitcast(_INTEGERS[old])
    bits = bits.to(_INTEGERS[max(old, new)])
    if old > new:
        shifts = positions(c.b, dim(0) * 8 * new, (old // new,))
        bits = fn("shr", bits.reshape((*x.shape, 1)), shifts).to(_INTEGERS[new])
    elif new > old:
        bits &= (1 << 8 * old) - 1
        steps = [x.index({last: dim(last) * (new // old) + k}) for k in range(new // old)]
        parts = [fn("shl", bits.view(c.shape, at), 8 * old * k) for k, at in enumerate(steps)]
        bits = functools.reduce(operator.or_, parts)
    return bits if c.dtype is dtypes.BOOL else bits.bitcast(c.dtype)


@rule("permute")
def _permute(c: Context, x: Tensor, order: Sequence[int]) -> Tensor:
    order = [x.axis(axis) for axis in order]
    node = x.value.node
    if isinstance(node, ops.Scatter) and node.base.made_by(ops.View):
        base = c.wrap(node.base).permute(order)
        if not base.value.made_by(ops.View):  # this undoes the permutation that was written through
            return _moved(node, base, [node.map[axis] for axis in order])
    return x.permute(order)


@rule("transpose t")
def _transpose(c: Context, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return _permute(c, x, [swap.get(axis, axis) for axis in range(x.rank)])


def _wrapped(position: Size, length: Size) -> Size:
    """`position`, counted from the end if it is negative."""
    if sizes.is_nonnegative(position):
        return position
    if sizes.is_nonnegative(-1 - position):
        return position + length
    return position - length * sizes.maximum(sizes.minimum(position, 0), -1)


def start_of(start: Size | None, length: Size) -> Size:
    """Where a slice starts. If that is past the end, the slice is empty and it does not matter."""
    return sizes.maximum(_wrapped(start or 0, length), 0)


def _slice_map(x: Tensor, axis: int = 0, start: Any = 0, end: Any = None, step: Size = 1) -> Shape:
    axis = x.axis(axis)
    return x.index({axis: dim(axis) * step + start_of(start, x.shape[axis])})


def _select_map(x: Tensor, axis: int, position: Size) -> Shape:
    axis, kept = x.axis(axis), sizes.dims(x.rank - 1)
    return (*kept[:axis], _wrapped(position, x.shape[axis]), *kept[axis:])


def _diagonal_map(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Shape:
    along = dim(x.rank - 2)
    shifted = {x.axis(first): along + max(-offset, 0), x.axis(second): along + max(offset, 0)}
    others = iter(sizes.dims(x.rank))
    return tuple(shifted[axis] if axis in shifted else next(others) for axis in range(x.rank))


def _rebased(base: Tensor, written: Tensor, index: Shape) -> Tensor | None:
    """The scatter `written`, which is into `base[index]`, as a scatter into `base` itself."""
    node = written.value.made_by(ops.Scatter)
    assert node is not None
    inner = {f"d{axis}": entry for axis, entry in enumerate(node.map)}
    for axis, entry in enumerate(node.map):
        if entry in [sizes.symbol(f"i{k}") for k in range(len(node.indices))]:
            # An index operand is checked against its axis, which must stay the same.
            users = zip(index, base.shape, strict=True)
            uses = [(e, n) for e, n in users if f"d{axis}" in sizes.symbols(e)]
            if uses != [(dim(axis), written.shape[axis])]:
                return None
    ranges = sizes.dim_ranges(node.source.shape)
    return _moved(node, base, [sizes.substitute(entry, inner, ranges) for entry in index])


def _moved(scatter: ops.Scatter, base: Tensor, index: Sequence[Size]) -> Tensor:
    """The same write into `base`. Unless an effect lies between, it takes over the checks."""
    b = base.b
    moved = b.scatter(base.value, scatter.source, scatter.indices, index, scatter.combine)
    between = itertools.takewhile(lambda node: node is not scatter, reversed(b.graph.nodes))
    is_checked = moved.node is not None and moved.node is not scatter and moved.node.may_fail
    if is_checked and not any(node.has_effects for node in between):
        scatter.may_fail = False
    return base.wrap(moved)


def put(base: Tensor, source: Tensor, index: Shape) -> Tensor:
    """`base`, with `source` in the place of `base[index]`."""
    source = source.to(base.dtype)
    window, node = base.view(source.shape, index).value, source.value.node
    if window is base.value:
        return source
    # A write through a view of a view touches only the elements of the inner one.
    is_nested = isinstance(node, ops.Scatter) and node.base is window
    if is_nested and (moved := _rebased(base, source, index)) is not None:
        return moved
    return base.wrap(base.b.scatter(base.value, source.value, [], index))


def _checked(x: Tensor, axis: int, position: Size, shape: Shape) -> tuple[list[Value], Shape]:
    """The index operands and the map of a select. A position that data gives must be checked."""
    axis, index = x.axis(axis), _select_map(x, axis, position)
    if sizes.symbols(position) <= x.b.graph.hints.keys() or 0 in shape:
        return [], index
    return [x.b.iota(index[axis], shape)], (*index[:axis], sizes.symbol("i0"), *index[axis + 1 :])


@rule("select")
def _select(c: Context, x: Tensor, axis: int, position: Size) -> Tensor:
    indices, index = _checked(x, axis, position, c.shape)
    return c.wrap(c.b.gather(x.value, indices, index)) if indices else x.view(c.shape, index)


@rule("select_scatter")
def _select_scatter(c: Context, x: Tensor, source: Tensor, axis: int, position: Size) -> Tensor:
    indices, index = _checked(x, axis, position, source.shape)
    if not indices:
        return put(x, source, index)
    return c.wrap(c.b.scatter(x.value, source.to(x.dtype).value, indices, index))


@rule("slice_backward")
def _slice_backward(
    c: Context, grad: Tensor, shape: Any, axis: int, start: Any, end: Any, step: Size
) -> Tensor:
    axis = grad.axis(axis)
    first = start_of(start, c.shape[axis])
    if step == 1:
        return grad.pad(c.shape, grad.index({axis: dim(axis) - first}))
    entries = grad.index({axis: dim(axis) // step - first // step})
    # Of each `step` neighbours only one has a place, along a further axis of size 1.
    return grad.reshape((*grad.shape, 1)).pad(c.shape, (*entries, dim(axis) % step - first % step))


@rule("select_backward")
def _select_backward(c: Context, grad: Tensor, shape: Any, axis: int, position: Size) -> Tensor:
    axis %= len(c.shape)
    grad = grad.reshape((*grad.shape[:axis], 1, *grad.shape[axis:]))
    return grad.pad(c.shape, grad.index({axis: dim(axis) - _wrapped(position, c.shape[axis])}))


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(c: Context, x: Tensor, lengths: Any, axis: int = 0) -> Results:
    axis, parts = x.axis(axis), []
    start: Size = 0
    for var in filter(None, c.op.results):
        parts.append(x.slice(axis, start, var.shape[axis]))
        start += var.shape[axis]
    return parts


@rule("unbind")
def _unbind(c: Context, x: Tensor, axis: int = 0) -> Results:
    return [x.view(c.shape, _select_map(x, axis, i)) for i in range(len(c.op.results))]


def _unfold_map(x: Tensor, axis: int, size: Size, step: Size) -> Shape:
    return x.index({x.axis(axis): dim(x.axis(axis)) * step + dim(x.rank)})


def accumulate(base: Tensor, source: Tensor, index: Shape, colliding: Sequence[int]) -> Tensor:
    """Add `source` into `base[index]`. Only `colliding` entries send several elements to one."""
    indices = [base.b.iota(index[axis], source.shape) for axis in colliding]
    named = {axis: sizes.symbol(f"i{k}") for k, axis in enumerate(colliding)}
    index = tuple(named.get(axis, entry) for axis, entry in enumerate(index))
    return base.widen().scatter(source, indices, index, "add")


@rule("unfold_backward")
def _unfold_backward(c: Context, grad: Tensor, shape: Any, axis: int, *args: Size) -> Tensor:
    base = c.full(0)
    if not base.rank:
        return grad.widen().sum(range(grad.rank))
    return accumulate(base, grad, _unfold_map(base, axis, *args), [base.axis(axis)])


short_rules(
    {
        _RESHAPES: lambda c, x, *_: reshape_written(x, c.shape),
        "expand": lambda c, x, *_: x.broadcast(c.shape),
        "prims.broadcast_in_dim": lambda c, x, _, axes: x.view(c.shape, [dim(a) for a in axes]),
        "narrow": lambda c, x, axis, start, length: x.view(c.shape, _slice_map(x, axis, start)),
        "unfold": lambda c, x, *args: x.view(c.shape, _unfold_map(x, *args)),
        "slice": lambda c, x, *args: x.view(c.shape, _slice_map(x, *args)),
        "slice_scatter": lambda c, x, source, *args: put(x, source, _slice_map(x, *args)),
        "diagonal": lambda c, x, *args: x.view(c.shape, _diagonal_map(x, *args)),
        "diagonal_scatter": lambda c, x, source, *args: put(x, source, _diagonal_map(x, *args)),
        "diagonal_backward": lambda c, grad, shape, *args: put(
            c.full(0), grad, _diagonal_map(c.full(0), *args)
        ),
    }
)
