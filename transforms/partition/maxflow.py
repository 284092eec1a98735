"""Minimum cuts, by Dinic's algorithm. networkx takes seconds on the graph of a large model."""

from collections import defaultdict
from collections.abc import Hashable

SOURCE, SINK = "source", "sink"
INFINITE = 1 << 100


class Network:
    """Edge e leads to `heads[e]`, and e ^ 1 is its reverse."""

    def __init__(self) -> None:
        self.edges = defaultdict[Hashable, list[int]](list)
        self.heads: list[Hashable] = []
        self.room: list[int] = []

    def connect(self, tail: Hashable, head: Hashable, capacity: int) -> None:
        self.edges[tail].append(len(self.heads))
        self.edges[head].append(len(self.heads) + 1)
        self.heads += [head, tail]
        self.room += [capacity, 0]

    def sink_side(self) -> set[Hashable]:
        """The smallest set of vertices around the sink that a minimum cut separates."""
        while SOURCE in (distance := self._distances()):
            self._saturate(distance)
        return set(distance)

    def _distances(self) -> dict[Hashable, int]:
        """How many edges with room lie between each vertex and the sink."""
        distance: dict[Hashable, int] = {SINK: 0}
        queue = list(distance)
        for vertex in queue:
            for edge in self.edges[vertex]:
                if self.room[edge ^ 1] and self.heads[edge] not in distance:
                    distance[self.heads[edge]] = distance[vertex] + 1
                    queue.append(self.heads[edge])
        return distance

    def _saturate(self, distance: dict[Hashable, int]) -> None:
        """Push flow along shortest paths until none is left."""
        heads, room = self.heads, self.room
        untried = {vertex: self.edges[vertex].copy() for vertex in distance}
        path: list[int] = []
        while True:
            vertex = heads[path[-1]] if path else SOURCE
            if vertex == SINK:
                flow = min(room[edge] for edge in path)
                for edge in path:
                    room[edge] -= flow
                    room[edge ^ 1] += flow
                path.clear()
                continue
            edges, closer = untried[vertex], distance[vertex] - 1
            while edges and not (room[edges[-1]] and distance.get(heads[edges[-1]]) == closer):
                edges.pop()
            if edges:
                path.append(edges[-1])
            elif path:
                untried[heads[path.pop() ^ 1]].pop()
            else:
                return
