"""What a pass is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch_mlir import ir

from ..dialects import serialize
from ..dialects.graph import Graph, Node


@dataclass(frozen=True)
class Pass:
    """A pass over a module. Its fields are its options; its docstring starts with a summary.

    It raises `Diagnostic` about input that it cannot accept.
    """

    name: ClassVar[str]

    def run(self, module: ir.Operation) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class GraphPass(Pass):
    """A pass that replaces each `melt` function by what `transform` makes of it."""

    only_with: ClassVar[type[Node] | None] = None  # without such an operation it has nothing to do
    only_if: ClassVar[str] = ""  # likewise, an attribute of the function
    sets_peak: ClassVar[bool] = False  # it goes by the sizes that a budget was planned for

    def transform(self, graph: Graph) -> Graph | Sequence[Graph]:
        raise NotImplementedError

    def run(self, module: ir.Operation) -> None:
        for function in serialize.functions(module):
            if self.only_if and f"melt.{self.only_if}" not in function.attributes:
                continue
            if self.only_with and not serialize.holds(function, self.only_with):
                continue
            graph = serialize.read(function)
            larger = graph.budget_hints if self.sets_peak else {}
            result = self.transform(graph.with_hints(larger))
            results = [result] if isinstance(result, Graph) else result
            serialize.replace(
                function, *(x.with_hints(graph.hints if larger else {}) for x in results)
            )
