"""Trades time for peak memory, one saved tensor at a time.

A minimum cut counts bytes saved, but what matters is the most that is live at once. Dropping a
tensor lowers that only if it was live at the peak, and only if rebuilding it does not keep too
much else alive. So each drop is tried on a sketch of the step's memory, cheapest for its bytes
first, and stays if it helps. Segments arise by themselves: a drop that would join two chains of
recomputation into one that is too long is refused. Nothing is recomputed more than once.
"""

import numpy as np
from numpy.typing import NDArray

from ...dialects.graph import Node, Value
from ..analysis.ordering import reachable
from .cut import Cut, Problem
from .prices import memory_of

SMALL = 1 / 32  # of the largest saved tensor, below which a drop is not worth trying
SHARPNESS = 24  # the power by which steps near the peak outweigh the others


def build(problem: Problem, start: Cut) -> list[Cut]:
    """Cuts from `start` down to the least memory that we can find."""
    sketch, rungs = _Sketch(problem), [start]
    profile = sketch.profile(start)
    for is_strict in (True, True, False, False):
        for value in _candidates(problem, rungs[-1]):
            if value not in rungs[-1].saved:
                continue
            cut = problem.cut(
                _repeated(problem, rungs[-1]) | _rebuilding(problem, rungs[-1], value)
            )
            found = sketch.profile(cut)
            if is_strict:
                helps = profile.max() - found.max() >= sketch.size(value) / 2
            else:
                scale = max(profile.max(), 1)
                gain = np.sum((profile / scale) ** SHARPNESS - (found / scale) ** SHARPNESS)
                helps = found.max() <= profile.max() and gain > 1e-3
            if helps:
                rungs.append(cut)
                profile = found
    return rungs


def _repeated(problem: Problem, cut: Cut) -> set[Node]:
    return cut.backward - problem.late


def _candidates(problem: Problem, cut: Cut) -> list[Value]:
    """The cheapest first and, among equals, the earliest, which is held the longest."""
    held = {x: price.memory for x in cut.saved if (price := problem.saving[x]) and price.memory}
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

    return reachable([value.node], missing)


class _Sketch:
    """The bytes live at each step, if all that no call or reduction touches were fused away."""

    def __init__(self, problem: Problem) -> None:
        self.problem, prices, phases = problem, problem.prices, problem.phases
        self.graph = graph = phases.graph
        early = [node for node in graph.nodes if node in phases.forward]
        late = [node for node in graph.nodes if node in problem.late]
        self.steps = {node: step for step, node in enumerate((*early, *late))}
        self.turn, self.end = len(early), len(self.steps)
        calls = [node for node in graph.nodes if node.op in ("call", "collective")]
        self.stored = prices.stored | {memory_of(x) for n in calls for x in (*n.inputs, *n.outputs)}
        self.stored.update(map(memory_of, graph.outputs))
        self.sizes = {x: graph.bytes(x) for node in graph.nodes for x in node.outputs}

        self.last_early = self._last_uses(early, dict.fromkeys(phases.results, self.end))
        self.last_late = self._last_uses(late, dict.fromkeys(phases.gradients, self.end))
        self.first_late = dict.fromkeys(phases.gradients, self.end)
        for node in reversed(late):
            self.first_late.update(dict.fromkeys(node.inputs, self.steps[node]))
        self.fixed = np.zeros(self.end + 2)
        for nodes, last in ((early, self.last_early), (late, self.last_late)):
            for value in (x for node in nodes for x in node.outputs if x in self.stored):
                step = self.steps[value.node] if value.node else 0
                self._hold(self.fixed, step, last.get(value, step), self.sizes[value])

    def _last_uses(self, nodes: list[Node], last: dict[Value, int]) -> dict[Value, int]:
        for node in reversed(nodes):
            step = self.steps[node]
            fused = (last.get(x, step) for x in node.outputs if x not in self.stored)
            step = max(step, max(fused, default=step))
            for value in node.inputs:
                last[value] = max(last.get(value, 0), step)
        return last

    def _hold(self, changes: NDArray[np.float64], first: int, last: int, size: int) -> None:
        if first <= last:
            changes[first] += size
            changes[last + 1] -= size

    def size(self, value: Value) -> int:
        price = self.problem.saving[value]
        return price.memory if price else 0

    def profile(self, cut: Cut) -> NDArray[np.float64]:
        changes, first, last = self.fixed.copy(), dict(self.first_late), dict(self.last_late)
        for node in reversed(self.problem.nodes):
            wanted = [x for x in node.outputs if x in first] if node in cut.backward else None
            if not wanted:
                continue
            start = stop = min(first[x] for x in wanted)
            for value in wanted:
                if value in self.stored:
                    self._hold(changes, start, last[value], self.sizes[value])
                else:
                    stop = max(stop, last[value])
            for value in node.inputs:
                first[value] = min(first.get(value, start), start)
                last[value] = max(last.get(value, stop), stop)
        for value in cut.saved:
            made = self.steps.get(value.node, self.turn) if value.node else 0
            free = self.last_early.get(value, made) + 1 if value in self.stored else made
            self._hold(changes, free, last.get(value, self.turn), self.size(value))
        return np.cumsum(changes)
