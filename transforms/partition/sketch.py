"""A rough model of a step's memory, which follows changes to the cut."""

import heapq
from collections import ChainMap, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...dialects.graph import Node, Value
from ..analysis import liveness
from ..analysis.aliases import memory_of
from .cut import Cut, Problem
from .cut_costs import takes_memory

Span = tuple[int, int]  # a first and a last step
Range = tuple[int, int, int]  # those, and the bytes that are held


@dataclass
class Change:
    """What differs once some more nodes are repeated."""

    repeated: dict[Node, Span]
    needed: dict[Value, Span]
    ranges: dict[Value, Range]
    profile: NDArray[np.float64]


class Sketch:
    """The bytes live at each step, if all that no call or reduction touches were fused away.

    The steps are the forward's up to the `turn`, and then those of what only the backward can run.
    Recomputation takes no step: it happens at the first that needs it.
    """

    def __init__(self, problem: Problem, start: Cut) -> None:
        self.problem, phases, graph = problem, problem.phases, problem.phases.graph
        early = [node for node in graph.nodes if node in phases.forward]
        late = [node for node in graph.nodes if node in problem.late]
        self.steps = {node: step for step, node in enumerate((*early, *late))}
        self.turn, self.end = len(early), len(self.steps)
        self.position = {node: i for i, node in enumerate(problem.nodes)}
        called = (x for n in graph.nodes if takes_memory(n) for x in (*n.inputs, *n.outputs))
        self.stored = problem.costs.stored | set(map(memory_of, (*called, *graph.outputs)))

        forward = liveness.last_uses(early, phases.results, lambda x: x not in self.stored)
        backward = liveness.last_uses(late, phases.gradients, lambda x: x not in self.stored)
        self.last_early = {x: self.end if n == self.turn else n for x, n in forward.items()}
        last_late = {x: self.turn + n for x, n in backward.items()}
        first_late = dict.fromkeys(phases.gradients, self.end)
        for node in reversed(late):
            first_late.update(dict.fromkeys(node.inputs, self.steps[node]))
        fixed = (
            (self.steps[node], last.get(value, self.steps[node]), graph.bytes(value))
            for nodes, last in ((early, self.last_early), (late, last_late))
            for node in nodes
            for value in self.stored.intersection(node.outputs)
        )
        self.late_needs = {
            x: (first_late[x], last_late[x]) for x in problem.values if x in first_late
        }
        self.needed = dict(self.late_needs)  # when the backward first and last reads each value
        self.repeated: dict[Node, Span] = {}  # likewise, when each reads its operands
        self.readers = defaultdict[Value, list[Node]](list)  # among those
        self.ranges = {x: self._saved_range(x, span) for x, span in self.needed.items()}
        held = liveness.live_bytes((*fixed, *self.ranges.values()), self.end + 1)
        self.profile = np.array(held, np.float64)
        self.apply(self.change(start.backward - problem.late))

    def size(self, value: Value) -> int:
        """Of a value that is saved."""
        cost = self.problem.saving[value]
        return cost.memory if cost else 0

    def is_saved(self, value: Value) -> bool:
        return value in self.needed and value.node not in self.repeated

    def change(self, nodes: Collection[Node]) -> Change:
        """What repeating them would do. It goes up the graph for as long as something moves."""
        change = Change({}, {}, {}, self.profile.copy())
        repeated, needed = (
            ChainMap(change.repeated, self.repeated),
            ChainMap(change.needed, self.needed),
        )
        readers = defaultdict[Value, list[Node]](list)
        pending, visited = sorted(-self.position[node] for node in nodes), set[Node]()
        while pending:
            node = self.problem.nodes[-heapq.heappop(pending)]
            wanted = [x for x in node.outputs if x in needed]
            if node in visited or not wanted:
                continue
            visited.add(node)
            start = min(needed[x][0] for x in wanted)
            stop = max([start, *(needed[x][1] for x in wanted if x not in self.stored)])
            for value in wanted:
                size = self.problem.phases.graph.bytes(value) if value in self.stored else 0
                change.ranges[value] = start, needed[value][1], size
            if repeated.get(node) == (start, stop):
                continue
            change.repeated[node] = start, stop
            for value in dict.fromkeys(node.inputs):
                if node not in self.repeated:
                    readers[value].append(node)
                span = self._span(value, (*self.readers[value], *readers[value]), repeated)
                if span == needed.get(value):
                    continue
                change.needed[value] = span
                if value.node and (value.node in self.repeated or value.node in nodes):
                    heapq.heappush(pending, -self.position[value.node])
                else:
                    change.ranges[value] = self._saved_range(value, span)
        for value, new in change.ranges.items():
            for (first, last, size), sign in ((self.ranges.get(value, (0, 0, 0)), -1), (new, 1)):
                if size:
                    change.profile[first : last + 1] += sign * size
        return change

    def apply(self, change: Change) -> None:
        for node in change.repeated.keys() - self.repeated.keys():
            for value in dict.fromkeys(node.inputs):
                self.readers[value].append(node)
        self.repeated |= change.repeated
        self.needed |= change.needed
        self.ranges |= change.ranges
        self.profile = change.profile

    def _span(self, value: Value, readers: Collection[Node], repeated: Mapping[Node, Span]) -> Span:
        spans = [repeated[node] for node in readers]
        if value in self.late_needs:
            spans.append(self.late_needs[value])
        return min(first for first, _ in spans), max(last for _, last in spans)

    def _saved_range(self, value: Value, needed: Span) -> Range:
        made = self.steps.get(value.node, self.turn) if value.node else 0
        free = self.last_early.get(value, made) + 1 if value in self.stored else made
        return free, needed[1], self.size(value)
