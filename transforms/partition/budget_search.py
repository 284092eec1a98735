"""Trades time for peak memory, one saved tensor at a time.

A minimum cut counts bytes saved, but what matters is the most that is live at once. Dropping a
tensor lowers that only if it was live at the peak, and only if rebuilding it does not keep too
much else alive. So each drop is tried on a sketch of the step's memory, cheapest for its bytes
first, and stays if it helps. Segments arise by themselves: a drop that would join two chains of
recomputation into one that is too long is refused. Nothing is recomputed more than once.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...dialects.graph import Node, Value
from ..analysis import liveness, ordering
from ..analysis.aliases import memory_of
from .cut import Cut, Problem
from .cut_costs import takes_memory

SMALL = 1 / 32  # of the largest saved tensor, below which a drop is not worth trying
SHARPNESS = 24  # the power by which steps near the peak outweigh the others


def smaller_cuts(problem: Problem, start: Cut) -> list[Cut]:
    """Cuts from `start` down to the least memory that we can find."""
    sketch, cuts = _Sketch(problem), [start]
    profile = sketch.profile(start)
    for is_strict in (True, True, False, False):
        for value in _candidates(problem, cuts[-1]):
            if value not in cuts[-1].saved:
                continue
            repeated = cuts[-1].backward - problem.late
            cut = problem.cut(repeated | _rebuilding(problem, cuts[-1], value))
            found = sketch.profile(cut)
            if is_strict:
                helps = profile.max() - found.max() >= sketch.size(value) / 2
            else:
                scale = max(profile.max(), 1)
                gain = np.sum((profile / scale) ** SHARPNESS - (found / scale) ** SHARPNESS)
                helps = found.max() <= profile.max() and gain > 1e-3
            if helps:
                cuts.append(cut)
                profile = found
    return cuts


def _candidates(problem: Problem, cut: Cut) -> list[Value]:
    """The cheapest first and, among equals, the earliest, which is held the longest."""
    held = {x: cost.memory for x in cut.saved if (cost := problem.saving[x]) and cost.memory}
    floor = SMALL * float(np.median(sorted(held.values())[len(held) // 2 :] or [0]))
    ratios = {
        x: sum(problem.recomputing[node] or 0 for node in _rebuilding(problem, cut, x)) / size
        for x, size in held.items()
        if size >= floor and x.node and problem.recomputing[x.node] is not None
    }
    return sorted(ratios, key=lambda x: round(4 * np.log2(1 + ratios[x])))


def _rebuilding(problem: Problem, cut: Cut, value: Value) -> set[Node]:
    """What the backward must run besides, to have `value` without saving it."""
    assert value.node is not None
    saved = set(cut.saved)

    def missing(node: Node) -> list[Node]:
        makers = (x.node for x in node.inputs if x.node and x not in saved)
        return [n for n in makers if n not in cut.backward and problem.recomputing[n] is not None]

    return ordering.reachable([value.node], missing)


class _Sketch:
    """The bytes live at each step, if all that no call or reduction touches were fused away.

    The steps are the forward's up to the `turn`, and then those of what only the backward can run.
    Recomputation takes no step: it happens at the first that needs it.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, phases, graph = problem, problem.phases, problem.phases.graph
        early = [node for node in graph.nodes if node in phases.forward]
        late = [node for node in graph.nodes if node in problem.late]
        self.steps = {node: step for step, node in enumerate((*early, *late))}
        self.turn, self.end = len(early), len(self.steps)
        called = (x for n in graph.nodes if takes_memory(n) for x in (*n.inputs, *n.outputs))
        self.stored = problem.costs.stored | set(map(memory_of, (*called, *graph.outputs)))
        self.sizes = {x: graph.bytes(x) for node in graph.nodes for x in node.outputs}

        forward = liveness.last_uses(early, phases.results, lambda x: x not in self.stored)
        backward = liveness.last_uses(late, phases.gradients, lambda x: x not in self.stored)
        self.last_early = {x: self.end if n == self.turn else n for x, n in forward.items()}
        self.last_late = {x: self.turn + n for x, n in backward.items()}
        self.first_late = dict.fromkeys(phases.gradients, self.end)
        for node in reversed(late):
            self.first_late.update(dict.fromkeys(node.inputs, self.steps[node]))
        ranges = (
            (self.steps[node], last.get(value, self.steps[node]), self.sizes[value])
            for nodes, last in ((early, self.last_early), (late, self.last_late))
            for node in nodes
            for value in self.stored.intersection(node.outputs)
        )
        self.fixed = np.array(liveness.live_bytes(ranges, self.end + 1), np.float64)

    def size(self, value: Value) -> int:
        cost = self.problem.saving[value]
        return cost.memory if cost else 0

    def profile(self, cut: Cut) -> NDArray[np.float64]:
        own = np.array(liveness.live_bytes(self._ranges(cut), self.end + 1), np.float64)
        return self.fixed + own

    def _ranges(self, cut: Cut) -> Iterator[tuple[int, int, int]]:
        """The live ranges of what the cut recomputes, and then of what it saves."""
        first, last = dict(self.first_late), dict(self.last_late)
        for node in reversed(self.problem.nodes):
            wanted = [x for x in node.outputs if x in first] if node in cut.backward else None
            if not wanted:
                continue
            start = stop = min(first[x] for x in wanted)
            for value in wanted:
                if value in self.stored:
                    yield start, last[value], self.sizes[value]
                else:
                    stop = max(stop, last[value])
            for value in node.inputs:
                first[value] = min(first.get(value, start), start)
                last[value] = max(last.get(value, stop), stop)
        for value in cut.saved:
            made = self.steps.get(value.node, self.turn) if value.node else 0
            free = self.last_early.get(value, made) + 1 if value in self.stored else made
            yield free, last.get(value, self.turn), self.size(value)
