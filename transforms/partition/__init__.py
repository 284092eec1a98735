"""The `partition` pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph
from ..analysis import peak
from ..base import GraphPass
from ..budget import Budget
from ..collectives import LowerCollectives
from ..fusion import Fuse
from ..plan_memory import PlanMemory
from . import budget_search, outlining
from .cut import Problem
from .phases import find_phases
from .prices import Prices


@dataclass(frozen=True)
class Partition(GraphPass):
    """Split a joint graph into its forward and its backward, by a minimum cut.

    It needs layouts, and leaves alone a function without `melt.forward_outputs`.

        @joint(primals, tangents) -> (results, gradients)
    becomes
        @forward(primals) -> (results, saved tensors, saved objects, saved sizes)
        @backward(saved objects, saved sizes, saved tensors, tangents) -> gradients

    A mask is saved as bits, and an argument that the forward overwrites as a copy. An argument or
    a result that eager does not save stays the caller's: it is saved as a copy-on-write snapshot.
    On @forward, `melt.saved` counts the saved values, `melt.reasons` says why each tensor is saved,
    and `melt.snapshots` lists those that are snapshots of arguments.

    With `melt.forward_replays`, the arguments on which the gradients depend are saved too, but for
    weights and large tables. `melt.replay_needs` lists them all, and `melt.arguments` says of each
    saved tensor which argument it is, or -1.

    `memory-budget` bounds the predicted peak of the step. It is a size such as 2GiB, or a
    fraction: 0 for the least memory and 1 for the most speed. If there are collectives, the
    bound is left in `melt.peak_limit` for `overlap-collectives`.
    """

    name = "partition"
    memory_budget: str | None = None
    bucket: bool = False  # as `lower-collectives` will, for the prediction

    def transform(self, graph: Graph) -> Graph | Sequence[Graph]:
        try:
            budget = None if self.memory_budget is None else Budget.parse(self.memory_budget)
            if "forward_outputs" in graph.attrs and "forward_inputs" in graph.attrs:
                functions, limit = self._halves(graph, budget)
            else:
                functions = [graph]
                limit = budget.require(self._peak_of(functions)) if budget else None
        except ValueError as error:
            raise Diagnostic(str(error), graph.loc) from error
        if limit is not None and any(node.op == "collective" for node in graph.nodes):
            functions[0].attrs |= {"peak_limit": limit}
        return functions

    def _halves(self, graph: Graph, budget: Budget | None) -> tuple[Sequence[Graph], int | None]:
        prices = Prices(find_phases(graph))
        problem = Problem(prices)
        if budget is None:
            return outlining.split(prices, problem.best()), None
        cut, limit = budget.choose(
            problem.fastest,
            lambda: budget_search.build(problem, problem.best()),
            lambda cut: self._peak_of(outlining.split(prices, cut)),
        )
        return outlining.split(prices, cut), limit

    def _peak_of(self, functions: Sequence[Graph]) -> int:
        """Run the passes that follow, so that the prediction is of the very program."""
        lowered = map(LowerCollectives(self.bucket).transform, functions)
        return peak.of_step(*(PlanMemory().transform(Fuse().transform(f)) for f in lowered))
