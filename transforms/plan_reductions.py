import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..dialects import dtypes, ops, sizes
from ..dialects.builder import Builder, rewrite
from ..dialects.graph import Graph, Node, Value
from ..dialects.sizes import Shape, Size
from . import assign_layouts, short_runs
from .analysis import layout
from .analysis.costs import CostModel
from .base import GraphPass


@dataclass(frozen=True)
class PlanReductions(GraphPass):
    """Decide how many sweeps and stages each reduction takes.

    It needs layouts. A reduction with few results, or across the slow axes of its operand, is split
    into a `partial` one that runs in parallel and a small one that finishes it:

        %s = "melt.reduce"(%x) {axes = [0]} : (tensor<4096x768xf32>) -> tensor<1x768xf32>
    becomes
        %p = "melt.reduce"(%x) {axes = [0], partial} : (...) -> tensor<64x1x768xf32>
        %s = "melt.reduce"(%p) {axes = [0]} : (...) -> tensor<1x1x768xf32>

    Welford's variance and the online softmax take one sweep over a row, and stay for long rows.
    Over a short one, which is still in the cache the second time, they become two plain sweeps.

    On a CPU, vectors should not end with short fastest axes, such as the channels of a group in a
    channels-last GroupNorm. So those axes are left to the second stage, and what is broadcast along
    them is repeated in memory.
    """

    name = "plan-reductions"

    def transform(self, graph: Graph) -> Graph:
        costs, widest = CostModel(graph), _widest_uses(graph)

        def is_spread(node: ops.Reduce) -> bool:
            return max(widest[y] for y in node.outputs) >= graph.estimate(node.input.numel)

        ends, broken = defaultdict[Shape, set[int]](set), short_runs.broken_runs(graph)
        for node in graph.nodes:
            if isinstance(node, ops.Scan) or (
                isinstance(node, ops.Reduce)
                and is_spread(node)
                and short_runs.first_stage(graph, node) is node
            ):
                ends[node.input.shape].update(_first_of_each_band(graph, node))

        def rule(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
            if isinstance(node, ops.Elementwise):
                own = range(node.output.rank) if node.output in broken else ends[node.output.shape]
                return short_runs.with_suited_operands(b, node, inputs, own)
            if not isinstance(node, ops.Reduce) or node.partial:
                return None
            (x,), kind, axes = inputs, node.kind, node.axes
            length = sizes.product(x.shape[axis] for axis in axes)
            is_second_stage = isinstance(x.node, ops.Reduce) and x.node.partial
            is_whole = is_second_stage or 0 in x.shape
            first = node if is_whole else short_runs.first_stage(graph, node, ends[x.shape])
            if (
                not is_whole
                and (parts := costs.reduction_parts(first, is_spread(node))) is not None
            ):
                types = [Value((parts, *y.shape), y.dtype) for y in first.outputs]
                partial = b.add(ops.Reduce([x], types, kind=kind, axes=first.axes, partial=True))
                rest = [0, *(axis + 1 for axis in axes if axis not in first.axes)]
                finished = _finish(b, kind, partial, rest, length)
                return [b.reshape(y, node.output.shape) for y in finished]
            if first is not node:
                stage = [b.reshape(y, (1, *y.shape)) for y in b.reduce(kind, x, first.axes)]
                rest = [axis + 1 for axis in axes if axis not in first.axes]
                return [
                    b.reshape(y, node.output.shape) for y in _finish(b, kind, stage, rest, length)
                ]
            if kind in _TWO_PASS and graph.estimate(length) <= costs.machine.two_pass_row:
                return _TWO_PASS[kind](b, x, axes, length)
            return b.reduce(kind, x, axes)

        result = rewrite(graph, rule)
        assign_layouts.propagate(result)
        return result


def _first_of_each_band(graph: Graph, node: ops.Reduce | ops.Scan) -> list[int]:
    shape, order = layout.iteration(graph, node)
    pairs = itertools.pairwise(axis for axis in order if shape[axis] != 1)
    return [inner for outer, inner in pairs if (outer in node.axes) != (inner in node.axes)]


def _widest_uses(graph: Graph) -> Counter[Value]:
    """For each value, the most elements of a tensor that kernels compute from it."""
    widest = Counter[Value]()
    for node in reversed(graph.nodes):
        if node.role in ("view", "compute"):
            reached = max(widest[node.output], graph.estimate(node.output.numel))
            for x in node.inputs:
                widest[x] = max(widest[x], reached)
    return widest


def _count(b: Builder, length: Size, like: Value) -> Value:
    if isinstance(length, int):
        return b.constant(length, like.shape, like.dtype)
    return b.cast(b.iota(length, like.shape, dtypes.I64), like.dtype)


def _centred(b: Builder, x: Value, centre: Value) -> Value:
    return b.elementwise("sub", x, b.broadcast(centre, x.shape))


def _variance_in_two(b: Builder, x: Value, axes: Sequence[int], length: Size) -> list[Value]:
    """The corrected two-pass algorithm: the gaps add up to what rounding took from the mean.

    In a constant row they are equal and have few bits, so the correction is exact.
    """
    (total,) = b.reduce("sum", x, axes)
    count = _count(b, length, total)
    rough = b.elementwise("div", total, count)
    gap = _centred(b, x, rough)
    (excess,) = b.reduce("sum", gap, axes)
    (squares,) = b.reduce("sum", b.elementwise("mul", gap, gap), axes)
    error = b.elementwise("div", excess, count)
    # The gap from an infinite mean is NaN, and that mean needs no correction.
    is_number = b.elementwise("eq", error, error)
    mean = b.elementwise("where", is_number, b.elementwise("add", rough, error), rough)
    squares = b.elementwise("fma", b.elementwise("neg", excess), error, squares)
    is_negative = b.elementwise("lt", squares, 0)  # where the squares have underflowed
    return [mean, b.elementwise("where", is_negative, 0, squares), count]


def _softmax_in_two(b: Builder, x: Value, axes: Sequence[int], length: Size) -> list[Value]:
    (peak,) = b.reduce("max", x, axes)
    return [peak, *b.reduce("sum", b.elementwise("exp", _centred(b, x, peak)), axes)]


_TWO_PASS = {"welford": _variance_in_two, "softmax": _softmax_in_two}


def _finish(
    b: Builder, kind: str, parts: list[Value], axes: list[int], length: Size
) -> list[Value]:
    if kind == "softmax":
        peaks, sums = parts
        (peak,) = b.reduce("max", peaks, axes)
        scaled = b.elementwise("mul", sums, b.elementwise("exp", _centred(b, peaks, peak)))
        return [peak, *b.reduce("sum", scaled, axes)]
    if kind != "welford":
        return b.reduce(kind, parts[0], axes)
    # The means are averaged as distances from the first, so that equal ones are kept exactly.
    means, squares, counts = parts
    first = means
    for axis in axes:
        first = b.slice(first, axis, 0, 1)
    (total,) = b.reduce("sum", b.elementwise("mul", _centred(b, means, first), counts), axes)
    count = _count(b, length, total)
    mean = b.elementwise("add", first, b.elementwise("div", total, count))
    gap = _centred(b, means, mean)
    spread = b.elementwise("fma", b.elementwise("mul", gap, counts), gap, squares)
    return [mean, *b.reduce("sum", spread, axes), count]
