"""Finds the fastest cut whose peak keeps to a limit."""

from collections.abc import Callable, Sequence
from functools import cached_property

from ...dialects.graph import Graph
from . import outlining
from .cut import Cut, Problem
from .cut_costs import CutCosts
from .leaner_cuts import leaner_cuts
from .phases import Phases


class Search:
    """The ways to split one function. One that is not joint has just one, which is None."""

    def __init__(self, graph: Graph, predict: Callable[[Sequence[Graph]], int]) -> None:
        self.graph, self.predict = graph, predict
        self.problem = Problem(CutCosts(Phases(graph))) if graph.is_joint else None
        self.peaks: dict[Cut | None, int] = {}

    @cached_property
    def fastest(self) -> Cut | None:
        return self.problem.fastest if self.problem else None

    @cached_property
    def default(self) -> Cut | None:
        return self.problem.best() if self.problem else None

    @cached_property
    def ladder(self) -> Sequence[Cut | None]:
        """From the default to the leanest."""
        return leaner_cuts(self.problem, self.default) if self.problem and self.default else [None]

    @property
    def most(self) -> int:
        return self.peak(self.fastest)

    @property
    def usual(self) -> int:
        return min(self.peak(self.default), self.most)

    @property
    def least(self) -> int:
        return min(self.peak(self.ladder[-1]), self.usual)

    def functions(self, cut: Cut | None) -> Sequence[Graph]:
        return outlining.split(self.problem.costs, cut) if self.problem and cut else [self.graph]

    def peak(self, cut: Cut | None) -> int:
        if cut not in self.peaks:
            self.peaks[cut] = self.predict(self.functions(cut))
        return self.peaks[cut]

    def within(self, limit: int) -> Cut | None:
        """It bisects the ladder, whose peaks fall. If none keeps to the limit, it is the leanest.

        Two limits visit the same cuts until one fits the higher limit alone. Taking the highest
        peak that fits, among those visited, therefore never gives the lower one more.
        """
        if self.most > limit and self.usual > limit:
            limit = max(limit, self.least)
        for cut in (self.fastest, self.default):
            if self.peak(cut) <= limit:
                return cut
        best, low, high = self.ladder[-1], 0, len(self.ladder) - 1
        while high - low > 1:
            middle = (low + high) // 2
            if (found := self.peak(self.ladder[middle])) > limit:
                low = middle
                continue
            high = middle
            if found >= self.peak(best):
                best = self.ladder[middle]
        return best
