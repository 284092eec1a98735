"""What may share a kernel with a matrix product or a convolution.

The *prologue* is the work that is inlined into an operand, and runs while that is packed. The
*epilogue* is the rest of the nest, which runs on each block of the result as it is finished.

    %h = mul %x, %scale             prologue of both products, which pack %h once
    %g = contract %h, %gate
    %u = contract %h, %up
    %y = mul (silu %g), %u          epilogue; %g and %u are stored only if others need them
"""

from collections.abc import Iterable, Sequence

from ...dialects import ops, sizes
from ...dialects.graph import Graph, Node, Value
from ...dialects.machines import Cpu
from ...dialects.sizes import Size
from ..analysis.iteration_space import IterationSpace, Refusal
from ..analysis.layout import Runs


def shares_operand(a: ops.Contract, b: ops.Contract) -> bool:
    return a.lhs is b.lhs or a.rhs is b.rhs


def check_siblings(graph: Graph, first: Sequence[Node], second: Sequence[Node]) -> None:
    """Two groups of products join only to read an operand once."""
    if any(isinstance(node, ops.Windowed) for node in (*first, *second)):
        raise Refusal("a convolution shares its kernel with no other")
    ours, theirs = ([n for n in side if isinstance(n, ops.Contract)] for side in (first, second))
    machine = graph.target.machine
    assert isinstance(machine, Cpu)
    if not any(shares_operand(a, b) for a in ours for b in theirs):
        raise Refusal("their products share no operand")
    if len(ours) + len(theirs) > machine.most_products:
        raise Refusal("the kernel would be too large")


def check_reductions(space: IterationSpace, nodes: Iterable[Node]) -> None:
    """A convolution also gathers the statistics of a BatchNorm."""
    assert space.product is not None
    kinds = ("sum", "welford") if space.product.op == ops.Convolve.op else ("sum",)
    named = "sums and variances" if "welford" in kinds else "sums"
    if any(isinstance(n, ops.Reduce) and n.partial and n.kind not in kinds for n in nodes):
        raise Refusal(f"an epilogue reduces columns only by {named}")


def check_epilogue(
    graph: Graph, space: IterationSpace, accesses: Iterable[tuple[Value, Runs]]
) -> None:
    """Refuse work that would slow the product down by more than a kernel of its own takes."""
    machine, product = graph.target.machine, space.product
    assert isinstance(machine, Cpu) and product is not None
    if space.rows is not None:
        columns = graph.estimate(product.columns)
        is_short = isinstance(product.columns, int) and columns <= machine.longest_product_row
        if not is_short or graph.estimate(space.numel) < columns * columns:
            raise Refusal("a block of the product would have to hold whole rows")
    for source, runs in accesses:
        is_large = 16 * graph.estimate(source.numel) >= graph.estimate(space.numel)
        if is_large and runs and not _is_vectorised(runs[-1], product.columns, machine.lanes):
            raise Refusal("the product's epilogue would have to gather an operand")


def _is_vectorised(run: tuple[Size, Size], columns: Size, lanes: int) -> bool:
    extent, stride = run
    is_whole = any(sizes.exact_div(extent, n) is not None for n in (columns, lanes))
    return columns == 1 or (stride in (0, 1) and is_whole)
