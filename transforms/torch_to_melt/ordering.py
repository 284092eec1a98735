"""`topk` and `sort` of short rows on a CPU, as reductions with no branch.

Both compare *keys*: integers in the order of the elements, with NaN above all and -0 equal to 0.
The values are then looked up by the positions, so that they keep every bit.

Unless a sort is stable, eager leaves the order of equal elements to the C++ library. So a kernel
also notes the rows that have any, and the runtime has ATen order those.
"""

from collections.abc import Sequence

from ...dialects import dtypes, ops, sizes, table
from ...dialects.graph import Tagged
from ...dialects.machines import Cpu
from ...dialects.sizes import Size
from .rules import Context, rule
from .tensor import Decline, Tensor, dim, fn, positions, where


def _keys(x: Tensor, is_reversed: bool) -> Tensor:
    """The bits of a float's magnitude grow with it, so they need only be given its sign."""
    integer = dtypes.I64 if x.dtype.bits == 64 else dtypes.I32
    if x.dtype.is_float:
        x = x.widen()
        magnitude = x.bitcast(integer) & integer.highest
        keys = where(x.ne(x), integer.highest, where(x < 0, -magnitude, magnitude))
    elif x.dtype.kind == "unsigned" and x.dtype.bits >= 32:
        raise Decline
    else:
        keys = x.to(integer)
    return ~keys if is_reversed else keys


def _row(c: Context, x: Tensor, axis: int) -> tuple[Cpu, int, int]:
    """The machine, the axis and its length."""
    machine = c.machine
    if not isinstance(machine, Cpu) or not x.rank or 0 in x.shape:
        raise Decline
    length = x.shape[x.axis(axis)]
    if not isinstance(length, int):
        raise Decline
    return machine, x.axis(axis), length


def _with_values(x: Tensor, axis: int, indices: Tensor) -> Sequence[Tensor]:
    with x.b.unchecked():
        values = x.b.gather(x.value, [indices.value], x.index({axis: sizes.symbol("i0")}))
    return x.wrap(values), indices


@rule("topk")
def _topk(
    c: Context, x: Tensor, count: Size, axis: int, largest: bool, is_sorted: bool
) -> Sequence[Tensor]:
    """Each round finds the greatest key that is left, and then the first position that has it.

    One more round shows whether the last that is taken has an equal.
    """
    machine, axis, length = _row(c, x, axis)
    if not isinstance(count, int) or not 0 < count <= min(length, machine.most_selected):
        raise Decline
    if x.dtype is dtypes.BOOL or not (is_sorted or count == 1):
        raise Decline
    if count > 1 and length > machine.longest_selection * machine.lanes * count:
        raise Decline
    keys, position = _keys(x, not largest), positions(c.b, dim(axis), x.shape)
    lowest, chosen = keys.dtype.lowest, []
    peak, is_tied = keys.reduce("max", [axis]), c.lift(False, dtypes.BOOL)
    for number in range(1, count + 1):
        chosen.append(where(keys.eq(peak), position, length).reduce("min", [axis]))
        if number < length:  # a key that is as low as a struck one counts as a tie
            keys, last = where(position.eq(chosen[-1]), lowest, keys), peak
            peak = keys.reduce("max", [axis])
            is_tied = is_tied | peak.eq(last) | peak.eq(lowest)
    indices = c.wrap(c.b.concat([found.to(dtypes.I64).value for found in chosen], axis))
    return _settled(c, x, axis, largest, indices, is_tied.broadcast(peak.shape))


def _settled(
    c: Context, x: Tensor, axis: int, is_descending: bool, indices: Tensor, is_tied: Tensor
) -> Sequence[Tensor]:
    """The values and their indices, which are ATen's own in the rows that are tied."""
    b = c.b
    if isinstance(c.machine, Cpu) and b.graph.estimate(x.value.numel) < c.machine.fewest_settled:
        raise Decline
    operands = [b.place(y.value, sizes.row_major(y.shape)) for y in (indices, is_tied)]
    operands.append(b.place(x.value, c.op.args[0].strides))
    args = (*(Tagged("operand", i) for i in range(3)), c.op.base_name, axis, is_descending)
    call = ops.Call(operands, [operands[0].like()], target=table.SETTLE_TIES, args=args)
    return _with_values(x, axis, c.wrap(b.add(call)[0]))


def _order(c: Context, x: Tensor, axis: int, is_descending: bool) -> Tensor:
    """An element's place is the number of those that go before it."""
    machine, axis, length = _row(c, x, axis)
    if length * max(x.dtype.bytes // 4, 1) > machine.longest_sort * machine.lanes:
        raise Decline
    keys, other = _keys(x, is_descending), dim(axis)
    shape = (*x.shape[:axis], length, *x.shape[axis:])
    rest = sizes.dims(len(shape))
    own = keys.view(shape, (*rest[:axis], *rest[axis + 1 :]))
    others = keys.view(shape, (*rest[: axis + 1], *rest[axis + 2 :]))
    is_earlier = positions(c.b, other, shape) < positions(c.b, dim(axis + 1), shape)
    goes_before = fn("or", others < own, others.eq(own) & is_earlier)
    places = goes_before.to(dtypes.I32).sum([axis]).reshape(x.shape)
    position = c.wrap(c.b.iota(other, x.shape))
    blank, entries = c.lift(0, dtypes.I64).broadcast(x.shape), x.index({axis: sizes.symbol("i0")})
    with c.b.unchecked():
        return blank.scatter(position, [places.value], entries, "set")


@rule("sort.default")
def _sort(c: Context, x: Tensor, axis: int, is_descending: bool) -> Sequence[Tensor]:
    if not x.dtype.is_float or x.dtype.bits < 32:  # most rows would be tied
        raise Decline
    order, axis = _order(c, x, axis, is_descending), x.axis(axis)
    keys, gaps = _keys(_with_values(x, axis, order)[0], False), x.shape[axis] - 1
    is_tied = keys.slice(axis, 0, gaps).eq(keys.slice(axis, 1, gaps)).reduce("max", [axis])
    return _settled(c, x, axis, is_descending, order, is_tied)


@rule("sort.stable")
def _stable_sort(
    c: Context, x: Tensor, is_stable: bool | None, axis: int, is_descending: bool
) -> Sequence[Tensor]:
    if not is_stable:
        return _sort(c, x, axis, is_descending)
    order = _order(c, x, axis, is_descending)
    return _with_values(x, x.axis(axis), order)
