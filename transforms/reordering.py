"""Reorders a fused function so that it needs less memory."""

from ..dialects.graph import Graph, Node, Value
from .layout import under_aliases
from .ordering import dependences, reachable, sort


def release_early(graph: Graph) -> None:
    """Run a kernel as soon as it can, if it frees at least as much as it allocates."""
    hidden, returned = graph.size_sources(), set(map(under_aliases, graph.outputs))
    readers: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        for value in dict.fromkeys(map(under_aliases, node.inputs)):
            readers.setdefault(value, []).append(node)
    place: dict[Node, tuple[int, int]] = {}  # the step that it follows, and its own
    for step, node in enumerate(graph.nodes):
        dying = [
            value
            for value in dict.fromkeys(map(under_aliases, node.inputs))
            if value.node and readers[value][-1] is node and value not in returned
        ]
        gain = sum(map(graph.bytes, dying)) - sum(map(graph.bytes, node.outputs))
        place[node] = step, step
        if node.op == "alias" or (node.op == "fusion" and dying and gain >= 0):
            earlier = [value.node for value in (*node.inputs, *hidden.get(node, ())) if value.node]
            earlier += (r for value in dying if node.op == "fusion" for r in readers[value][:-1])
            place[node] = max((place[other][0] for other in earlier), default=step), step
    graph.nodes.sort(key=place.__getitem__)


def read_before_overwriting(graph: Graph) -> None:
    """Move what computes an argument's new value behind the readers of its old one, if it can."""
    stores = [node for node in graph.nodes if node.op == "store"]
    if not stores:
        return
    later = dependences(graph, [node for node in graph.nodes if node.has_effects])
    readers: dict[Value, list[Node]] = {}
    waits = graph.waits()  # a collective reads its operand until its wait
    for node in graph.nodes:
        for value in node.inputs if node.op in ("fusion", "call", "start") else ():
            readers.setdefault(under_aliases(value), []).append(waits.get(node, node))
    for store in stores:
        writer = under_aliases(store.inputs[1]).node
        others = [node for node in readers.get(store.inputs[0], ()) if node is not writer]
        if writer and others and not reachable([writer], later.__getitem__).intersection(others):
            for reader in others:
                later[reader].append(writer)
    graph.nodes = sorted(sort(graph.nodes, later), key=lambda node: node.op == "store")
