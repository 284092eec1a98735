"""The `fuse` pass."""

from dataclasses import dataclass, replace
from typing import Any

from ...dialects import ops
from ...dialects.graph import Graph, Node, Value
from .. import writes
from ..analysis import layout, ordering
from ..base import GraphPass
from . import destinations, groups, horizontal, materialised, updates
from .groups import Group


@dataclass(frozen=True)
class Fuse(GraphPass):
    """Cut the graph into kernels: `melt.fusion` regions that some schedule accepts.

    It needs layouts. Cheap values are repeated in each kernel that reads them; the others, the
    roots, share a kernel if they walk their elements alike. Afterwards only fusions, calls and
    aliases are left. A fusion says, where it applies:

        nests       for each result, which of its independent loop nests computes it
        overwrites  [result, operand] pairs that may share memory
        may_fail    that one of its operations does
        refusals    why it did not merge with a producer
    """

    name = "fuse"

    def transform(self, graph: Graph) -> Graph:
        graph = writes.keep_old_values(updates.read_early(destinations.resolve(writes.sink(graph))))
        found = groups.form_groups(graph)
        stored = groups.stored_values(graph, found)
        position = {node: i for i, node in enumerate(graph.nodes)}
        new = {value: value.like() for value in graph.inputs}
        result = replace(graph, inputs=list(new.values()), nodes=[])
        for nests in horizontal.pack(graph, _without_empty(found), stored):
            if nests[0].members:
                result.nodes.append(_fusion(graph, nests, stored, position, new))
            else:
                result.nodes.append(_clone(nests[0].nodes[0], new))
        result.outputs = [new[value] for value in graph.outputs]
        result.prune()
        return result


def _without_empty(found: list[Group]) -> list[Group]:
    """A result with no elements needs no kernel."""
    for group in found:
        node = group.nodes[0]
        if group.members and 0 in node.output.shape and len(node.outputs) == 1:
            group.nodes, group.members = [ops.Empty([], node.outputs, node.loc)], []
    return found


def _clone(node: Node, new: dict[Value, Value]) -> Node:
    outputs = [value.like() for value in node.outputs]
    clone = node.clone([new[value] for value in node.inputs], outputs)
    clone.phase = clone.recompute = None
    new.update(zip(node.outputs, outputs, strict=True))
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
    for number, group in enumerate(nests):
        for source in group.sources:
            if source not in arguments:
                arguments[source] = source.like()
                operands.append(source)
                body.inputs.append(arguments[source])
        inner = {source: arguments[source] for source in group.sources}
        for node in sorted(_inlined_nodes(group), key=position.__getitem__):
            if node.op == "scatter":  # its base is written, so it has an argument of its own
                operands.append(node.inputs[0])
                body.inputs.append(node.inputs[0].like())
                inputs = [body.inputs[-1], *(inner[x] for x in node.inputs[1:])]
                inner[node.output] = node.output.like()
                body.nodes.append(node.clone(inputs, [inner[node.output]]))
            else:
                body.nodes.append(_clone(node, inner))
                body.nodes[-1].attrs.pop("owner", None)
        for member in group.members:
            for value in (value for value in member.node.outputs if value in stored):
                others = {x for other in nests if other is not group for x in other.sources}
                shared = (x for x in _overwritable(graph, group, member) if x not in others)
                overwrites += [(len(results), operands.index(x)) for x in shared]
                results.append(value)
                numbers.append(number)
                body.outputs.append(inner[value])
    notes: dict[str, Any] = {
        "nests": tuple(numbers) if len(nests) > 1 else (),
        "overwrites": tuple(overwrites),
        "refusals": tuple(dict.fromkeys(why for group in nests for why in group.refusals)),
    }
    inputs = [new[value] for value in operands]
    new.update((value, value.like()) for value in results)
    attrs = {key: data for key, data in notes.items() if data}
    if any(node.may_fail for node in body.nodes):
        attrs["may_fail"] = None
    fusion = ops.Fusion.of(inputs, [new[x] for x in results], attrs, nests[0].nodes[-1].loc)
    fusion.body = body
    return fusion


def _inlined_nodes(group: Group) -> set[Node]:
    sources = set(group.sources)

    def inlined(node: Node) -> list[Node]:
        return [x.node for x in node.inputs[node.op == "scatter" :] if x.node and x not in sources]

    return ordering.reachable(group.nodes, inlined)


def _overwritable(graph: Graph, group: Group, member: groups.Member) -> list[Value]:
    """The operands of which the nest reads each element only where it writes that of `member`."""
    node, domain = member.node, group.domain
    if domain is None or node.op == "reduce" or not materialised.is_readable(graph, node):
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
