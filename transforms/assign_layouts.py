import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..dialects import ops, sizes, table
from ..dialects.builder import Builder, rewrite
from ..dialects.diagnostics import Diagnostic
from ..dialects.graph import Graph, Node, Value
from ..dialects.sizes import Shape
from .analysis import layout
from .analysis.costs import CostModel
from .analysis.layout import Layout
from .base import GraphPass

CHANNELS_LAST = (0, 2, 3, 1)
_SMALLEST_SHARED = 1 << 14  # elements; the layout of fewer hardly matters
_MOST_ORDERS = 24  # of the axes of one result, that are tried


@dataclass(frozen=True)
class AssignLayouts(GraphPass):
    """Choose the strides of every tensor inside the graph; those at its boundary stay.

    It takes any `melt` function that is not fused yet.

        %r = "melt.elementwise"(%t) : (tensor<4x8xf32, {strides = [1, 4]}>) -> tensor<4x8xf32>
    becomes
        %r = "melt.elementwise"(%t) : (...) -> tensor<4x8xf32, {strides = [1, 4]}>

    A computed tensor follows the largest tensor that it reads, and of equal ones a convolution's
    result, which is channels-last. The library's convolutions run so too, but for weight gradients
    on AVX2. A result marked `melt.stride_order` gets that order: entry i is the rank of axis i from
    the fastest, as in [3, 0, 2, 1] for NHWC.
    """

    name = "assign-layouts"

    def transform(self, graph: Graph) -> Graph:
        graph = rewrite(graph, _channels_last)
        owners = unused_owners(graph)
        _order_results(graph, owners)
        propagate(graph)
        if _read_results(graph):
            propagate(graph)

        def pin(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
            if isinstance(node, ops.Scatter):  # it writes into the memory of its base
                return b.copy(node, [b.place(inputs[0], node.output.strides), *inputs[1:]])
            if isinstance(node, ops.Store):
                argument, value = inputs
                order = layout.order_of(graph, argument.strides, argument.shape)
                strides = sizes.dense_strides(argument.shape, order)
                if value.made_by(ops.Scatter) and value.strides == argument.strides:
                    strides = value.strides
                return b.copy(node, [argument, b.place(value, strides, next(owners))])
            return None

        return rewrite(graph, pin)


def unused_owners(graph: Graph) -> Iterator[int]:
    return itertools.count(1 + max((place.owner or 0 for place in graph.all(ops.Place)), default=0))


def _channels_last(b: Builder, node: Node, inputs: list[Value]) -> list[Value] | None:
    if not (isinstance(node, ops.Call) and node.target in table.CONVOLUTIONS):
        return None
    if max(x.rank for x in inputs) != 4 or not all(
        x.is_generated and x.dtype.is_float for x in inputs
    ):
        return None

    def strides(x: Value) -> Shape:
        return sizes.dense_strides(x.shape, CHANNELS_LAST) if x.rank == 4 else x.strides

    sources = [x.under(ops.Place) for x in inputs]
    operands = [b.place(x, strides(old)) for x, old in zip(sources, inputs, strict=True)]
    results = [x.like(strides(x)) for x in node.outputs]
    if not CostModel(b.graph).prefers_planar_weight_gradient(node):
        return b.add(node.clone(operands, results))

    *args, wanted = node.args
    found = []
    if wanted[0]:  # the image's gradient needs only its shape
        operands[1] = b.place(b.constant(0, inputs[1].shape, inputs[1].dtype), (0, 0, 0, 0))
        for_image = node.clone(operands, results[:1])
        for_image.args, for_image.results = (*args, (True, False, False)), (0,)
        found += b.add(for_image)
    planar = [b.place(x, sizes.row_major(x.shape)) for x in sources]
    rest = node.clone(planar, [x.like(sizes.row_major(x.shape)) for x in results[len(found) :]])
    rest.args = (*args, (False, *wanted[1:]))
    rest.results = (node.results or (0, 1, 2))[len(found) :]
    return found + b.add(rest)


def _order_results(graph: Graph, owners: Iterator[int]) -> None:
    b = Builder(graph)
    for position, attrs in graph.result_attrs.items():
        if "stride_order" not in attrs:
            continue
        ranks, result = attrs["stride_order"], graph.outputs[position]
        is_list = type(ranks) is tuple and all(type(rank) is int for rank in ranks)
        if not result.is_tensor or not is_list or sorted(ranks) != list(range(result.rank)):
            shown = list(ranks) if is_list else ranks
            message = f"stride_order {shown!r} of result {position} is not a permutation of its"
            raise Diagnostic(f"{message} {result.rank} axes", graph.loc)
        if place := result.made_by(ops.Place):
            b.loc, result = place.loc, place.input
        order = sorted(range(result.rank), key=lambda axis: -ranks[axis])
        strides = sizes.dense_strides(result.shape, order)
        graph.outputs[position] = b.place(result, strides, next(owners))
    graph.result_attrs = {}


def _read_results(graph: Graph) -> bool:
    """Have later work read a result's copy, from where it meets a tensor that lies as that does.

    A softmax gives a row-major result for any operand, and its gradient arrives row-major too.
    """
    copies = {}
    for place in filter(None, (x.made_by(ops.Place) for x in graph.outputs)):
        x, is_large = place.input, graph.estimate(place.input.numel) >= _SMALLEST_SHARED
        is_computed = x.node is not None and x.node.role == "compute"
        if not (is_large and is_computed):
            continue
        if layout.fastest_axis(graph, x) != layout.fastest_axis(graph, place.output):
            copies[x] = place
    nodes, moved = list[Node](), set[Node]()
    for node in graph.nodes:
        for place in [copies[x] for x in node.inputs if x in copies and node is not copies[x]]:
            others = (x for x in node.inputs if x is not place.input and x.node is None)
            is_met = node.traits.is_pointwise and any(
                x.strides == place.output.strides for x in others
            )
            if is_met and place not in moved:
                moved.add(place)
                nodes.append(place)
            if place in moved:
                node.inputs = [place.output if x is place.input else x for x in node.inputs]
        if node not in moved:
            nodes.append(node)
    graph.nodes = list(dict.fromkeys(nodes))
    return bool(moved)


class _Guide(NamedTuple):
    """Roughly how a value moves through the largest tensor that it is read from."""

    strides: Shape
    weight: int  # that tensor's elements
    is_convolved: bool = False  # which settles a tie, since the next convolution will want it so


def propagate(graph: Graph) -> None:
    """Give computed values their strides, and reductions and scatters their loop `order`."""
    guides = {x: _held(graph, x) for x in graph.inputs}
    users = graph.users() if graph.all(ops.Attention) else {}
    for node in graph.nodes:
        if isinstance(node, ops.Attention):
            _lay_out_sums(graph, node, guides, users)
        is_fixed = isinstance(node, ops.PackBits | ops.UnpackBits | ops.Bilinear | ops.Attention)
        if is_fixed or node.role in ("memory", "host"):
            guides.update((x, _held(graph, x)) for x in node.outputs)
            continue
        known = [] if isinstance(node, ops.Random) else [guides[x] for x in node.inputs]
        if isinstance(node, ops.Philox):  # neighbours in eager's order share their work
            steps = (sizes.slope(node.position, str(d)) for d in sizes.dims(node.output.rank))
            node.output.strides = sizes.dense_strides(
                node.output.shape,
                layout.order_of(graph, tuple(n or 0 for n in steps), node.output.shape),
            )
            guides[node.output] = _held(graph, node.output)
            continue
        if isinstance(node, ops.Scatter):
            known = known[:1]
        elif isinstance(node, ops.Indexed | ops.Reshape):
            known[0] = _moved(graph, node, known[0])._replace(is_convolved=known[0].is_convolved)
        if node.role == "view":
            guides[node.output] = known[0]
            continue
        shape = node.output.shape
        if isinstance(node, ops.HasLoopOrder):
            order = layout.order_of(graph, guides[node.iterated].strides, node.iterated.shape)
            node.order = None if order == tuple(range(len(order))) else order
            shape = node.inputs[0].shape
        known = [guide for guide in known if len(guide.strides) == len(shape)]
        best = max(known, key=_rank, default=_Guide((0,) * len(shape), 0))
        order = layout.order_of(graph, best.strides, shape)
        if node.output.rank != len(order):  # a partial reduction's extra axis is its slowest
            order = (0, *(axis + 1 for axis in order))
        for x in node.outputs:
            x.strides = sizes.dense_strides(x.shape, order)
            guide = _Guide(x.strides, min(best.weight, graph.estimate(x.numel)), best.is_convolved)
            guides[x] = _held(graph, x) if node.role == "root" else guide
    for store in graph.all(ops.Store):
        _keep_gaps(store.argument, store.value)


def _lay_out_sums(
    graph: Graph, node: ops.Attention, guides: dict[Value, _Guide], users: dict[Value, list[Node]]
) -> None:
    """Attention can write its rows in any order. It takes the one that its consumer needs.

    If several will do, a sum lies as the queries or the keys do.
    """
    queries, keys = (guides[x].strides for x in node.pairs[0])
    for axis, result in zip(node.sums, node.outputs, strict=False):
        strides = queries[:-1] if axis == "keys" else (*keys[:-2], keys[-1])
        usual = layout.order_of(graph, strides, result.shape[:-1])
        orders = (usual, *itertools.islice(itertools.permutations(usual), _MOST_ORDERS))
        options = [sizes.dense_strides(result.shape, (*order, result.rank - 1)) for order in orders]
        end = result
        while len(users[end]) == 1 and users[end][0].role == "view":
            end = users[end][0].output
        places = [user.output for user in users[end] if isinstance(user, ops.Place)]
        for option in (*options, options[0]):
            result.strides = option
            where = layout.under_views(end)[1]
            is_strided = where is not None and all(len(runs) <= 1 for runs in where.axes)
            if where and is_strided and all(map(where.matches, places)):
                break


def _keep_gaps(argument: Value, value: Value) -> None:
    """Scatters into an argument take its strides, gaps and all, so that they can run in place."""
    chain = []
    while isinstance(value.node, ops.Scatter) or (
        isinstance(value.node, ops.Place) and value.strides == argument.strides
    ):
        chain.append(value)
        value = value.node.inputs[0]
    if value is argument:
        for x in chain:
            x.strides = argument.strides


def _held(graph: Graph, x: Value) -> _Guide:
    return _Guide(
        x.strides, graph.estimate(Layout.of(x).distinct), isinstance(x.node, ops.Convolve)
    )


def _rank(guide: _Guide) -> tuple[int, bool]:
    return guide.weight, guide.is_convolved


def _moved(graph: Graph, node: ops.Indexed | ops.Reshape, guide: _Guide) -> _Guide:
    source, shape = node.inputs[0], node.output.shape
    weight = min(guide.weight, graph.estimate(node.output.numel))
    if isinstance(node, ops.Reshape):
        found = Layout.of(source.like(guide.strides)).reshape(shape)
        if found is None:
            return _Guide(sizes.row_major(shape), weight)
        return _Guide(tuple(runs[-1][1] if runs else 0 for runs in found.axes), weight)
    strides = [0] * len(shape)
    for entry, stride in zip(node.map, guide.strides, strict=True):
        for name in sizes.symbols(entry) & sizes.dim_ranges(shape).keys():
            step = sizes.slope(entry, name)
            strides[int(name[1:])] += abs(graph.estimate(stride * (step or 1)))
    return _Guide(tuple(strides), weight)
