"""The interval in which each element of a correct kernel's result must lie.

A fixed tolerance is both too loose and too tight. An exact kernel should give the reference's very
bits, while a sum that cancels, or a comparison with a rounded mean, may rightly come out otherwise.
So this runs the reference on intervals. They start as points, and only a reduction, a matrix
product or an approximated function widens them, by the error that it is allowed.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...dialects import ops, table
from ...dialects.graph import Graph, Node, Value
from ...dialects.machines import Cpu, Machine
from ...dialects.ops.indexing import COMBINATIONS
from . import convolutions, products, reference

ULPS = 8  # of an approximated function; docs/numerics.md has the measured errors
CHAIN = 1024  # the most additions in a row that a cascaded sum is taken to make
FEWEST_KEYS = 48  # in a block of attention that is not its only one


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_APPROXIMATED = frozenset(name for name, row in table.FUNCTIONS.items() if row.is_approximate)
# Over a range, each of these has its extremes at the ends or nearest to zero.
_PIECEWISE_MONOTONE = _names(
    "add sub mul div neg abs minimum maximum copysign lt le gt ge where floor ceil trunc round fma"
    " probability sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sigmoid tanh erf erfc asin acos"
    " atan sinh cosh asinh acosh atanh pow atan2"
)
_JUMPS_AT_ZERO = {"div": [1], "copysign": [1], "pow": [0], "atan2": [0, 1]}  # of these operands


class Interval(NamedTuple):
    """`value` is the reference's. The whole of the type as a range admits NaN as well."""

    value: Tensor
    low: Tensor
    high: Tensor

    @staticmethod
    def point(value: Tensor) -> "Interval":
        return Interval(value, value, value)

    @property
    def is_point(self) -> bool:
        return self.low is self.high

    @property
    def is_wide(self) -> Tensor:
        return (self.low != self.high) & ~self.low.isnan()

    @property
    def is_anything(self) -> Tensor:
        lowest, highest = reference.ends(self.value.dtype)
        return (self.low == lowest) & (self.high == highest)

    def admits(self, x: Tensor) -> Tensor:
        is_same = (x == self.value) | (x.isnan() & self.value.isnan())
        if self.is_point:
            return is_same
        return is_same | ((self.low <= x) & (x <= self.high)) | self.is_anything

    def opened(self, where: Tensor) -> "Interval":
        """Anything is right at `where`, and where just one of the three is NaN."""
        is_nan = self.value.isnan()
        where = where | (self.low.isnan() != is_nan) | (self.high.isnan() != is_nan)
        if not where.any():
            return self
        lowest, highest = reference.ends(self.value.dtype)
        low, high = self.low.masked_fill(where, lowest), self.high.masked_fill(where, highest)
        return Interval(self.value, low, high)

    def widened(self, slack: Tensor, dtype: torch.dtype) -> "Interval":
        slack = slack.nan_to_num(0, 0)  # an infinite result is exact
        low, high = self.low - slack, self.high + slack
        return Interval(self.value.to(dtype), low.to(dtype), high.to(dtype))

    def each(self, function: Callable[[Tensor], Tensor]) -> "Interval":
        if self.is_point:
            return Interval.point(function(self.value))
        return Interval(*map(function, self))


def _precision(dtype: torch.dtype) -> torch.finfo:
    return torch.finfo(torch.promote_types(dtype, torch.float32))


def evaluate(
    body: Graph, operands: Sequence[Tensor], interpreter: reference.Interpreter, machine: Machine
) -> list[Interval]:
    """The results of a fusion's body. A partial operation gives the whole, as its only part."""
    return _run(body, list(map(Interval.point, operands)), interpreter, machine)


def _run(
    body: Graph, operands: list[Interval], interpreter: reference.Interpreter, machine: Machine
) -> list[Interval]:
    values = dict(zip(body.inputs, operands, strict=True))
    last_use: dict[Value, Node | None] = {x: node for node in body.nodes for x in node.inputs}
    last_use.update(dict.fromkeys(body.outputs))
    for node in body.nodes:
        xs = [values[x] for x in node.inputs]
        if isinstance(node, ops.Contract):
            results = [_contract(node, products.bound(node, xs[0], xs[1], machine))]
        elif isinstance(node, ops.Windowed):
            shape = interpreter.shape(node.output.shape[node.partial :])
            results = [_contract(node, convolutions.bound(node, xs[0], xs[1], shape))]
        elif isinstance(node, ops.Attention):
            results = _attention(node, xs, interpreter, machine)
        else:
            results = _step(node, xs, interpreter)
        values.update(zip(node.outputs, results, strict=True))
        for x in {x for x in node.inputs if last_use[x] is node}:
            del values[x]
    return [values[x] for x in body.outputs]


def _step(node: Node, xs: list[Interval], interpreter: reference.Interpreter) -> list[Interval]:
    def plain(*operands: Tensor) -> Any:
        return node.evaluate(interpreter, *operands)

    if isinstance(node, ops.Reduce):
        results = _reduce(node.kind, xs[0], node.axes)
        return [y.each(lambda t: t[None]) for y in results] if node.partial else results
    if isinstance(node, ops.Scan):
        return [_scan(node, xs[0], interpreter)]
    if isinstance(node, ops.Elementwise):
        return [_elementwise(node.fn, *xs)]
    if isinstance(node, ops.Cast):
        return [_cast(plain, xs[0])]
    if isinstance(node, ops.Scatter):
        return [_scatter(node, xs, interpreter)]
    value = plain(*(x.value for x in xs))
    if isinstance(node, ops.Bitcast):  # the bits of a NaN are not defined
        return [Interval.point(value).opened(xs[0].is_wide | xs[0].value.isnan())]
    if all(x.is_point for x in xs):
        return [Interval.point(value)]
    # The rest only move elements.
    moved, indices = (xs[:1], xs[1:]) if isinstance(node, ops.Gather) else (xs, [])
    low, high = (plain(*(x[end] for x in moved), *(i.value for i in indices)) for end in (1, 2))
    return [Interval(value, low, high).opened(_any([i.is_wide for i in indices]))]


def _scan(node: ops.Scan, x: Interval, interpreter: reference.Interpreter) -> Interval:
    """Only a sum of floats may be formed in another order, and that in f64."""
    adding = node.clone(node.inputs)
    adding.kind = "sum"

    def running(t: Tensor) -> Tensor:
        total: Tensor = adding.evaluate(interpreter, t.double())
        return total

    if node.kind == "prod" or not x.value.is_floating_point():
        return Interval.point(node.evaluate(interpreter, x.value)).opened(running(x.is_wide) > 0)
    reach, count = running(x.low.abs().maximum(x.high.abs())), x.value.shape[node.axis]
    slack = reach * torch.finfo(torch.float64).eps * count
    return x.each(running).widened(slack, x.value.dtype).opened(running(x.is_anything) > 0)


def _contract(node: ops.Bilinear, bound: products.Bound) -> Interval:
    dtype = getattr(torch, node.output.dtype.torch)
    if bound.slack is None:
        result = Interval.point(bound.value.to(dtype))
    else:
        result = Interval.point(bound.value).widened(bound.slack, dtype).opened(bound.doubt)
    return result.each(lambda t: t[None]) if node.partial else result


def _attention(
    node: ops.Attention, xs: list[Interval], interpreter: reference.Interpreter, machine: Machine
) -> list[Interval]:
    """As it would be written out. A kernel may skip a masked term that is not finite."""
    total, count = interpreter.dtype(node.body.inputs[0]), 2 * node.scores

    def multiply(lhs: Interval, rhs: Interval) -> Interval:
        given = [Value(tuple(x.value.shape), node.accumulator) for x in (lhs, rhs)]
        product = ops.Contract(given, [Value((), node.accumulator)], chain=lhs.value.shape[-1])
        result = _contract(product, products.bound(product, lhs, rhs, machine))
        return result.opened(~result.value.isfinite())

    scores = list(map(multiply, xs[:count:2], xs[1:count:2]))
    _, *found = _run(node.body, [*scores, *xs[count + len(node.sums) :]], interpreter, machine)
    weights, rest = found[: len(node.sums)], found[len(node.sums) :]
    if node.softmax:
        (logits,) = rest
        peak, whole = _reduce("softmax", logits, [logits.value.dim() - 1])
        gap = _elementwise("sub", logits, peak)
        # Each rise of the peak so far scales what is summed by one more approximated `exp`.
        rises = (ULPS + 2) * (logits.value.shape[-1] / FEWEST_KEYS + 1)
        eps = torch.finfo(total).eps
        rest = [peak, whole.widened(whole.high * rises * eps, total).opened(peak.value.isinf())]
        chances = _elementwise("div", _elementwise("exp", gap), rest[1])
        chances = chances.widened(chances.high * (rises + gap.value.abs()) * eps, total)
        if node.zeros:
            chances = chances.each(lambda t: t.where(peak.value != -torch.inf, 0))
        weights = [_elementwise("mul", chances, weights[0])]
    results = []
    for axis, own, rows, y in zip(node.sums, weights, xs[count:], node.outputs, strict=False):
        if not isinstance(machine, Cpu):  # which rounds each weight, before it divides by the total
            limits = torch.finfo(rows.value.dtype)
            size = own.low.abs().maximum(own.high.abs())
            own = own.widened(size * limits.eps + limits.smallest_normal * limits.eps, total)
        summed = multiply(own if axis == "keys" else own.each(lambda t: t.mT), rows)
        results.append(_cast(functools.partial(Tensor.to, dtype=interpreter.dtype(y)), summed))
    return [*results, *rest]


def _any(masks: Sequence[Tensor]) -> Tensor:
    return masks[0] | _any(masks[1:]) if masks else torch.tensor(False)


def _hull(function: Callable[..., Tensor], xs: Sequence[Interval]) -> Interval:
    """Of `function` at each corner of the operands, and where they are nearest to zero."""
    value = function(*(x.value for x in xs))
    wide = list({id(x): x for x in xs if not x.is_point}.values())
    if not wide:
        return Interval.point(value)
    corners = [*itertools.product(*((x.low, x.high) for x in wide))]
    corners.append(tuple(x.low.maximum(x.high.minimum(x.low.new_zeros(()))) for x in wide))
    low, high, is_mixed = value, value, _any([])
    for corner in corners:
        chosen = dict(zip(map(id, wide), corner, strict=True))
        y = function(*(chosen.get(id(x), x.value) for x in xs))
        low, high = low.minimum(y), high.maximum(y)
        is_mixed = is_mixed | (y.isnan() != value.isnan())
    return Interval(value, low, high).opened(is_mixed)


def _elementwise(name: str, *xs: Interval) -> Interval:
    function, dtype = reference.function(name), xs[-1].value.dtype
    if name in ("fmod", "remainder") and dtype.is_floating_point:
        function = functools.partial(_modulus, name)
    if dtype == torch.bool:  # whose corners are all that there is
        return _hull(function, xs)
    if name in _APPROXIMATED:
        result = _approximated(name, xs)
    elif name in _PIECEWISE_MONOTONE:
        result = _hull(function, xs)
    else:
        result = Interval.point(function(*(x.value for x in xs)))
    if name in ("minimum", "maximum") and dtype.is_floating_point:
        a, b = (x.value for x in xs)
        if (is_tie := (a == b) & (a.signbit() != b.signbit())).any():  # either zero may win
            result = result.widened(is_tie.double() * torch.finfo(dtype).tiny, dtype)
    doubts = list(_undecided(name, xs))
    return result.opened(_any(doubts)) if doubts or not result.is_point else result


def _undecided(name: str, xs: Sequence[Interval]) -> Iterator[Tensor]:
    """Where the corners of the operands do not bound the result."""
    wide = [x for x in xs if not x.is_point]
    if name != "where":
        yield from (x.is_anything for x in wide)
    for x in (xs[i] for i in _JUMPS_AT_ZERO.get(name, ()) if not xs[i].is_point):
        yield x.is_wide & (x.low <= 0) & (x.high >= 0)
    if name in ("eq", "ne"):
        a, b = xs
        if wide and a is not b:
            yield (a.is_wide | b.is_wide) & (a.low <= b.high) & (b.low <= a.high)
    elif name == "copysign":  # the sign of a NaN is not defined
        yield xs[1].value.isnan()
    elif name == "pow" and not xs[1].is_point:
        yield xs[1].is_wide & (xs[0].low < 0)
    elif name not in _PIECEWISE_MONOTONE and name not in ("sin", "cos"):
        yield from (x.is_wide for x in wide)


def _modulus(name: str, a: Tensor, b: Tensor) -> Tensor:
    """Torch's own gives NaN once the quotient overflows."""
    with np.errstate(all="ignore"):
        result = getattr(np, name)(a.double().numpy(), b.double().numpy())
    return torch.as_tensor(result).to(a.dtype)


def _approximated(name: str, xs: Sequence[Interval]) -> Interval:
    function, dtype = reference.function(name), xs[0].value.dtype
    exact, limits = _hull(lambda *ts: function(*(t.double() for t in ts)), xs), _precision(dtype)
    scale = exact.low.abs().maximum(exact.high.abs())
    if name == "fma":  # in f64 the reference rounds the product
        scale = (scale + xs[2].value.abs()) / ULPS
    elif name in ("exp", "exp2", "sigmoid"):  # a GPU rounds the argument as it changes the base
        scale = scale * (1 + xs[0].value.abs().clamp(max=1024) / ULPS)
    slack = ULPS * (limits.eps * scale + limits.tiny)
    if name in ("sin", "cos") and not xs[0].is_point:
        slack = slack + (xs[0].high - xs[0].low).clamp(max=2)
    return exact.widened(slack, dtype)


def _cast(function: Callable[[Tensor], Tensor], x: Interval) -> Interval:
    result = _hull(function, [x])
    doubts = [] if x.is_point or x.value.dtype == torch.bool else [x.is_anything]
    dtype = result.value.dtype
    is_integer = not dtype.is_floating_point and dtype != torch.bool
    if is_integer and (x.value.is_floating_point() or not x.is_point):  # undefined, or it wraps
        lowest, highest = reference.ends(dtype)
        doubts.append(~((x.low.double() > lowest - 1.0) & (x.high.double() < highest + 1.0)))
    return result.opened(_any(doubts)) if doubts else result


def _reduce(kind: str, x: Interval, axes: Sequence[int]) -> list[Interval]:
    def reduced(kind: str, t: Tensor) -> Tensor:
        return reference.reduce(kind, t, axes)[0]

    dtype, count = x.value.dtype, torch.Size(x.value.shape[axis] for axis in axes).numel()
    if kind == "welford":
        (total,) = _reduce("sum", x, axes)
        size = Interval.point(torch.full_like(total.value, count))
        mean = _elementwise("div", total, size.each(lambda n: n.clamp(min=1)))
        gap = _elementwise("sub", x, mean)
        (squares,) = _reduce("sum", _elementwise("mul", gap, gap), axes)
        if count >= 2**24:  # counting in f32 then rounds too
            size = size.widened(size.value * _precision(dtype).eps * CHAIN, dtype)
        return [*(y.opened(~total.value.isfinite()) for y in (mean, squares)), size]
    if kind == "softmax":
        (peak,) = _reduce("max", x, axes)
        (total,) = _reduce("sum", _elementwise("exp", _elementwise("sub", x, peak)), axes)
        return [peak, total.opened(peak.value.isinf())]
    if x.is_point and (kind in ("max", "min") or not dtype.is_floating_point):
        return [x.each(lambda t: reduced(kind, t))]
    doubt = reduced("max", x.is_anything if dtype != torch.bool else torch.zeros_like(x.value))
    if kind == "prod" and not dtype.is_floating_point:
        return [Interval.point(reduced(kind, x.value)).opened(reduced("max", x.is_wide))]
    if kind in ("max", "min") or not dtype.is_floating_point:
        return [x.each(lambda t: reduced(kind, t)).opened(doubt)]
    limits, largest = torch.finfo(dtype), x.low.abs().maximum(x.high.abs()).double()
    if kind == "sum":
        reach = reduced("sum", largest)
        result = x.each(lambda t: reduced("sum", t.double()))
        slack = reach * (limits.eps / 2 * (min(count, CHAIN) + ULPS))
        may_overflow = reduced("sum", largest.nan_to_num(0, 0)) > limits.max
    else:
        result = Interval.point(reduced("prod", x.value.double()))
        slack = reduced("prod", largest) * (1 + limits.eps * count) - result.value.abs()
        slack = 2 * slack + limits.tiny * reduced("prod", largest.clamp(min=1))
        may_overflow = reduced("prod", largest.clamp(min=1)) > limits.max
    return [result.widened(slack, dtype).opened(doubt | may_overflow)]


def merged(kind: str, parts: Sequence[Tensor]) -> list[Tensor]:
    """The results of a partial reduction as one part, however a kernel divided the elements."""
    if kind not in ("welford", "softmax"):
        return reference.reduce(kind, parts[0], [0])

    def total(x: Tensor) -> Tensor:
        return x.sum(0, keepdim=True)

    if kind == "welford":
        means, squares, counts = (part.double() for part in parts)
        mean = total(means * counts) / total(counts).clamp(min=1)
        found = [mean, total(squares + counts * (means - mean) ** 2), total(counts)]
    else:
        peak = parts[0].amax(0, keepdim=True)
        found = [peak, total(parts[1] * (parts[0].double() - peak).exp())]
    return [x.to(parts[0].dtype) for x in found]


def _scatter(node: ops.Scatter, xs: list[Interval], interpreter: reference.Interpreter) -> Interval:
    """Elements that meet may arrive in any order."""
    base, source, *indices = xs
    value = node.evaluate(interpreter, *(x.value for x in xs))
    looked_up = [index.value for index in indices]
    position = node.positions(interpreter, value, node.source, looked_up).reshape(-1)
    dtype = value.dtype

    def put(into: Tensor, items: Tensor, how: str, own: bool = True) -> Tensor:
        flat, items = into.reshape(-1), items.reshape(-1)
        return flat.scatter_reduce(0, position, items, how, include_self=own).view_as(into)

    if node.combine == "set":
        low = put(base.low, source.low, "amin", own=False)
        result = Interval(value, low, put(base.high, source.high, "amax", own=False))
    elif node.combine in ("maximum", "minimum"):
        pairs = zip(base, source, strict=True)
        result = Interval(*(put(a, b, COMBINATIONS[node.combine]) for a, b in pairs))
    elif node.combine == "mul":  # it is formed in order, so only wide factors leave a doubt
        is_wide = put(base.is_wide, source.is_wide, "amax")
        result = Interval(value, value, value).opened(is_wide)
    elif dtype.is_floating_point:
        pairs = zip(base, source, strict=True)
        result = Interval(*(put(a.double(), b.double(), "sum") for a, b in pairs))
        reach = put(base.value.abs().double(), source.value.abs().double(), "sum")
        count = put(torch.zeros_like(reach), torch.ones_like(source.value).double(), "sum")
        result = result.widened(reach * count * torch.finfo(dtype).eps, dtype)
    else:
        low, high = put(base.low, source.low, "sum"), put(base.high, source.high, "sum")
        result = Interval(value, low, high)
    nowhere, is_nan = torch.zeros_like(value, dtype=torch.bool), source.value.isnan()
    doubt = put(nowhere, source.is_anything, "amax")
    doubt |= put(nowhere, is_nan, "amax") & put(nowhere, ~is_nan, "amax")
    return result.opened(doubt | _any([i.is_wide.any() for i in indices]))
