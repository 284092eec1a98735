"""Lets a CPU's vectors run on past short fastest axes, into the one beside them.

A channels-last GroupNorm sees N x pixels x groups x 4. A nest merges the last two axes only if all
its operands treat them as one, and if it reduces both or neither. So small operands are repeated
in memory along the whole *run* of axes that it takes to fill a few vectors, and a reduction leaves
those axes to a second stage.
"""

from collections.abc import Collection, Sequence

from ..dialects import ops, sizes
from ..dialects.builder import Builder
from ..dialects.graph import Graph, Node, Value
from ..dialects.machines import Cpu
from .analysis import layout
from .analysis.layout import Order

_LONGEST_RUN = 4  # vectors, beyond which a masked one at the end hardly shows
_LONGEST_KEPT = 4096  # elements of a run whose sums stay in the first cache
_LEAST_REUSE = 16  # of each element of a repeated operand, so that writing it does not show


def run_of(graph: Graph, node: Node, ends: Collection[int]) -> Order:
    """The fastest axes of a large nest, slowest first, that make a run. It may be empty.

    Some reduction's loops end at the axes `ends` in any case, so the run does too.
    """
    machine, (shape, order) = graph.target.machine, layout.iteration(graph, node)
    if not isinstance(machine, Cpu) or graph.estimate(sizes.product(shape)) < machine.small_nest:
        return ()
    moving = tuple(axis for axis in order if shape[axis] != 1)
    for count in range(1, len(moving)):
        length = sizes.product(shape[axis] for axis in moving[-count:])
        is_long = graph.estimate(length) >= _LONGEST_RUN * machine.lanes
        if is_long or graph.estimate(length) % machine.lanes == 0 or moving[-count] in ends:
            return moving[-count:]
    return moving[-1:]


def broken_runs(graph: Graph) -> set[Value]:
    """What is computed from windows or lookups. Its nest's axes stay apart, whatever it reads."""
    found = set[Value]()
    for node in graph.nodes:
        if node.role not in ("view", "compute") or not node.inputs:
            continue
        is_large = graph.estimate(node.inputs[0].numel) >= graph.target.machine.reuse_bytes // 4
        is_window = isinstance(node, ops.Indexed) and layout.under_views(node.output)[1] is None
        is_irregular = is_large and (is_window or isinstance(node, ops.Pad | ops.Gather))
        if is_irregular or not found.isdisjoint(node.inputs):
            found.add(node.output)
    return found


def first_stage(graph: Graph, node: ops.Reduce, ends: Collection[int] = ()) -> ops.Reduce:
    """The reduction without the axes of its run, if it keeps some of them and reduces others."""
    run, shape = run_of(graph, node, ends), list(node.output.shape)

    def count(axes: Order) -> int:
        return graph.estimate(sizes.product(node.input.shape[axis] for axis in axes))

    while run:
        axes = tuple(axis for axis in node.axes if axis not in run)
        if count(axes) >= _LEAST_REUSE and count(run) <= _LONGEST_KEPT:
            break
        run = run[1:]
    if set(run).isdisjoint(node.axes) or set(run) <= set(node.axes):
        return node
    for axis in run:
        shape[axis] = node.input.shape[axis]
    first = node.clone(node.inputs, [Value(tuple(shape), y.dtype) for y in node.outputs])
    first.axes = axes
    return first


def with_suited_operands(
    b: Builder, node: ops.Elementwise, inputs: list[Value], ends: Collection[int]
) -> Sequence[Value] | None:
    """The node, if a small operand neither stays nor steps evenly along the run."""
    graph, shape, run = b.graph, node.output.shape, run_of(b.graph, node, ends)
    order = layout.iteration(graph, node)[1]

    def suited(x: Value, run: Order) -> Value:
        base, where = layout.under_views(x)
        if not run or where is None or isinstance(base.node, ops.Constant | ops.Iota):
            return x
        length = sizes.product(shape[axis] for axis in run)
        if where.flat(run) in (((length, 0),), ((length, 1),)):
            return x
        moves = [any(stride != 0 for _, stride in runs) for runs in where.axes]
        still = [axis for axis in range(x.rank) if not moves[axis] and axis not in run]
        if graph.estimate(sizes.product(shape[axis] for axis in still)) < _LEAST_REUSE:
            return suited(x, run[1:])
        for axis in still:
            x = b.slice(x, axis, 0, 1)
        return b.broadcast(b.place(x, sizes.dense_strides(x.shape, order)), shape)

    found = [suited(x, run) for x in inputs]
    return None if found == inputs else b.copy(node, found)
