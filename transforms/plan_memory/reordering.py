"""Reorders a fused function so that it needs less memory."""

from ...dialects import ops
from ...dialects.graph import Graph, Node, Value
from ..analysis import aliases, effects, ordering
from ..analysis.liveness import Liveness


def release_early(graph: Graph) -> None:
    """Run a kernel as soon as it can, if it frees at least as much as it allocates."""
    live = Liveness(graph)
    follows: dict[Node, int] = {}  # the step behind which it goes
    for step, (node, earlier) in enumerate(ordering.dependences(graph).items()):
        moves = isinstance(node, ops.Alias)
        if isinstance(node, ops.Fusion):
            dying = {x for x in map(aliases.base, node.inputs) if x.node and live[x].last == step}
            gain = sum(map(graph.bytes, dying)) - sum(map(graph.bytes, node.outputs))
            moves = bool(dying) and gain >= 0
            earlier += (user for x in dying for user in live[x].users if user is not node)
        follows[node] = max(map(follows.__getitem__, earlier), default=step) if moves else step
    graph.nodes.sort(key=follows.__getitem__)


def write_in_place(graph: Graph) -> None:
    """Move what computes an argument's new value to where it can write into the argument.

    That is behind the readers of the old value, and behind what may raise before the store.
    """
    if not graph.all(ops.Store):
        return
    later = ordering.reverse(ordering.dependences(graph))
    readers: dict[Value, list[Node]] = {}
    raising: list[Node] = []
    is_stored = False  # since the last of those
    for node in graph.nodes:
        for value in effects.operands_read(node):
            readers.setdefault(aliases.base(value), []).append(node)
        if effects.may_raise(node):
            if is_stored:
                raising, is_stored = [], False
            raising.append(node)
        if not isinstance(node, ops.Store):
            continue
        is_stored, writer = True, aliases.base(node.value).node
        others = [n for n in (*readers.pop(node.argument, ()), *raising) if n is not writer]
        if writer and others and ordering.reachable([writer], later.__getitem__).isdisjoint(others):
            for other in others:
                later[other].append(writer)
    graph.nodes = ordering.sort(graph.nodes, later)
