from collections.abc import Sequence
from dataclasses import dataclass

from ...dialects import ops
from ...dialects.diagnostics import OptionError
from ...dialects.graph import Graph
from ..analysis import peak
from ..base import GraphPass
from ..budget import Budget, BudgetError
from ..collectives import LowerCollectives
from ..fusion import Fuse
from ..plan_memory import PlanMemory
from . import budget_search, outlining
from .cut import Problem
from .cut_costs import CutCosts
from .phases import Phases


@dataclass(frozen=True)
class Partition(GraphPass):
    """Split a joint function into its forward and its backward, and choose what is saved.

    It needs layouts. A function is *joint* if it has `melt.forward_inputs` and
    `melt.forward_outputs`, and any other stays as it is.

        @joint(primals, tangents) -> (results, gradients)
    becomes
        @forward(primals) -> (results, saved tensors, saved objects, saved sizes)
        @backward(saved objects, saved sizes, saved tensors, tangents) -> gradients

    A minimum cut weighs the cost of saving each value against that of recomputing it in the
    backward, and `melt.reasons` says why each tensor is saved. A mask is saved as bits, and an
    argument that the forward overwrites as a copy. The caller may change an argument or a result
    that eager does not save, so that is saved as a copy-on-write *snapshot*. With
    `melt.forward_replays`, the arguments on which the gradients depend are saved too, but for
    weights and large tables.

    `memory-budget` bounds the predicted peak of the training step. It is a size such as 2GiB, or a
    fraction: 0 for the least memory and 1 for the most speed. The peak includes the workspace of
    products on `melt.threads` threads. If there are collectives, the rest of the bound is left in
    `melt.peak_limit` for `overlap-collectives`.
    """

    name = "partition"
    memory_budget: str | None = None
    bucket: bool = False  # as `lower-collectives` will, for the prediction

    def transform(self, graph: Graph) -> Graph | Sequence[Graph]:
        try:
            budget = None if self.memory_budget is None else Budget.parse(self.memory_budget)
            if graph.is_joint:
                functions, limit = self._split(graph, budget)
            else:
                functions = [graph]
                limit = budget.require(self._peak_of(functions)) if budget else None
        except BudgetError as error:
            raise OptionError(str(error), graph.loc) from error
        if limit is not None and graph.all(ops.Collective):
            functions[0].peak_limit = limit - self.workspace(self._planned(functions))
        return functions

    def workspace(self, planned: Sequence[Graph]) -> int:
        """What their kernels borrow. Schedules decide that, so the pass in `codegen` adds it."""
        return 0

    def _split(self, graph: Graph, budget: Budget | None) -> tuple[Sequence[Graph], int | None]:
        costs = CutCosts(Phases(graph))
        problem = Problem(costs)
        if budget is None:
            return outlining.split(costs, problem.best()), None
        cut, limit = budget.choose(
            problem.fastest,
            lambda: budget_search.smaller_cuts(problem, problem.best()),
            lambda cut: self._peak_of(outlining.split(costs, cut)),
        )
        return outlining.split(costs, cut), limit

    def _peak_of(self, functions: Sequence[Graph]) -> int:
        planned = self._planned(functions)
        return peak.of_step(*planned) + self.workspace(planned)

    def _planned(self, functions: Sequence[Graph]) -> list[Graph]:
        """Run the passes that follow, so that the prediction is of the very program."""
        lowered = map(LowerCollectives(self.bucket).transform, functions)
        return [PlanMemory().transform(Fuse().transform(f)) for f in lowered]
