"""Lets a scatter write over its base, so that a small write to a large tensor stays small.

Views and cheap values are inlined into the kernels that use them. So in

    cache[i] = cache[j] * 2

the scatter's own kernel would read `cache`, which then had to be copied as a whole. Instead,
`cache[j]` is copied before the scatter.
"""

from collections.abc import Sequence

from ...dialects import sizes
from ...dialects.builder import Builder, rewrite
from ...dialects.graph import Graph, Node, Value
from ..analysis.layout import under_aliases


def read_early(graph: Graph) -> Graph:
    """The graph's places must be resolved, and stay so."""
    scatters = [node for node in graph.nodes if node.op == "scatter"]
    if not scatters:
        return graph
    users, position = graph.users(), {node: i for i, node in enumerate(graph.nodes)}
    stored = {node.inputs[0] for node in graph.nodes if node.op == "store"}
    needed = dict.fromkeys(graph.outputs, len(graph.nodes))  # the last root that may inline it
    for node in reversed(graph.nodes):
        step = position[node]
        if node.role in ("view", "compute"):  # one that may fail runs even if it goes unused
            step = needed.setdefault(node.output, step)
        for value in node.inputs:
            needed[value] = max(needed.get(value, 0), step)

    def late_reads(scatter: Node) -> list[Value]:
        """The base, or the parts of it, that something would read once the scatter has begun."""
        found, pending = [], [scatter.inputs[0]]
        while pending:
            value = pending.pop()
            for user in users[value]:
                if user.op == "store" or (user is scatter and value not in user.inputs[1:]):
                    continue
                is_inlined = user.role in ("view", "compute")
                if (needed[user.output] if is_inlined else position[user]) < position[scatter]:
                    continue
                if user.role == "view" or (user.op == "gather" and value not in user.inputs[1:]):
                    pending.append(user.output)
                else:
                    found.append(value)
        return found

    early: set[Value] = set()
    for scatter in scatters:
        base = scatter.inputs[0]
        if under_aliases(base).node or under_aliases(base) in stored:
            parts = dict.fromkeys(late_reads(scatter))
            if sum(map(graph.bytes, parts)) < graph.bytes(base):
                early.update(parts)

    def rule(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if early.isdisjoint(node.outputs):
            return None
        return [b.place(b.copy(node, inputs)[0], sizes.row_major(node.output.shape))]

    return rewrite(graph, rule) if early else graph
