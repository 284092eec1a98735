"""Puts loops in the place of chains."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...dialects import ops, sizes, table
from ...dialects.builder import Builder
from ...dialects.graph import Graph, Node, Tagged, Value
from ..analysis import ordering
from .bodies import Body, Result
from .chains import Chain, Loop


def with_loops(
    graph: Graph, chains: Sequence[tuple[Chain, int]], names: Iterator[str]
) -> tuple[Graph, list[Graph]]:
    """The new graph and the bodies that it calls. Each chain comes with the rows of a block.

    Loops of different chains must not overlap in the graph, or they might need one another.
    """
    bodies = {}
    stands_for: dict[Node, Node] = {}  # for each exit, the first node of its loop
    for chain, block_rows in chains:
        for loop in chain.loops:
            first = graph.nodes[loop.first]
            bodies[first] = chain, loop, Body(chain, loop, block_rows, next(names))
            stands_for.update((step.node, first) for step in loop.exits)
    members = {node for chain, _ in chains for node in chain.steps}
    new = {value: value.like() for value in graph.inputs}
    result = replace(graph, inputs=list(new.values()), nodes=[])
    b, emitted = Builder(result), set[Node]()

    def needs(node: Node) -> list[Node]:
        operands = bodies[node][2].given if node in bodies else node.inputs
        makers = (stands_for.get(x.node, x.node) for x in operands if x.node)
        return [maker for maker in makers if maker not in emitted]

    position = {node: i for i, node in enumerate(graph.nodes)}
    for wanted in graph.nodes:
        if wanted in emitted or (wanted in members and wanted not in bodies):
            continue
        found = sorted(ordering.reachable([wanted], needs), key=position.__getitem__)
        for node in ordering.sort(found, ordering.reverse({n: needs(n) for n in found})):
            emitted.add(node)
            if node in bodies:
                new.update(_call(b, *bodies[node], new))
                continue
            b.loc = node.loc
            b.marks = {key: node.attrs[key] for key in Node.attributes if key in node.attrs}
            new.update(zip(node.outputs, b.copy(node, [new[x] for x in node.inputs]), strict=True))
    result.outputs = [new[value] for value in graph.outputs]
    result.prune()
    return result, [body.graph for _, _, body in bodies.values()]


def _call(
    b: Builder, chain: Chain, loop: Loop, body: Body, new: dict[Value, Value]
) -> dict[Value, Value]:
    nodes = [step.node for step in loop.own]
    b.loc, b.marks = chain.product.loc, {}
    operands = [b.place(new[old], x.strides) for old, x in body.given.items()]
    # A few numbers for each row are not worth another loop, even under a checkpoint.
    is_bulky = sum(b.graph.bytes(x.value) for x in body.results) >= chain.graph.bytes(
        chain.product.lhs
    )
    if is_bulky and all(node.recompute == "must" for node in nodes):
        b.marks["recompute"] = "must"
    if failing := [node for node in nodes if node.may_fail]:
        b.marks["may_fail"] = failing[0].attrs["may_fail"]
    arguments = (*map(_size, body.sizes), *(Tagged("operand", i) for i in range(len(operands))))
    function, rows = Tagged("function", body.graph.name), _size(chain.rows)
    args = (function, rows, body.graph.block_rows, arguments, tuple(map(_described, body.results)))
    products = (step.node for step in loop.steps if isinstance(step.node, ops.Contract))
    call = ops.Call(operands, [x.value for x in body.results], target=table.FOR_BLOCKS, args=args)
    call.kwargs = {"device": Tagged("device", "target")}
    call.flops = sum((product.flops for product in products), start=0)
    pairs = zip(body.results, b.add(call), strict=True)
    return {result.exit: _as_exit(b, result, x) for result, x in pairs}


def _size(size: sizes.Size) -> Tagged | int:
    return size if isinstance(size, int) else Tagged("size", str(size))


def _described(result: Result) -> tuple[object, ...]:
    """As `runtime.plans.blocks` takes it."""
    shape, dtype = tuple(map(_size, result.value.shape)), Tagged("dtype", result.value.dtype.torch)
    return shape, dtype, result.rows.axes[0] if result.rows else -1, result.initial


def _as_exit(b: Builder, result: Result, x: Value) -> Value:
    rows, shape = result.rows, result.exit.shape
    if rows is None:
        return b.cast(x, result.exit.dtype)
    index, ranges = list(sizes.dims(len(shape))), sizes.dim_ranges(shape)
    row = sizes.dot([index[axis] for axis in rows.axes], sizes.row_major(rows.of(result.exit)))
    if rows.only:
        pairs = zip(sizes.unflatten(row, rows.only.lengths, ranges), rows.only.starts, strict=True)
        row = sizes.dot([i + start for i, start in pairs], sizes.row_major(rows.only.shape))
    index[rows.axes[0]] = row
    return b.view(x, shape, index)
