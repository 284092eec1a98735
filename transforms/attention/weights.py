"""Reads the weights of a chain as a product of factors, of which a softmax makes two."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from ...dialects import ops, sizes
from ...dialects.builder import constant_of
from ...dialects.graph import Value
from ..analysis import layout
from .chains import Chain, NotAttention, is_step, only_relabels


def is_fn(value: Value, name: str) -> ops.Elementwise | None:
    node = value.made_by(ops.Elementwise)
    return node if node and node.fn == name else None


def bare(value: Value, bits: int = 0) -> Value:
    """The value under reshapes of the batch, and under casts to floats of at least `bits`."""
    while node := value.node:
        is_float_cast = (
            isinstance(node, ops.Cast) and node.input.dtype.is_float and value.dtype.is_float
        )
        is_wide_cast = is_float_cast and value.dtype.bits >= bits
        if not (is_wide_cast or (node.role == "view" and is_step(node))):
            break
        value = node.inputs[0]
    return value


def factors(value: Value, bits: int = 0) -> list[Value]:
    found, pending = [], [value]
    while pending:
        value = bare(pending.pop(), bits)
        if node := is_fn(value, "mul"):
            pending += node.inputs
        else:
            found.append(value)
    return found


def row_value(value: Value) -> Value | None:
    """What `value` repeats for every key, if it is such a broadcast."""
    view = value.made_by(ops.View)
    if view is None or view.input.shape != (*value.shape[:-1], 1):
        return None
    pairs = zip(sizes.dims(value.rank), view.input.shape, strict=True)
    return view.input if view.map == tuple(0 if n == 1 else d for d, n in pairs) else None


class Softmax(NamedTuple):
    """Weights that are a softmax, times `others` that do not depend on the scores."""

    others: list[Value]
    has_zeros: bool  # for rows whose logits are all -inf


def as_softmax(chain: Chain, weights: Value, softmax: ops.Reduce) -> Softmax | None:
    (peak, total), others, has_zeros = softmax.outputs, [], False
    bits = weights.dtype.bits  # a rounding to fewer is not for the product's sake
    pending, found = factors(weights, bits), Counter[str]()
    while pending:
        value = pending.pop()
        row, choice, power = row_value(value), is_fn(value, "where"), is_fn(value, "exp")
        if choice and zeroed_peak(choice) is peak:
            has_zeros = True
            pending += factors(choice.inputs[2], bits)
        elif power and (gap := is_fn(power.inputs[0], "sub")) and gap.inputs[0] is softmax.input:
            found["exp" if row_value(gap.inputs[1]) is peak else "other"] += 1
        elif row and (ratio := is_fn(row, "div")) and ratio.inputs[1] is total:
            found["share" if constant_of(ratio.inputs[0]) == 1 else "other"] += 1
        elif value in chain.values:
            return None
        else:
            others.append(value)
    return Softmax(others, has_zeros) if found == Counter(["exp", "share"]) else None


def zeroed_peak(choice: ops.Elementwise) -> Value | None:
    """The `peak` of `where(peak == -inf, 0, weights)`."""
    row = row_value(choice.inputs[0])
    test = is_fn(row, "eq") if row and constant_of(choice.inputs[1]) == 0 else None
    return test.inputs[0] if test and constant_of(test.inputs[1]) == -float("inf") else None


def gradient_under(chain: Chain, row_sum: ops.Reduce, weights: Value, rows: Value) -> Value:
    """The `dO` for which a sum over keys is `(dO * O).sum(-1)`, where `O = weights @ rows`.

    A softmax's gradient needs the sum of `weights * (dO @ rows.mT)`, which is that.
    """
    own = factors(row_sum.input)
    for product in chain.scores:
        if product.output not in own or product.addend or product.alpha != 1:
            continue
        rest = Counter(map(_identity, own)) - Counter([_identity(product.output)])
        if rest == Counter(map(_identity, factors(weights))) and _is_transposed(product.rhs, rows):
            return product.lhs
    raise NotAttention("its backward has a sum over keys that is no softmax's")


def _identity(value: Value) -> Hashable:
    """Equal for a dropout's factor and its copy in the backward, which a checkpoint keeps apart."""
    node = is_fn(value, "where")
    if node and all(x.made_by(ops.Constant) for x in node.inputs[1:]):
        return node.inputs[0], *map(_identity, node.inputs[1:])
    return value if constant_of(value) is None else repr(constant_of(value))


def _is_transposed(a: Value, b: Value) -> bool:
    if (view := a.made_by(ops.View)) and view.input is b:
        return a.rank == b.rank and only_relabels(view, is_turned=True)
    (first, where), (second, other) = layout.under_views(a), layout.under_views(b)
    if first is not second or where is None or other is None or a.rank != b.rank:
        return False
    *batch, rows, columns = where.axes
    return where._replace(axes=(*batch, columns, rows)) == other
