"""Lets a CPU's vectors run on past a short fastest axis, into the one beside it.

A channels-last GroupNorm sees N x pixels x groups x 4. A nest merges the last two axes only if all
its operands treat them as one, and if it reduces both or neither.
"""

from collections.abc import Sequence

from ..dialects import ops, sizes
from ..dialects.builder import Builder
from ..dialects.graph import Graph, Node, Value
from ..dialects.machines import Cpu
from .analysis import layout
from .analysis.layout import Order

_LONGEST_RUN = 4  # vectors, beyond which a masked one at the end hardly shows
_LEAST_REUSE = 16  # of each element of a repeated operand, so that writing it does not show


def _moving_axes(graph: Graph, node: Node) -> Order | None:
    """Those of a large nest, slowest first, if the fastest is short."""
    machine, (shape, order) = graph.target.machine, layout.iteration(graph, node)
    moving = tuple(axis for axis in order if shape[axis] != 1)
    if not isinstance(machine, Cpu) or len(moving) < 3:
        return None
    run, numel = shape[moving[-1]], graph.estimate(sizes.product(shape))
    is_short = isinstance(run, int) and run < _LONGEST_RUN * machine.lanes and run % machine.lanes
    return moving if is_short and numel >= machine.small_nest else None


def first_stage(graph: Graph, node: ops.Reduce) -> ops.Reduce:
    """The reduction without its short fastest axis, if the next is kept and another is reduced."""
    moving = _moving_axes(graph, node)
    if moving is None:
        return node
    *_, outer, beside, fastest = moving
    if beside in node.axes or not (outer in node.axes and fastest in node.axes):
        return node
    shape = list(node.output.shape)
    shape[fastest] = node.input.shape[fastest]
    first = node.clone(node.inputs, [Value(tuple(shape), y.dtype) for y in node.outputs])
    first.axes = tuple(axis for axis in node.axes if axis != fastest)
    return first


def with_wide_operands(
    b: Builder, node: ops.Elementwise, inputs: list[Value]
) -> Sequence[Value] | None:
    """The node, if a small operand moves along the second fastest axis but not the fastest."""
    if (moving := _moving_axes(b.graph, node)) is None:
        return None
    shape, (*_, beside, fastest) = node.output.shape, moving

    def widened(x: Value) -> Value:
        base, where = layout.under_views(x)
        if where is None or isinstance(base.node, ops.Constant | ops.Iota):
            return x
        moves = [any(stride != 0 for _, stride in runs) for runs in where.axes]
        count = b.graph.estimate(where.distinct * shape[fastest])
        if moves[fastest] or not moves[beside] or _LEAST_REUSE * count > b.graph.estimate(x.numel):
            return x
        for axis in moving[:-1]:
            if not moves[axis]:
                x = b.slice(x, axis, 0, 1)
        order = layout.iteration(b.graph, node)[1]
        return b.broadcast(b.place(x, sizes.dense_strides(x.shape, order)), shape)

    found = list(map(widened, inputs))
    return None if found == inputs else b.copy(node, found)
