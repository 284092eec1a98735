"""Reorders a fused function so that it needs less memory."""

import heapq
import itertools
from collections.abc import Sequence

from ..dialects.graph import Graph, Node, Value
from .layout import under_aliases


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
        if writer and others and not _reachable(writer, later).intersection(others):
            for reader in others:
                later[reader].append(writer)
    graph.nodes = sorted(sort(graph.nodes, later), key=lambda node: node.op == "store")


def dependences(graph: Graph, *chains: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each node, those that must run after it: its readers, and the next in a chain."""
    later: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    hidden = graph.size_sources()
    for node in graph.nodes:
        for value in (*node.inputs, *hidden.get(node, ())):
            if value.node:
                later[value.node].append(node)
    for chain in chains:
        for first, second in itertools.pairwise(chain):
            later[first].append(second)
    return later


def sort(nodes: Sequence[Node], later: dict[Node, list[Node]]) -> list[Node]:
    """An order that respects `later` and otherwise is the given one. A cycle is left out."""
    position = {node: i for i, node in enumerate(nodes)}
    waiting = dict.fromkeys(nodes, 0)
    for node in itertools.chain.from_iterable(later.values()):
        waiting[node] += 1
    ready = [position[node] for node, count in waiting.items() if not count]
    order = []
    while ready:
        order.append(nodes[heapq.heappop(ready)])
        for node in later[order[-1]]:
            waiting[node] -= 1
            if not waiting[node]:
                heapq.heappush(ready, position[node])
    return order


def _reachable(start: Node, later: dict[Node, list[Node]]) -> set[Node]:
    found, pending = {start}, [start]
    while pending:
        fresh = set(later[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found
