"""Operators that address memory, turned into index maps on the tensor that owns it.

Take a 4x6 tensor with strides (15, 2), and a window of size 3, stride 17 and offset 4. Since
17 = 1*15 + 1*2 and 4 = 0*15 + 2*2, element d0 of the window is element (d0, d0 + 2).
"""

from typing import Any

from ....dialects import sizes
from ....dialects.sizes import Shape, Size
from ....dialects.torch_ir import Unsupported, Var
from ...analysis import layout
from ..rules import Context, rule
from ..tensor import Decline, Tensor
from .views import put, reshape_written

_Window = tuple[list[int], Shape, Shape]  # `x.permute(order).reshape(lengths)[index]`


def _digits(position: Size, strides: Shape) -> list[Size] | None:
    """`position` as so many steps of each stride, the longest first."""
    found: list[Size] = []
    for stride in strides:
        if isinstance(position, int) and isinstance(stride, int):
            found.append(position // stride if stride else 0)
        else:
            terms = (sizes.Expr({m: n}) if m else n for m, n in sizes.terms(position).items())
            whole = sizes.exact_div(position, stride)
            found.append(whole or sum((sizes.exact_div(t, stride) or 0 for t in terms), start=0))
        position -= found[-1] * stride
    return found if position == 0 else None


def _index(steps: Shape, strides: Shape, offset: Size) -> Shape | None:
    """The map of a window with `strides` and `offset` into axes whose strides are `steps`."""
    rows = [row for n in (*strides, offset) if (row := _digits(n, steps)) is not None]
    if len(rows) <= len(strides):
        return None
    return tuple(
        sizes.dot((*sizes.dims(len(strides)), 1), each) for each in zip(*rows, strict=True)
    )


def _locate(c: Context, shape: Shape, strides: Shape, offset: Size, sure: bool) -> _Window | None:
    """The window among the elements of the first operand.

    Unless `sure`, it need only be inside at the traced sizes: torch guards on the storage's size.
    """
    var: Var = c.op.args[0]
    estimate, ranges = c.b.graph.estimate, sizes.dim_ranges(shape)
    order = sorted(range(len(var.shape)), key=lambda axis: -estimate(var.strides[axis]))
    lengths, steps = (tuple(side[axis] for axis in order) for side in (var.shape, var.strides))
    own = tuple(0 if n == 1 else step for n, step in zip(lengths, steps, strict=True))
    strides = tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
    runs = layout.coalesce(zip(lengths, own, strict=True))  # neighbours without a gap become one
    merged = tuple(n for n, _ in runs), tuple(step for _, step in runs)
    candidates = {False: (lengths, own), True: merged}
    for is_last, (lengths, steps) in candidates.items():
        if (index := _index(steps, strides, offset)) is None:
            continue
        ends = [(*sizes.bounds(entry, ranges), n) for entry, n in zip(index, lengths, strict=True)]
        if any(low is None or high is None for low, high, _ in ends):
            continue
        spare = [gap for low, high, n in ends for gap in (low or 0, n - 1 - (high or 0))]
        is_likely = is_last and not sure and all(estimate(gap) >= 0 for gap in spare)
        if is_likely or all(map(sizes.is_nonnegative, spare)):
            return order, lengths, index
    return None


@rule("as_strided")
def _as_strided(c: Context, x: Tensor, shape: Shape, strides: Shape, offset: Any = None) -> Tensor:
    if 0 in shape:
        return c.full(0)
    # A clone of an argument is that argument's value too, but may lie otherwise in memory.
    is_argument = x.value.node is None and x.value.strides == c.op.args[0].strides
    offset = 0 if offset is None else offset - c.op.args[0].offset
    if window := _locate(c, shape, strides, offset, sure=is_argument):
        order, lengths, index = window
        return x.permute(order).reshape(lengths).view(shape, index)
    if not is_argument:
        raise Unsupported("cannot read outside the elements of a computed tensor", c.op.loc)
    return c.wrap(c.b.alias(x.value, shape, strides, offset))  # its storage goes on outside it


@rule("as_strided_scatter")
def _as_strided_scatter(
    c: Context, x: Tensor, source: Tensor, shape: Shape, strides: Shape, offset: Any = None
) -> Tensor:
    if 0 in shape:
        return x
    offset = 0 if offset is None else offset - c.op.args[0].offset
    window = _locate(c, shape, strides, offset, sure=False)
    if window is None:
        raise Unsupported("cannot write outside the elements of an argument", c.op.loc)
    order, lengths, index = window
    back = [order.index(axis) for axis in range(x.rank)]
    if lengths == tuple(x.shape[axis] for axis in order):
        return put(x, source, tuple(index[axis] for axis in back))
    stored = x.permute(order)
    return reshape_written(put(stored.reshape(lengths), source, index), stored.shape).permute(back)


@rule("resize")
def _resize(c: Context, x: Tensor, shape: Shape, memory_format: Any = None) -> Tensor:
    order, target = c.op.args[0].order, c.result.order
    if order is None or target is None or c.result.offset != 0:
        raise Decline
    position = sizes.dot(sizes.dims(len(c.shape)), c.result.strides)
    return x.permute(order).reshape([x.value.numel]).pad(c.shape, [position])
