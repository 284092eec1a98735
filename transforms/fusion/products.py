"""What may share a kernel with a matrix product.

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
from ..analysis.costs import CostModel
from ..analysis.iteration_space import IterationSpace, Refusal
from ..analysis.layout import Layout, Runs

Read = tuple[Value, Layout | None]


def continuations(graph: Graph) -> set[Value]:
    """The results of products, and each value that is all that becomes of such a one.

    Computing those in the epilogue costs no memory, and spares each reader a prologue.
    """
    users, found = graph.users(), set[Value]()
    for node in graph.nodes:
        if isinstance(node, ops.Contract):
            found.add(node.output)
        elif node.traits.is_pointwise or isinstance(node, ops.Reshape):
            ending = (x for x in node.inputs if x in found and len(users[x]) == 1)
            if any(node.output.dtype.bytes <= x.dtype.bytes for x in ending):
                found.add(node.output)
    return found - set(graph.outputs)


def suits_prologue(
    costs: CostModel, value: Value, instructions: int, reads: Iterable[Read], finished: set[Value]
) -> bool:
    """Whether a product had better compute `value` each time that it packs it, than read it.

    `finished` are values that an epilogue has at hand, which could compute this one as well.
    """
    graph, machine, reads = costs.graph, costs.machine, list(reads)
    numel = graph.estimate(value.numel)
    large = [(x, where) for x, where in reads if 4 * graph.estimate(x.numel) >= numel]
    if any(x in finished for x, _ in large):
        return False
    directions = {
        tuple(bool(runs) and runs[-1][1] == 1 for runs in where.axes) for _, where in large if where
    }
    if len(directions) > 1:  # some would have to be gathered
        return False
    is_expanding = 3 * sum(map(graph.bytes, {x for x, _ in reads})) <= 2 * graph.bytes(value)
    if is_expanding:  # as quantised weights are, whose copy would be the largest tensor around
        return instructions <= 4 * machine.cheap_instructions
    return costs.is_worth_repeating(value, instructions, reads)


def shares_operand(a: ops.Contract, b: ops.Contract) -> bool:
    return a.lhs is b.lhs or a.rhs is b.rhs


def check_siblings(graph: Graph, first: Sequence[Node], second: Sequence[Node]) -> None:
    """Two groups of products join only to read an operand once."""
    ours, theirs = ([n for n in side if isinstance(n, ops.Contract)] for side in (first, second))
    machine = graph.target.machine
    assert isinstance(machine, Cpu)
    if not any(shares_operand(a, b) for a in ours for b in theirs):
        raise Refusal("their products share no operand")
    if len(ours) + len(theirs) > machine.most_products:
        raise Refusal("the kernel would be too large")


def check_epilogue(
    graph: Graph, space: IterationSpace, accesses: Iterable[tuple[Value, Runs]]
) -> None:
    """Refuse work that would slow the product down by more than a kernel of its own takes."""
    machine, product = graph.target.machine, space.product
    assert isinstance(machine, Cpu) and product is not None
    if space.rows is not None:
        is_short = (
            isinstance(product.columns, int) and product.columns <= machine.longest_product_row
        )
        if not is_short or graph.estimate(space.numel // product.columns) < product.columns:
            raise Refusal("a block of the product would have to hold whole rows")
    for source, runs in accesses:
        is_large = 16 * graph.estimate(source.numel) >= graph.estimate(space.numel)
        if is_large and runs and not _is_vectorised(runs[-1], product.columns, machine.lanes):
            raise Refusal("the product's epilogue would have to gather an operand")


def _is_vectorised(run: tuple[Size, Size], columns: Size, lanes: int) -> bool:
    extent, stride = run
    is_whole = any(sizes.exact_div(extent, n) is not None for n in (columns, lanes))
    return columns == 1 or (stride in (0, 1) and is_whole)
