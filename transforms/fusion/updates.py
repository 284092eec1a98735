"""Lets a scatter write over its base, so that a small write to a large tensor stays small.

Views and cheap values are inlined into the kernels that use them. So in

    cache[i] = cache[j] * 2

the scatter's own kernel would read `cache`, which then had to be copied as a whole. Instead,
`cache[j]` is copied before the scatter.
"""

from collections.abc import Iterator, Sequence

from ...dialects import ops, sizes
from ...dialects.builder import Builder, rewrite
from ...dialects.graph import Graph, Node, Value
from ..analysis import aliases, liveness
from .materialised import may_inline


def read_early(graph: Graph) -> Graph:
    """The graph's places must be resolved, and stay so."""
    scatters = graph.all(ops.Scatter)
    if not scatters:
        return graph
    users, position = graph.users(), {node: i for i, node in enumerate(graph.nodes)}
    stored = {store.argument for store in graph.all(ops.Store)}
    inlined = {node.output for node in graph.nodes if may_inline(node)}
    last = liveness.last_uses(graph.nodes, graph.outputs, inlined.__contains__)

    def late_reads(scatter: ops.Scatter) -> Iterator[Value]:
        """The base, or the parts of it, that something would read once the scatter has begun."""
        pending = [scatter.base]
        while pending:
            value = pending.pop()
            for user in users[value]:
                is_only_first = value not in user.inputs[1:]
                if isinstance(user, ops.Store) or (user is scatter and is_only_first):
                    continue
                step = last.get(user.output, position[user]) if may_inline(user) else position[user]
                if step < position[scatter]:
                    continue
                if user.role == "view" or (isinstance(user, ops.Gather) and is_only_first):
                    pending.append(user.output)
                else:
                    yield value

    early: set[Value] = set()
    for scatter in scatters:
        base = aliases.base(scatter.base)
        if base.node or base in stored:
            parts = set(late_reads(scatter))
            if sum(map(graph.bytes, parts)) < graph.bytes(scatter.base):
                early.update(parts)

    def rule(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if early.isdisjoint(node.outputs):
            return None
        return [b.place(b.copy(node, inputs)[0], sizes.row_major(node.output.shape))]

    return rewrite(graph, rule) if early else graph
