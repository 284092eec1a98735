from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...dialects import ops, sizes
from ...dialects.builder import Builder, rewrite
from ...dialects.graph import Graph, Node, Value
from ..analysis import aliases, layout
from ..base import GraphPass
from . import winograd


@dataclass(frozen=True)
class HoistWeights(GraphPass):
    """Move what depends only on frozen arguments into a function of its own, `@prepare`.

    It runs before layouts are assigned. `@prepare` takes the `melt.sources` among the forward's
    arguments, and its results become further ones. So the scale of a BatchNorm is computed once:

        @forward(%x, %gain, %var)     %s = mul %gain, rsqrt(%var + eps)
                                      %y = mul %x, %s
    becomes
        @prepare(%gain, %var)         return mul %gain, rsqrt(%var + eps)
        @forward(%x, %gain, %var, %s) %y = mul %x, %s

    An argument that the function overwrites or returns stops being frozen. A value that is larger
    than what it comes from stays, so quantised weights are never widened in memory. The exception
    is a filter for Winograd's method, whose transform becomes one more operand of its convolution.
    """

    name = "hoist-weights"
    only_if = "frozen"

    def transform(self, graph: Graph) -> Graph | Sequence[Graph]:
        if graph.frozen is None or graph.sources:
            return graph
        exposed = {store.argument for store in graph.all(ops.Store)}
        exposed.update(aliases.memory_of(x, through_copies=True) for x in graph.outputs)
        graph.frozen = tuple(i for i in graph.frozen if graph.inputs[i] not in exposed)
        graph = rewrite(graph, winograd.transform_filter)
        derived = _derived(graph, _origins(graph))
        if not derived:
            return graph
        prepare = _prepare(graph, derived)
        assert graph.frozen is not None
        added = [x.like(sizes.row_major(x.shape)) for x in derived]
        replaced = dict(zip(derived, added, strict=True))
        for node in graph.nodes:
            node.inputs = [replaced.get(x, x) for x in node.inputs]
        graph.frozen = (*graph.frozen, *range(len(graph.inputs), len(graph.inputs) + len(added)))
        graph.inputs += added
        graph.derived = len(added)
        graph.prune()
        return [graph, prepare]


def _origins(graph: Graph) -> dict[Value, frozenset[Value]]:
    """For each value that depends on nothing else, the frozen arguments that it comes from."""
    found = {graph.inputs[i]: frozenset([graph.inputs[i]]) for i in graph.frozen or ()}
    for node in graph.nodes:
        draws = isinstance(node, ops.Random | ops.Philox)
        is_work = node.role in ("view", "compute", "root") and not draws
        if is_work and not (node.may_fail or node.symbols) and found.keys() >= set(node.inputs):
            origins = frozenset[Value]().union(*(found[x] for x in node.inputs))
            found.update(dict.fromkeys(node.outputs, origins))
    return found


def _derived(graph: Graph, origins: dict[Value, frozenset[Value]]) -> list[Value]:
    """The last of those values on each path to the rest of the function, that are worth keeping."""
    transformed = {x for node in graph.all(ops.Convolve) for x in node.transformed}
    transformed = {layout.under_views(x)[0] for x in transformed}
    varying = (node for node in graph.nodes if not any(x in origins for x in node.outputs))
    pending, seen, found = [x for node in varying for x in node.inputs], set(), []
    while pending:
        value = pending.pop()
        if value in seen or not (origins.get(value) and value.node):
            continue
        seen.add(value)
        is_small = graph.bytes(value) <= sum(map(graph.bytes, origins[value]))
        if value.node.role != "view" and value.numel != 0 and (is_small or value in transformed):
            found.append(value)
        else:
            pending += value.node.inputs
    return found[::-1]


def _prepare(graph: Graph, derived: list[Value]) -> Graph:
    """It also notes the `sources` on `graph`."""
    needed = graph.needed(derived)
    used = {x for node in needed for x in node.inputs}
    graph.sources = tuple(i for i, x in enumerate(graph.inputs) if x in used)
    attrs = dict(graph.target.attrs)
    nodes: list[Node] = [node for node in graph.nodes if node in needed]
    inputs = [graph.inputs[i] for i in graph.sources]
    whole = replace(graph, name="prepare", inputs=inputs, nodes=nodes, outputs=derived)
    result = rewrite(replace(whole, attrs=attrs, result_attrs={}), lambda *_: None)
    b = Builder(result)
    for position, value in enumerate(result.outputs):
        b.loc = value.node.loc if value.node else None
        result.outputs[position] = b.place(value, sizes.row_major(value.shape), position + 1)
    return result
