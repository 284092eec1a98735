"""Dependences between nodes, and orders that respect them."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from ...dialects.graph import Graph, Node
from . import effects

_T = TypeVar("_T")


def dependences(graph: Graph) -> dict[Node, list[Node]]:
    """For each node, those that must run after it, for its results or for its effects."""
    later = readers(graph)
    for node, earlier in effects.predecessors(graph.nodes).items():
        for other in earlier:
            later[other].append(node)
    return later


def readers(graph: Graph) -> dict[Node, list[Node]]:
    """For each node, those that need its results or the sizes that it reveals."""
    later: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    hidden = graph.size_sources()
    for node in graph.nodes:
        for value in (*node.inputs, *hidden.get(node, ())):
            if value.node:
                later[value.node].append(node)
    return later


def sort(nodes: Sequence[_T], later: Mapping[_T, Iterable[_T]]) -> list[_T]:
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


def reachable(starts: Iterable[_T], step: Callable[[_T], Iterable[_T]]) -> set[_T]:
    """`starts`, and all that any number of steps lead to."""
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(step(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found
