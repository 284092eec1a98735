from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from ...dialects import ops, serialize
from ...dialects.diagnostics import OptionError
from ...dialects.graph import Graph
from ..budget import BudgetError
from .budgeted import BudgetedPass


@dataclass(frozen=True)
class Partition(BudgetedPass):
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
    fraction: 0 for the least memory and 1 for the most speed. The peak includes the functions that
    this one calls, and the workspace of products on `melt.threads` threads. A size is left in
    `melt.budget`, for each call to check. If there are collectives, what the bound leaves for
    tensors is in `melt.peak_limit`, for `overlap-collectives`.
    """

    name = "partition"

    def run(self, module: ir.Operation) -> None:
        callees: list[Graph] = []
        for function in serialize.functions(module):
            graph = serialize.read(function)
            if graph.branch:
                callees.append(graph)
            elif graph.name != "prepare":  # which is no part of a step
                serialize.replace(function, *self.split(graph, callees))

    def split(self, graph: Graph, callees: Sequence[Graph] = ()) -> Sequence[Graph]:
        budget = self.budget(graph)
        search = self.search(graph.with_hints(graph.budget_hints), callees if budget else ())
        if budget is None or budget.asks_nothing:
            return search.functions(search.fastest if budget else search.default)
        aim = graph.forward_aim
        if aim is None:
            aim = budget.aim(search.least, search.most) if budget.bytes is None else budget.aim()
        cut = search.within(aim)
        functions, peak = search.functions(cut), search.peak(cut)
        if graph.budget_hints:
            functions = [function.with_hints(graph.hints) for function in functions]
            peak = search.predict(functions)
        try:
            budget.require(peak)
        except BudgetError as error:
            raise OptionError(str(error), graph.loc) from error
        functions[0].budget = budget.bytes
        if graph.all(ops.Collective):
            workspace = self.workspace(self.planned([*callees, *functions]))
            functions[0].peak_limit = max(aim, peak) - workspace
        return functions
