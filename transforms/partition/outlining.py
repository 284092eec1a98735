"""Builds the forward and the backward that a cut describes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...dialects import dtypes, ops, sizes, table
from ...dialects.builder import Builder
from ...dialects.graph import Graph, Node, Tagged, Value
from .. import assign_layouts
from ..analysis import layout, ordering
from .cut import Cut
from .cut_costs import CutCosts
from .phases import Phases


def split(costs: CutCosts, cut: Cut) -> tuple[Graph, Graph]:
    phases, graph = costs.phases, costs.graph
    tensors = [value for value in cut.saved if value.is_tensor]
    tensors += (x for x in phases.primals if x in costs.kept and x not in cut.saved)
    objects = [value for value in cut.saved if not value.is_tensor]

    early = graph.needed(cut.saved, phases.forward)
    forward, backward = Graph(loc=graph.loc), Graph(loc=graph.loc)
    ahead, back = Builder(forward), Builder(backward)
    new = {value: value.like() for value in phases.primals}
    forward.inputs = list(new.values())
    fixed = set(filter(costs.must_be_fixed, cut.backward))
    _extract(ahead, new, (node for node in graph.nodes if node in early), early, fixed)

    late = {value: value.like() for value in (*objects, *phases.tangents)}
    kept, given, owners = [], [], assign_layouts.unused_owners(graph)
    for value in tensors:
        ahead.loc = back.loc = value.node.loc if value.node else graph.loc
        x, order = new[value], layout.order_of(graph, value.strides, value.shape)
        if is_packed := costs.is_packed(value):
            x = ahead.pack_bits(ahead.reshape(ahead.permute(x, order), (value.numel,)))
        elif value in phases.overwritten:
            x = ahead.place(x, sizes.dense_strides(value.shape, order), next(owners))
        elif value in costs.exposed:
            x = _snapshot(ahead, x, graph.bytes(value) <= costs.largest_copy, next(owners))
        kept.append(x)
        given.append(x.like())
        late[value] = _unpacked(back, given[-1], value, order) if is_packed else given[-1]
    _extract(back, late, _just_in_time(phases, cut), phases.backward, fixed)
    backward.outputs = [late[value] for value in phases.gradients]

    numbers, tangents = ([late[x] for x in side] for side in (objects, phases.tangents))
    known = _sizes_to_pass(forward, backward, [*numbers, *given, *tangents])
    backward.inputs = [*numbers, *known, *given, *tangents]
    kept += [*(new[x] for x in objects), *(ahead.add(ops.Size([], [x.like()]))[0] for x in known)]
    forward.outputs = [*(new[value] for value in phases.results), *kept]
    forward, backward = _named(graph, forward, "forward"), _named(graph, backward, "backward")
    forward.saved_count = len(kept)
    forward.saved_reasons = tuple(_reason(costs, cut, x) for x in tensors)
    exposed = (costs.exposed - phases.overwritten).intersection(phases.primals)
    forward.snapshots = tuple(i for i, value in enumerate(tensors) if value in exposed)
    if graph.forward_replays:
        positions = {value: i for i, value in enumerate(graph.inputs)}
        forward.saved_arguments = tuple(positions.get(value, -1) for value in tensors)
        forward.replay_needs = tuple(positions[value] for value in costs.replay_needs)
    return forward, backward


def _named(joint: Graph, function: Graph, phase: str) -> Graph:
    """The finished function. It keeps the attributes that are not only about a joint one."""
    function.prune()
    name = phase if joint.name == "joint" else f"{joint.name}_{phase}"
    attrs = {key: data for key, data in joint.attrs.items() if not key.startswith("forward_")}
    return replace(function, name=name, attrs=attrs)


def _extract(
    b: Builder, new: dict[Value, Value], nodes: Iterable[Node], own: set[Node], fixed: set[Node]
) -> None:
    """A node that is not the function's `own` is a repetition, which cannot fail."""
    for node in nodes:
        b.loc, b.marks = node.loc, {"may_fail": None} if node.may_fail and node in own else {}
        if node in fixed:
            b.marks["fixed"] = None
        new.update(zip(node.outputs, b.copy(node, [new[x] for x in node.inputs]), strict=True))
    b.marks = {}


def _snapshot(b: Builder, x: Value, is_small: bool, owner: int) -> Value:
    """The elements that `x` has now, whatever the caller does to it."""
    is_static_argument = x.node is None and isinstance(x.numel, int)
    if is_small and is_static_argument and x.is_generated and layout.is_dense(b.graph, x):
        return b.place(x, x.strides, owner)
    return b.add(ops.Call([x], [x.like()], target=table.SNAPSHOT, args=(Tagged("operand", 0),)))[0]


def _unpacked(b: Builder, bits: Value, mask: Value, order: Sequence[int]) -> Value:
    stacked = b.reshape(b.unpack_bits(bits, mask.numel), tuple(mask.shape[a] for a in order))
    result = b.permute(stacked, [order.index(axis) for axis in range(mask.rank)])
    result.strides = mask.strides
    return result


def _sizes_to_pass(forward: Graph, backward: Graph, arguments: list[Value]) -> list[Value]:
    used = sizes.symbols(*(size for value in arguments for size in value.type_sizes))
    used = used.union(*(node.symbols for node in backward.nodes))
    revealing = (x for n in forward.nodes if n.traits.reveals_sizes for x in n.outputs)
    known = {sizes.as_symbol(size) for x in (*forward.inputs, *revealing) for size in x.type_sizes}
    return [Value((), dtypes.OBJECT, expr=sizes.symbol(n)) for n in sorted(used) if n in known]


def _reason(costs: CutCosts, cut: Cut, value: Value) -> str:
    if value not in cut.saved:
        return "a second derivative would need it"
    if value.node is None:
        if value in costs.phases.overwritten:
            return "it may be overwritten"
        return "the caller may change it" if value in costs.exposed else "an argument"
    if obstacle := costs.obstacle(value.node):
        reason = obstacle
    elif value in costs.returned:
        reason = "it is a result as well"
    elif isinstance(value.node, ops.Call) and value.node.target == table.FOR_BLOCKS:
        reason = "a loop over blocks is dear to repeat"
    elif isinstance(value.node, ops.Call):
        reason = "a library call is dear to repeat"
    elif isinstance(value.node, ops.Bilinear | ops.Attention):
        reason = "a product is dear to repeat"
    else:
        reason = "cheaper than rebuilding"
    return f"{reason}, as bits" if costs.is_packed(value) else reason


def _just_in_time(phases: Phases, cut: Cut) -> list[Node]:
    """The backward in its traced order, with each recomputation just before its first use."""
    position = {node: i for i, node in enumerate(phases.graph.nodes)}
    pending = set(cut.backward)
    order: list[Node] = []

    def producers(node: Node) -> list[Node]:
        return [x.node for x in node.inputs if x.node and x.node in pending]

    own = [node for node in phases.graph.nodes if node in phases.backward]
    for last in (*own, *(value.node for value in phases.gradients if value.node)):
        if last in pending:
            found = ordering.reachable([last], producers)
            pending -= found
            order += sorted(found, key=position.__getitem__)
    return order
