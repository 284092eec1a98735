"""Adds a pass of one's own to the pipeline that `torch.compile` runs."""

from dataclasses import dataclass

import torch
from evidence import generated_kernels

from remelt.dialects import ops
from remelt.dialects.builder import Builder, constant_of, rewrite
from remelt.dialects.graph import Graph, Node, Value
from remelt.pipelines import registry
from remelt.transforms.base import GraphPass


@registry.register
@dataclass(frozen=True)
class MultiplyByReciprocal(GraphPass):
    """Trade the last bit of a division by a constant for speed: x / c -> x * (1/c).

    Remelt does not do this by itself, since the result would differ from eager's.
    """

    name = "multiply-by-reciprocal"
    largest: float = 1e30  # of c and 1/c; an option, as every field is

    def transform(self, graph: Graph) -> Graph:
        def rule(b: Builder, node: Node, operands: list[Value]) -> list[Value] | None:
            is_division = isinstance(node, ops.Elementwise) and node.fn == "div"
            divisor = constant_of(operands[1]) if is_division else None
            if divisor is None or not 1 / self.largest < abs(divisor) < self.largest:
                return None  # keeps the node
            return [b.elementwise("mul", operands[0], 1 / divisor)]

        return rewrite(graph, rule)


def third(x: torch.Tensor) -> torch.Tensor:
    return x.relu() / 3


def compile_and_run(x: torch.Tensor) -> torch.Tensor:
    torch.compiler.reset()
    with generated_kernels():
        return torch.compile(third, backend="remelt")(x)


def main() -> None:
    torch.manual_seed(0)
    x = torch.randn(10_000)
    before = compile_and_run(x)

    steps = registry.PIPELINES["melt-optimize"]
    steps.insert(steps.index("simplify") + 1, "multiply-by-reciprocal{largest=1e6}")
    after = compile_and_run(x)

    print(f"The pass changed the last bit of {(before != after).sum()} of {x.numel()} results.")
    assert torch.equal(before, third(x))
    assert torch.equal(after, x.relu() * (1 / 3)) and not torch.equal(after, before)


if __name__ == "__main__":
    main()
