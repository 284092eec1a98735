"""Reorders a fused function so that it needs less memory."""

from ...dialects.graph import Graph, Node, Value
from ..analysis import effects
from ..analysis.layout import under_aliases
from ..analysis.ordering import dependences, reachable, sort


def release_early(graph: Graph) -> None:
    """Run a kernel as soon as it can, if it frees at least as much as it allocates."""
    hidden, returned = graph.size_sources(), set(map(under_aliases, graph.outputs))
    bound = effects.predecessors(graph.nodes)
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
            earlier += bound[node]
            earlier += (r for value in dying if node.op == "fusion" for r in readers[value][:-1])
            place[node] = max((place[other][0] for other in earlier), default=step), step
    graph.nodes.sort(key=place.__getitem__)


def write_in_place(graph: Graph) -> None:
    """Move what computes an argument's new value to where it can write into the argument.

    That is behind the readers of the old value, and behind what may raise before the store.
    """
    if not any(node.op == "store" for node in graph.nodes):
        return
    later = dependences(graph)
    readers: dict[Value, list[Node]] = {}
    raising: list[Node] = []
    is_stored = False  # since the last of those
    for node in graph.nodes:
        for value in effects.operands_read(node):
            readers.setdefault(under_aliases(value), []).append(node)
        if effects.may_raise(node):
            raising, is_stored = [node] if is_stored else [*raising, node], False
        if node.op != "store":
            continue
        is_stored, writer = True, under_aliases(node.inputs[1]).node
        others = [n for n in (*readers.pop(node.inputs[0], ()), *raising) if n is not writer]
        if writer and others and not reachable([writer], later.__getitem__).intersection(others):
            for other in others:
                later[other].append(writer)
    graph.nodes = sort(graph.nodes, later)
