from dataclasses import dataclass, replace

from ...dialects import ops
from ...dialects.graph import Graph, Node, Value
from .. import writes
from ..analysis import aliases, layout, ordering
from ..base import GraphPass
from ..plan_products import PlanProducts
from . import destinations, groups, horizontal, materialised, updates
from .groups import Group


@dataclass(frozen=True)
class Fuse(GraphPass):
    """Cut the graph into kernels, each a `melt.fusion` with the operations that it computes.

    It needs layouts. Afterwards only fusions, aliases and operations of the host are left.

        %e = "melt.elementwise"(%x) {fn = "exp"}
        %s = "melt.reduce"(%e) {kind = "sum"}
    becomes
        %s = "melt.fusion"(%x) ({ exp, reduce, yield })

    Views and cheap values are repeated in each kernel that reads them. Every other value is
    *materialised*: it is computed in one place. Two of those share a nest of loops if they visit
    their elements alike, and `refusals` says why a fusion did not join its producer. Small nests
    that are independent then share a launch.

    What is inlined into a product's operands is its *prologue*, and the rest of its nest is its
    *epilogue*. Products of one shape that share an operand also share a nest.
    """

    name = "fuse"
    sets_peak = True

    def transform(self, graph: Graph) -> Graph:
        graph = PlanProducts().transform(graph)
        graph = writes.keep_old_values(updates.read_early(destinations.resolve(writes.sink(graph))))
        found = groups.form_groups(graph)
        stored = groups.stored_values(graph, found)
        for group in found:  # a result with no elements needs no kernel
            node = group.nodes[0]
            if group.members and 0 in node.output.shape and len(node.outputs) == 1:
                group.nodes, group.members = [ops.Empty([], node.outputs, node.loc)], []
        position = {node: i for i, node in enumerate(graph.nodes)}
        new = {value: value.like() for value in graph.inputs}
        result = replace(graph, inputs=list(new.values()), nodes=[])
        for nests in horizontal.launches(graph, found, stored):
            if nests[0].members:
                result.nodes.append(_fusion(graph, nests, stored, position, new))
            else:
                result.nodes.append(_clone(nests[0].nodes[0], new))
        result.outputs = [new[value] for value in graph.outputs]
        result.prune()
        return result


def _clone(node: Node, new: dict[Value, Value], tied: Value | None = None) -> Node:
    inputs = [new[value] for value in aliases.untied_operands(node)]
    clone = node.clone([tied, *inputs] if tied else inputs)
    clone.phase = clone.recompute = None
    new.update(zip(node.outputs, clone.outputs, strict=True))
    return clone


def _fusion(
    graph: Graph,
    nests: list[Group],
    stored: set[Value],
    position: dict[Node, int],
    new: dict[Value, Value],
) -> Node:
    body, operands = Graph(), []
    results: list[Value] = []
    numbers: list[int] = []
    overwrites: list[tuple[int, int]] = []
    arguments: dict[Value, Value] = {}

    def argument_for(operand: Value) -> Value:
        operands.append(operand)
        body.inputs.append(operand.like())
        return body.inputs[-1]

    for number, group in enumerate(nests):
        arguments |= {x: argument_for(x) for x in group.sources if x not in arguments}
        inner = {source: arguments[source] for source in group.sources}
        for node in sorted(_inlined_nodes(group), key=position.__getitem__):
            # A scatter's base is written, so it has an argument of its own.
            tied = argument_for(node.base) if isinstance(node, ops.Scatter) else None
            body.nodes.append(_clone(node, inner, tied))
        for member in group.members:
            for value in (value for value in member.node.outputs if value in stored):
                others = {x for other in nests if other is not group for x in other.sources}
                shared = (x for x in _overwritable(graph, group, member) if x not in others)
                overwrites += [(len(results), operands.index(x)) for x in shared]
                results.append(value)
                numbers.append(number)
                body.outputs.append(inner[value])
    for place in body.all(ops.Place):
        place.owner = None
    inputs = [new[value] for value in operands]
    new.update((value, value.like()) for value in results)
    return ops.Fusion(
        inputs,
        [new[value] for value in results],
        nests[0].nodes[-1].loc,
        body=body,
        nests=tuple(numbers) if len(nests) > 1 else (),
        overwrites=tuple(overwrites),
        refusals=tuple(dict.fromkeys(why for group in nests for why in group.refusals)),
        may_fail=any(node.may_fail for node in body.nodes),
    )


def _inlined_nodes(group: Group) -> set[Node]:
    sources = set(group.sources)

    def inlined(node: Node) -> list[Node]:
        return [x.node for x in aliases.untied_operands(node) if x.node and x not in sources]

    return ordering.reachable(group.nodes, inlined)


def _overwritable(graph: Graph, group: Group, member: groups.Member) -> list[Value]:
    """The operands of which the nest reads each element only where it writes that of `member`."""
    node = member.node
    if not group.space or isinstance(node, ops.Reduce) or not materialised.is_readable(graph, node):
        return []
    in_step = {(layout.coalesce([(member.numel, 1)]), 0)}
    return [
        source
        for source in group.sources
        if source.dtype.bytes == node.output.dtype.bytes
        and source.span == member.numel
        and all(
            reader.numel == member.numel and reader.reads[source] == in_step
            for reader in group.members
            if source in reader.reads
        )
    ]
