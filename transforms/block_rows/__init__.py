from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from ...dialects import ops, serialize
from ...dialects.graph import Graph
from ..assign_layouts import AssignLayouts
from ..budget import Budget
from ..partition.budgeted import BudgetedPass
from ..partition.search import Search
from ..plan_products import PlanProducts
from ..plan_reductions import PlanReductions
from .choice import Thrift, blocked


@dataclass(frozen=True)
class BlockRows(BudgetedPass):
    """Run a chain on blocks of rows, if a product in it dwarfs the chain's operands and results.

    It runs before layouts are assigned. The chain becomes a function, and a loop that calls it:

        %z = "melt.contract"(%x, %w) : (...) -> tensor<4096x32000xf32>
        %m = "melt.reduce"(%z) {axes = [1]}
    becomes
        %m = "melt.call"(%x, %w) {target = "remelt.for_blocks",
                                  args = [{torch.function = "blocks0"}, 4096, 256, ...]}

    In a joint function, a loop of the backward computes each block again. But if the chain ends in
    a scalar, the forward's loop forms the gradients too, and the backward scales them.

    Without a `memory-budget` this is done only where it costs no time. With one, it also repeats
    products if `partition` would otherwise have to, and blocks wide MLPs if nothing else will do.
    To know that, it runs the passes that follow. If the budget is a fraction, it leaves the bytes
    that this stands for in `melt.forward_aim`.
    """

    name = "block-rows"

    def run(self, module: ir.Operation) -> None:
        callees: list[Graph] = []
        for function in serialize.functions(module):
            if self.memory_budget is None and not serialize.holds(function, ops.Contract):
                continue
            graph = serialize.read(function)
            large = graph.with_hints(graph.budget_hints)
            functions = [large] if graph.block_rows else blocked(large, Thrift.FREE)
            if graph.branch:
                callees += functions
            elif budget := self.budget(graph):
                functions = self._within(budget, large, functions, callees)
            if functions[-1] is not large or large.forward_aim is not None:
                serialize.replace(function, *(x.with_hints(graph.hints) for x in functions))

    def _within(
        self, budget: Budget, graph: Graph, free: list[Graph], callees: Sequence[Graph]
    ) -> list[Graph]:
        utmost = [graph] if budget.asks_nothing else blocked(graph, Thrift.UTMOST)
        if utmost[-1] is graph:
            return free

        def search(functions: list[Graph]) -> Search:
            *others, last = map(_prepared, (*callees, *functions))
            return self.search(last, others)

        plain = search(free)
        if budget.bytes is not None and plain.usual <= budget.aim():
            return free
        options = [(free, plain), (utmost, search(utmost))]
        if len(repeating := blocked(graph, Thrift.REPEATING)) > len(free):
            options.insert(0, (repeating, search(repeating)))
        if budget.bytes is None:
            aim = budget.aim(min(each.least for _, each in options), plain.most)
        else:
            aim = budget.aim()
        chosen = free if plain.usual <= aim else None
        chosen = chosen or next((found for found, each in options if each.least <= aim), None)
        chosen = chosen or min(options, key=lambda option: option[1].least)[0]
        if budget.bytes is None and graph.is_joint:
            chosen[-1].forward_aim = aim
        return chosen


def _prepared(graph: Graph) -> Graph:
    """As `partition` will get it."""
    for each in (AssignLayouts(), PlanProducts(), PlanReductions()):
        graph = each.transform(graph)
    return graph
