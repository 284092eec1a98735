"""What the passes that keep a memory budget have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...dialects.diagnostics import OptionError
from ...dialects.graph import Graph
from ..analysis import peak
from ..base import Pass
from ..budget import Budget, BudgetError
from ..collectives import LowerCollectives
from ..fusion import Fuse
from ..plan_memory import PlanMemory
from .search import Search


@dataclass(frozen=True)
class BudgetedPass(Pass):
    memory_budget: str | None = None
    bucket: bool = False  # as `lower-collectives` will, for the prediction

    def workspace(self, planned: Sequence[Graph]) -> int:
        """What their kernels borrow. Schedules decide that, so the pass in `codegen` adds it."""
        return 0

    def budget(self, graph: Graph) -> Budget | None:
        if self.memory_budget is None:
            return None
        try:
            budget = Budget.parse(self.memory_budget)
        except BudgetError as error:
            raise OptionError(str(error), graph.loc) from error
        return replace(budget, reserved=graph.budget_reserved, share=graph.budget_share)

    def search(self, graph: Graph, callees: Sequence[Graph]) -> Search:
        called = self.planned(callees)

        def predict(functions: Sequence[Graph]) -> int:
            planned = [*called, *self.planned(functions)]
            return peak.of_step(*planned) + self.workspace(planned)

        return Search(graph, predict)

    def planned(self, functions: Sequence[Graph]) -> list[Graph]:
        """Run the passes that follow, so that a prediction is of the very program."""
        lowered = map(LowerCollectives(self.bucket).transform, functions)
        return [PlanMemory().transform(Fuse().transform(f)) for f in lowered]
