"""What depends on what, and the orders that respect that.

    %a = draw                dependences:   %b follows %a for its operand,
    %b = cast %a                            and %c follows %a for its effect
    %c = draw

`sort` keeps as near to the order that it is given as it may: of [%c, %b, %a] it makes [%a, %c, %b].
To ask what one node leads to, use `reachable`. To ask that of many, build a `Dag`.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from ...dialects.graph import Graph, Node
from . import effects

_T = TypeVar("_T")


def producers(graph: Graph) -> dict[Node, list[Node]]:
    """For each node, those that give its operands or reveal its sizes."""
    hidden = graph.size_sources()
    return {n: [x.node for x in (*n.inputs, *hidden.get(n, ())) if x.node] for n in graph.nodes}


def dependences(graph: Graph) -> dict[Node, list[Node]]:
    """For each node, those that must run before it, for their results or for their effects."""
    bound = effects.predecessors(graph.nodes)
    return {node: earlier + bound[node] for node, earlier in producers(graph).items()}


def reverse(edges: Mapping[_T, Iterable[_T]]) -> dict[_T, list[_T]]:
    found: dict[_T, list[_T]] = {node: [] for node in edges}
    for node, others in edges.items():
        for other in others:
            found[other].append(node)
    return found


def sort(nodes: Sequence[_T], later: Mapping[_T, Iterable[_T]]) -> list[_T]:
    """A topological order by `later`. A cycle is left out, with all that follows it."""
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


class Dag(Generic[_T]):
    """An acyclic graph that knows the ancestors of each item, even as items are merged.

    A set of items is a *mask*: an integer with a bit for each, in the order in which they came.
    """

    def __init__(self) -> None:
        self.items: list[_T] = []
        self.bits: dict[_T, int] = {}
        self.ancestors: dict[_T, int] = {}
        self.before: dict[_T, set[_T]] = {}  # its direct predecessors
        self.after: dict[_T, set[_T]] = {}

    def add(self, item: _T, earlier: Iterable[_T]) -> None:
        self.bits[item], self.ancestors[item] = 1 << len(self.items), 0
        self.before[item], self.after[item] = set(earlier), set()
        self.items.append(item)
        for other in self.before[item]:
            self.after[other].add(item)
            self.ancestors[item] |= self.ancestors[other] | self.bits[other]

    def precedes(self, first: _T, second: _T) -> bool:
        return bool(self.ancestors[second] & self.bits[first])

    def has_detour(self, first: _T, second: _T) -> bool:
        """Whether a third item lies between them, so that merging them would make a cycle."""
        return any(self.precedes(first, other) for other in self.before[second])

    def merge(self, kept: _T, gone: _T) -> None:
        self.bits[kept] |= self.bits.pop(gone)
        self.ancestors[kept] = (self.ancestors[kept] | self.ancestors.pop(gone)) & ~self.bits[kept]
        for edges, opposite in ((self.before, self.after), (self.after, self.before)):
            for other in edges.pop(gone):
                opposite[other].remove(gone)
                if other != kept:
                    edges[kept].add(other)
                    opposite[other].add(kept)
        inherited, pending = self.ancestors[kept] | self.bits[kept], list(self.after[kept])
        while pending:
            if inherited & ~self.ancestors[later := pending.pop()]:
                self.ancestors[later] |= inherited
                pending += self.after[later]

    def first(self, mask: int) -> _T:
        return self.items[(mask & -mask).bit_length() - 1]

    def frontier(self, mask: int) -> list[_T]:
        """The items of a mask that precede no other of them, the last first."""
        found = []
        while mask:
            found.append(self.items[mask.bit_length() - 1])
            mask &= ~(self.bits[found[-1]] | self.ancestors[found[-1]])
        return found
