from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...dialects import ops, sizes
from ...dialects.builder import Builder, rewrite
from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Node, Value
from ...dialects.machines import Cpu
from .. import plan_products
from ..analysis import aliases, layout
from ..base import GraphPass


class Packing(NamedTuple):
    """`runtime.bundles.packing` lays a tensor out so."""

    axis: int  # it is cut into panels, and padded to whole ones
    width: int
    group: int  # so many neighbours along the other axis of a matrix lie side by side


@dataclass(frozen=True)
class PackWeights(GraphPass):
    """Take frozen weights in the order in which a CPU's tiles read them, so no kernel packs them.

    It runs before layouts are assigned. The argument becomes a stack of *panels*, each as wide as a
    tile, and its uses read that through a view. `melt.packings` tells the caller how to lay it out.

        @forward(%x, %w: tensor<96x64xf32>)
    becomes
        @forward(%x, %p: tensor<2x64x48xf32>) attributes {melt.packings = [[1, 0, 48, 1]]}
        %w = "melt.view"(%p) {map = ["d0//48", "d1", "d0%48"]}

    A weight stays as it is if anything but products, convolutions and gathers read it, or if dot
    tiles stream it as it lies. A function that has `melt.packings` already gets those, and further
    ones only for what `@prepare` derives: so several functions can share their weights.
    """

    name = "pack-weights"
    only_if = "frozen"

    def transform(self, graph: Graph) -> Graph:
        machine = graph.target.machine
        if graph.frozen is None or not isinstance(machine, Cpu):
            return graph
        packings = {position: Packing(*rest) for position, *rest in graph.packings or ()}
        first_free = 0 if graph.packings is None else len(graph.inputs) - graph.derived
        users = graph.users()
        for position in (i for i in graph.frozen if i >= first_free):
            if packing := _choose(graph, machine, graph.inputs[position], users):
                packings[position] = packing
        views: list[Node] = []
        for position, packing in packings.items():
            if not _fits(graph.inputs[position], packing):
                message = f"cannot lay argument {position} out by the packing {list(packing)}"
                raise Diagnostic(message, graph.loc)
            views.append(_unpacking(graph.inputs[position], packing))
            views[-1].loc, graph.inputs[position] = graph.loc, views[-1].inputs[0]
        graph.nodes = views + graph.nodes
        graph.frozen = None
        graph.packings = tuple((position, *packing) for position, packing in packings.items())
        return rewrite(graph, _join_views)


def _join_views(b: Builder, node: Node, inputs: list[Value]) -> list[Value] | None:
    return [b.view(inputs[0], node.output.shape, node.map)] if isinstance(node, ops.View) else None


def _fits(weight: Value, packing: Packing) -> bool:
    axis, _, group = packing
    if axis >= weight.rank or sizes.symbols(*weight.shape):
        return False
    return group == 1 or (weight.rank == 2 and weight.shape[1 - axis] % group == 0)


def _unpacking(weight: Value, packing: Packing) -> ops.View:
    """It gives the very value that the function had as its argument."""
    (axis, width, group), index, shape = packing, list(sizes.dims(weight.rank)), list(weight.shape)
    along, ranges = index.pop(axis), sizes.dim_ranges(weight.shape)
    index = [sizes.floordiv(along, width, ranges), *index, sizes.mod(along, width, ranges)]
    shape = [sizes.ceildiv(shape.pop(axis), width), *shape, width]
    if group > 1:
        index = [index[0], index[1] // group, index[2], index[1] % group]
        shape = [shape[0], shape[1] // group, shape[2], group]
    weight.strides = sizes.row_major(weight.shape)
    return ops.View([Value(tuple(shape), weight.dtype)], [weight], map=tuple(index))


def _uses(value: Value, users: dict[Value, list[Node]]) -> Iterator[tuple[Node, Value]]:
    """What reads it, and through which view."""
    for user in users[value]:
        if user.role == "view":
            yield from _uses(user.output, users)
        else:
            yield user, value


class _Wish(NamedTuple):
    columns: layout.Runs
    offset: sizes.Size
    packing: Packing  # but for its axis
    gains: bool


def _choose(
    graph: Graph, machine: Cpu, weight: Value, users: dict[Value, list[Node]]
) -> Packing | None:
    is_static = not sizes.symbols(*weight.type_sizes)
    if not (weight.dtype.is_float and is_static and layout.is_dense(graph, weight)):
        return None
    if any(aliases.memory_of(x) is weight for x in graph.outputs):
        return None
    uses = [(node, x) for node, x in _uses(weight, users) if not isinstance(node, ops.Gather)]
    wishes = [_wish(graph, machine, node, operand) for node, operand in uses]
    packings = {_as_packing(weight, wish) if wish else None for wish in wishes}
    is_gain = any(wish and wish.gains for wish in wishes)
    return packings.pop() if len(packings) == 1 and is_gain else None


def _wish(graph: Graph, machine: Cpu, node: Node, operand: Value) -> _Wish | None:
    where = layout.under_views(operand)[1]
    if where is None or not isinstance(node, ops.Bilinear) or operand is node.inputs[0]:
        return None
    lanes = machine.vector_bits // node.accumulator.bits
    if isinstance(node, ops.Contract):
        rows, inner, columns = node.extents
        if operand is not node.rhs or plan_products.why_library(graph, node):
            return None
        group = machine.dot_group(operand.dtype)
        if sizes.exact_div(inner, group) is None:
            return None
        is_along = layout.fastest_axis(graph, operand) == operand.rank - 2
        is_streamed = is_along and isinstance(rows, int) and rows <= machine.streamed_rows
        packing = Packing(0, _width(machine, graph.estimate(columns), lanes), group)
        return _Wish(where.axes[-1], where.offset, packing, not is_streamed)
    if not isinstance(node, ops.Convolve):
        return None
    if node.transformed:  # then the filter itself is hardly ever read
        packing = Packing(0, _width(machine, node.filter_shape[1], lanes), 1)
        return None if operand is node.filter else _Wish(where.axes[-1], 0, packing, True)
    if node.is_depthwise:
        runs = layout.coalesce([*where.axes[0], *where.axes[1]])
        return _Wish(runs, where.offset, Packing(0, lanes, 1), True)
    groups, columns = node.filter_shape[:2]
    packing = Packing(0, _width(machine, columns, lanes), 1)
    is_even = groups == 1 or columns % packing.width == 0
    return _Wish(where.axes[1], where.offset, packing, True) if is_even else None


def _width(machine: Cpu, columns: int, lanes: int) -> int:
    """Of the tiles that fill the registers, the one that leaves the least over."""
    vectors = -(-columns // lanes)
    return lanes * min(vectors, min(machine.panel_vectors, key=lambda n: -vectors % n))


def _as_packing(weight: Value, wish: _Wish) -> Packing | None:
    """If the columns are whole panels of one of its axes."""
    if len(wish.columns) != 1 or not isinstance(wish.offset, int):
        return None
    ((count, stride),), (_, width, group) = wish.columns, wish.packing
    axes = (a for a in range(weight.rank) if weight.strides[a] == stride and weight.shape[a] != 1)
    axis = next(axes, None)
    if axis is None or not sizes.is_nonnegative(2 * count - width):  # padding would dwarf it
        return None
    is_aligned = wish.offset // stride % weight.shape[axis] % width == 0
    packing = Packing(axis, width, group)
    return packing if is_aligned and _fits(weight, packing) else None
